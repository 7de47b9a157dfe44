"""The figures as tables for a terminal. Names are `Text`, so that rich reads no markup in them."""

from collections.abc import Iterator

from rich import box
from rich.table import Table
from rich.text import Text

from outrider_learning.speed_ratio import Ratio
from outrider_services.tools.bench.figures import Figures
from outrider_services.tools.bench.report import BenchReport
from outrider_services.tools.bench.stats import Percentiles


def tables(report: BenchReport) -> Iterator[Table]:
    yield _speeds(report)
    if len(report.arms) > 1:
        yield _speed_ups(report)
    yield _replies(report)


def short_number(value: float | None) -> str:
    """Returns two or three significant digits, without an exponent."""
    if value is None:
        return "-"
    decimals = sum(value < bound for bound in (99.95, 9.995, 0.0995, 0.00995))
    return f"{value:.{decimals}f}"


def _speeds(report: BenchReport) -> Table:
    headers = ["Decode\ntok/s", "Total\ntok/s", "First token\np50/p99 ms", "Per token\np50/p99 ms"]
    table = _table("Speed", *headers, "Latency\nmean s", "Tokens\na step")
    for result in report.results:
        table.add_row(Text(result.load.label, "bold"))
        for arm, figures in result.figures.items():
            table.add_row(
                _name(arm, figures),
                short_number(figures.decode_tokens_per_s),
                short_number(figures.total_tokens_per_s),
                format_milliseconds(figures.first_token_s),
                format_milliseconds(figures.per_token_s),
                short_number(figures.mean_latency_s),
                short_number(figures.tokens_per_step),
            )
    return table


def _speed_ups(report: BenchReport) -> Table:
    title = f"Speed-up over {report.baseline} and its 95% interval; above 1 is faster"
    table = _table(title, "Decode", "Total", "First token", "Latency")
    for result in report.results:
        table.add_row(Text(result.load.label, "bold"))
        for arm, against in result.speed_ups.items():
            if up := against.get(report.baseline):
                ratios = (up.decode, up.total, up.first_token, up.latency)
                table.add_row(_name(arm, result.figures[arm]), *map(format_ratio, ratios))
    return table


def _replies(report: BenchReport) -> Table:
    first, *others = report.arms
    compared = ["Same text", "Same logprobs"][: 1 + report.settings.logprobs] if others else []
    title = f"Replies, compared with those of {first}" if others else "Replies"
    table = _table(title, "Requests", "Errors", "Cached tokens", *compared)
    for arm in report.arms:
        # A ramp's last result repeats its stages.
        loads = [result.figures[arm] for result in report.results if result.load.clients or result.load.rate]
        errors = sum(figures.errors for figures in loads)
        cached = [figures.cached_tokens for figures in loads if figures.cached_tokens is not None]
        table.add_row(
            Text(f" {arm}"),
            str(sum(figures.requests for figures in loads)),
            Text(str(errors), "red" if errors else ""),
            str(sum(cached)) if cached else "-",
            *([] if arm == first else _agreement(loads)[: len(compared)]),
        )
    return table


def _agreement(loads: list[Figures]) -> list[str]:
    compared = sum(figures.compared for figures in loads)
    logprobs = [figures.same_logprobs for figures in loads if figures.same_logprobs is not None]
    same_text = sum(figures.same_text for figures in loads)
    return [f"{same_text} of {compared}", f"{sum(logprobs)} of {compared}" if logprobs else "not sent"]


def _table(title: str, *headers: str) -> Table:
    table = Table(
        title=Text(title, "bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    # Only names give way in a narrow terminal: a number is never cut.
    table.add_column("Arm", overflow="fold")
    for header in headers:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _name(arm: str, figures: Figures) -> Text:
    return Text.assemble(f" {arm}", (f" ({figures.errors} failed)" if figures.errors else "", "red"))


def format_milliseconds(seconds: Percentiles | None) -> str:
    return f"{short_number(seconds.p50 * 1000)}/{short_number(seconds.p99 * 1000)}" if seconds else "-"


def format_ratio(ratio: Ratio | None) -> Text:
    if ratio is None:
        return Text("-")
    # Two noisy rounds can give a bound in the millions, which would not fit in its column.
    high = "999+" if (ratio.high or 0) > 999 else short_number(ratio.high)
    interval = "" if ratio.low is None else f" {short_number(ratio.low)}-{high}"
    return Text.assemble((short_number(ratio.value), "bold"), (interval, "dim"))
