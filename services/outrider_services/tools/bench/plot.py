"""The figures as a picture: bars at one load, lines over a sweep or a ramp."""

import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from outrider_learning.speed_ratio import Ratio
from outrider_services.tools.bench.figures import Figures, LoadResult, SpeedUp
from outrider_services.tools.bench.report import BenchReport
from outrider_services.tools.bench.tables import short_number

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#7f7f7f", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^Dv<>PX"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "svg.fonttype": "none",
}
TITLE_STYLE: dict[str, Any] = {"x": 0.008, "ha": "left", "fontweight": "bold", "fontsize": 11, "wrap": True}
NOTE_STYLE: dict[str, Any] = {"x": 0.008, "ha": "left", "fontsize": 9, "color": "#555555"}


class Panel(NamedTuple):
    title: str
    value: Callable[[Figures], float | None]
    ratio: Callable[[SpeedUp], Ratio | None]


_DECODE = Panel("Decode speed, tokens/s", lambda figures: figures.decode_tokens_per_s, lambda up: up.decode)
_TOTAL = Panel("Total throughput, tokens/s", lambda figures: figures.total_tokens_per_s, lambda up: up.total)
_FIRST_TOKEN = Panel(
    "Mean time to first token, s", lambda figures: figures.mean_first_token_s, lambda up: up.first_token
)
_LATENCY = Panel("Mean latency, s", lambda figures: figures.mean_latency_s, lambda up: up.latency)


def draw(report: BenchReport, path: Path) -> None:
    results = [result for result in report.results if result.load.clients or result.load.rate]
    with matplotlib.rc_context(STYLE):
        figure = _bars(report, results[0]) if len(results) == 1 else _lines(report, results)
        figure.suptitle(_title(report, results), **TITLE_STYLE)
        figure.savefig(path, dpi=150)


def line_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)], "markersize": 4}


def _title(report: BenchReport, results: Sequence[LoadResult]) -> str:
    workload = report.settings.workload
    parts = [workload.name if workload else "Built-in prompts"]
    if len(results) == 1:
        load = results[0].load
        parts.append(load.label if load.clients else f"{load.rate:g} requests a second")
    parts.append(f"{sum(len(finished.plan.requests) for finished in report.rounds)} requests an arm")
    if errors := sum(figures.errors for result in results for figures in result.figures.values()):
        parts.append(f"{errors} failed")
    return ", ".join(parts)


def _bars(report: BenchReport, result: LoadResult) -> Figure:
    arms = report.arms
    figure = Figure(figsize=(11, 1.3 + 0.45 * len(arms)), layout="constrained")
    panels = (_DECODE, _TOTAL if result.load.clients else _LATENCY, _FIRST_TOKEN)
    for axes, panel in zip(figure.subplots(1, 3, sharey=True), panels, strict=True):
        values = [panel.value(result.figures[arm]) for arm in arms]
        ratios = [_ratio(report, result, arm, panel) for arm in arms]
        colours = [_COLOURS[index % len(_COLOURS)] for index in range(len(arms))]
        bars = axes.barh(range(len(arms)), [value or 0 for value in values], height=0.65, color=colours)
        axes.bar_label(bars, [_bar_label(*pair) for pair in zip(values, ratios, strict=True)], padding=4, fontsize=9)
        axes.set_yticks(range(len(arms)), [textwrap.fill(arm, 24) for arm in arms])
        axes.set(title=panel.title, ylim=(len(arms) - 0.5, -0.5), xticks=[])
        axes.set_xlim(0, 1.6 * max(value or 0 for value in values) or 1)
        axes.tick_params(left=False)
        axes.spines["bottom"].set_visible(False)
    if len(arms) > 1:
        note = f"Under each figure: the speed-up over {report.baseline}, with its 95% interval."
        figure.supxlabel(note, **NOTE_STYLE)
    return figure


def _bar_label(value: float | None, ratio: Ratio | None) -> str:
    if ratio is None:
        return short_number(value)
    interval = "" if ratio.low is None else f" ({short_number(ratio.low)}-{short_number(ratio.high)})"
    return f"{short_number(value)}\n{short_number(ratio.value)}x{interval}"


def _lines(report: BenchReport, results: Sequence[LoadResult]) -> Figure:
    is_sweep = results[0].load.clients is not None
    # Under Poisson arrivals the rate sets the throughput, so latency tells the arms apart.
    headline = _TOTAL if is_sweep else _LATENCY
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = figure.subplots(1, 3 if len(report.arms) > 1 else 2)
    for index, arm in enumerate(report.arms):
        style = line_style(index)
        for axes, panel in zip(panels, (headline, _DECODE), strict=False):
            axes.plot([panel.value(result.figures[arm]) or math.nan for result in results], **style)
            axes.set_title(panel.title)
        if arm != report.baseline:
            # Side by side, so that no interval hides another.
            shift = 0.04 * (index - (len(report.arms) - 1) / 2)
            _draw_ratios(panels[2], [_ratio(report, result, arm, headline) for result in results], shift, style)
        elif len(panels) > 2:
            panels[2].axhline(1, color=style["color"], linewidth=1)
            panels[2].set_title(f"{'Throughput' if is_sweep else 'Latency'} speed-up, 95% interval")
    for axes in panels:
        axes.set_xticks(range(len(results)), [f"{result.load.clients or result.load.rate:g}" for result in results])
        axes.set_xlabel("Clients" if is_sweep else "Requests a second, in order of time")
        axes.set_xlim(-0.3, len(results) - 0.7)
        axes.grid(axis="y")
    for axes in panels[:2]:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    names = [
        textwrap.fill(arm + " (baseline)" * (arm == report.baseline and len(panels) > 2), 30) for arm in report.arms
    ]
    figure.legend(panels[0].get_lines(), names, loc="outside lower center", ncols=min(len(names), 6), frameon=False)
    return figure


def _draw_ratios(axes: Axes, ratios: Sequence[Ratio | None], shift: float, style: dict[str, Any]) -> None:
    positions = [index + shift for index in range(len(ratios))]
    axes.plot(positions, [ratio.value if ratio else math.nan for ratio in ratios], **style)
    for position, ratio in zip(positions, ratios, strict=True):
        if ratio and ratio.low and ratio.high:
            axes.vlines(position, ratio.low, ratio.high, color=style["color"], linewidth=1)


def _ratio(report: BenchReport, result: LoadResult, arm: str, panel: Panel) -> Ratio | None:
    return None if arm == report.baseline else panel.ratio(result.speed_ups[arm][report.baseline])
