"""A learning run's tables, and its curve."""

import math
from pathlib import Path

from outrider_services.tools.bench.learning.results import (
    CHAIN,
    CurvePoint,
    Interference,
    LearningResults,
    WallClockTiming,
)
from outrider_services.tools.bench.tables import format_milliseconds, format_ratio, short_number
from outrider_services.tools.terminal import print_table


def print_tables(results: LearningResults) -> None:
    first = {point.workload: point for point in reversed(results.points)}
    print_table(
        ["Workload", "Requests", "Draft", "Top-1", "Change", "Tokens a step", "Ratio", "Same text"],
        [
            _point_row(point, first[point.workload])
            for point in sorted(results.points, key=lambda point: point.workload)
        ],
        f"Held-out prompts, on a chain of {CHAIN}",
    )
    print_table(
        ["Requests", "Result", "Tokens", "Tokens/s", "Gate"],
        [
            [job["requests"], job["state"], job["tokens"], short_number(job["tokens_per_s"]), job["reason"]]
            for job in results.jobs
        ],
        "\nJobs",
    )
    if results.wall_clock:
        headers = ["Workload", "Lookup", "Base tok/s", "Learned tok/s", "Speed-up, 95% interval"]
        print_table(headers, map(_wall_clock_row, results.wall_clock), "\nDecode speed, one client")
    if results.interference:
        _print_interference(results.interference)
    if swap := results.swap:
        print(
            f"\nA stream's steps: median {swap.median_step_s * 1000:.0f} ms, "
            f"longest {swap.longest_step_s * 1000:.0f} ms with a swap "
            f"and {swap.longest_step_without_swap_s * 1000:.0f} ms without"
        )


def draw(results: LearningResults, path: Path) -> None:
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    from outrider_services.tools.bench.plot import STYLE, line_style

    workloads = list(dict.fromkeys(point.workload for point in results.points))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(11, 4), layout="constrained")
        agreement, length = panels = figure.subplots(1, 2)
        for index, workload in enumerate(workloads, start=1):
            points = [point for point in results.points if point.workload == workload]
            requests = [point.requests for point in points]
            agreement.plot(requests, [point.agreement or math.nan for point in points], **line_style(index))
            length.plot(requests, [point.tokens_per_step for point in points], **line_style(index))
        figure.legend(agreement.get_lines(), workloads, loc="outside lower center", ncols=len(workloads), frameon=False)
        for axes, title in zip(panels, ("Top-1 agreement", f"Tokens a step, chain of {CHAIN}"), strict=True):
            axes.set(title=title, xlabel="Requests served")
            axes.grid(axis="y")
            for (name, end), start in zip(results.stages, [0, *(end for _, end in results.stages)], strict=False):
                axes.axvline(end, color="#bbbbbb", linewidth=1, linestyle=":")
                axes.text((start + end) / 2, 0.02, f"{name} traffic", transform=axes.get_xaxis_transform(), ha="center")
            axes.margins(y=0.15)
        figure.suptitle(
            "Learning from traffic, on prompts not trained on", x=0.008, ha="left", fontweight="bold", fontsize=11
        )
        figure.savefig(path, dpi=150)


def _point_row(point: CurvePoint, first: CurvePoint) -> list[object]:
    return [
        point.workload,
        point.requests,
        point.draft_version,
        None if point.agreement is None else f"{point.agreement:.3f}",
        None if point.agreement is None or first.agreement is None else f"{point.agreement - first.agreement:+.3f}",
        f"{point.tokens_per_step:.2f}",
        f"{point.tokens_per_step / first.tokens_per_step:.2f}",
        f"{point.same_text} of {point.prompts}",
    ]


def _wall_clock_row(timing: WallClockTiming) -> list[object]:
    speeds = (short_number(figures.decode_tokens_per_s) for figures in (timing.base, timing.learned))
    return [timing.workload, "yes" if timing.with_lookup else "no", *speeds, format_ratio(timing.speed_up)]


def _print_interference(load: Interference) -> None:
    print_table(
        ["Learning", "Requests", "Decode tok/s", "First token p50/p99 ms", "Decode before the swap, 95% interval"],
        [
            [
                name,
                figures.requests,
                short_number(figures.decode_tokens_per_s),
                format_milliseconds(figures.first_token_s),
                ratio,
            ]
            for name, figures, ratio in (
                ("paused", load.paused, None),
                ("running", load.training, format_ratio(load.decode_ratio)),
            )
        ],
        f"\nThe first job, under {load.rate:.2g} requests a second",
    )
