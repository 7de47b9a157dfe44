"""The findings, best draft first."""

from collections.abc import Sequence

import typer

from outrider_services.tools.doctor.agreement import NUM_CANDIDATES, TOP_COUNTS
from outrider_services.tools.doctor.examination import Findings
from outrider_services.tools.doctor.forecast import MAX_CLIENTS
from outrider_services.tools.terminal import print_table


def rank(findings: Sequence[Findings]) -> list[Findings]:
    return sorted(findings, key=lambda one: -one.forecast.speed_up if one.forecast else 0)


def has_failed(findings: Findings) -> bool:
    return bool(findings.problem or (findings.changed_lines and findings.is_bit_exact))


def print_report(ranked: Sequence[Findings], temperature: float) -> None:
    for one in ranked:
        typer.echo(one.draft)
        if one.problem:
            typer.echo(f"  Cannot be used: {one.problem}\n")
            continue
        typer.echo(f"  Tokenizer  fits\n  Context    {one.context}\n  Memory     {one.memory}")
        typer.echo(f"  Output     {_describe_output(one)}\n")
    agreements = [
        [
            one.draft,
            *(f"{value:.3f}" for value in (*found.top.values(), found.kl, found.acceptance, found.candidates_bound)),
        ]
        for one in ranked
        if (found := one.agreement)
    ]
    if agreements:
        headers = [
            "Draft",
            *(f"Top {count}" for count in TOP_COUNTS),
            "KL",
            "Acceptance",
            f"Bound, {NUM_CANDIDATES} candidates",
        ]
        print_table(headers, agreements, f"Agreement; the last three at temperature {temperature or 1:g}")
        typer.echo()
    forecasts = [
        [
            place,
            one.draft,
            f"{forecast.cost_ratio:.3f}",
            forecast.length,
            f"{forecast.tokens_per_step:.2f}",
            f"{forecast.speed_up:.2f}x",
            forecast.break_even_clients or f"over {MAX_CLIENTS}",
        ]
        for place, one in enumerate(ranked, 1)
        if (forecast := one.forecast)
    ]
    if forecasts:
        headers = ["Rank", "Draft", "Cost ratio", "Best length", "Tokens a step", "Speed-up", "Break-even clients"]
        print_table(headers, forecasts, "Predicted for a chain from this draft alone, and one client")
        typer.echo()
    for one in ranked:
        if one.verdict:
            typer.echo(f"Verdict on {one.draft}: {one.verdict.advice}; {one.verdict.reason}.")


def _describe_output(findings: Findings) -> str:
    if not findings.changed_lines:
        return "unchanged"
    cause = "this is a bug" if findings.is_bit_exact else "on these kernels, rounding can flip a near tie"
    return f"CHANGED for the prompts on lines {', '.join(map(str, findings.changed_lines))}; {cause}"
