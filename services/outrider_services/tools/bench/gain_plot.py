"""What learning has gained, as a picture: speed against requests served."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from outrider_services.tools.bench.plot import NOTE_STYLE, STYLE, TITLE_STYLE, line_style

_NOTE = "Held-out requests, replayed one at a time on the measured cost curve. Bands are 95% intervals."


def draw_gain(
    gains: Sequence[Mapping[str, Any]],
    path: Path,
    title: str = "Decode speed as the server learns from its traffic",
    stages: Sequence[tuple[str, int]] = (),
) -> None:
    """Each of `gains` has `requests`, the three `over_` figures and their `intervals`, as in /admin/gain.

    They come oldest first. `stages` names each workload, with the requests that had been served by its end.
    """
    latest = {gain["requests"]: gain for gain in gains}
    points = [latest[requests] for requests in sorted(latest)]
    # The first measurement has both baselines on the same requests, so their ratio is a new server's speed-up.
    new_server = points[0]["over_plain"] / points[0]["over_base"]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, 4.2), layout="constrained")
        over_base, over_plain = panels = figure.subplots(1, 2)
        _draw_curve(over_base, points, "over_base", 1, line_style(1), "over a new server")
        _draw_curve(over_base, points, "over_base_draft", 1, line_style(2), "over the base draft with the same memory")
        _draw_curve(over_plain, points, "over_plain", new_server, line_style(3), "over no speculation")
        _label_ends(over_base, points[-1], {"over_base": 1, "over_base_draft": 2})
        _label_ends(over_plain, points[-1], {"over_plain": 3})
        over_plain.annotate(
            f"a new server: {new_server:.2f}x", (0, new_server), (4, -14), textcoords="offset points", color="#555555"
        )
        for axes in panels:
            _finish(axes, max(1, points[-1]["requests"]), stages)
        figure.suptitle(title, **TITLE_STYLE)
        figure.supxlabel(_NOTE, **NOTE_STYLE)
        figure.savefig(path, dpi=150)


def _draw_curve(
    axes: Axes, points: Sequence[Mapping[str, Any]], name: str, start: float, style: dict[str, Any], label: str
) -> None:
    requests = [0, *(point["requests"] for point in points)]
    lows, highs = zip((start, start), *(point["intervals"][name] for point in points), strict=True)
    axes.fill_between(requests, lows, highs, color=style["color"], alpha=0.14, linewidth=0)
    axes.plot(requests, [start, *(point[name] for point in points)], linewidth=2, label=f"Speed-up {label}", **style)


def _label_ends(axes: Axes, last: Mapping[str, Any], style_indices: Mapping[str, int]) -> None:
    """Of two labels, one sits above its line's end and one below, so that they never overlap."""
    names = sorted(style_indices, key=lambda name: -last[name])
    for name, side in zip(names, ("bottom", "top") if len(names) > 1 else ("center",), strict=True):
        colour, end = line_style(style_indices[name])["color"], (last["requests"], last[name])
        axes.annotate(f"{last[name]:.2f}x", end, (6, 0), textcoords="offset points", va=side, color=colour, weight=700)


def _finish(axes: Axes, num_requests: int, stages: Sequence[tuple[str, int]]) -> None:
    axes.axhline(1, color=line_style(0)["color"], linewidth=1, zorder=1)
    axes.margins(y=0.12)
    axes.set(xlabel="Requests served", xlim=(-0.02 * num_requests, 1.14 * num_requests))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.grid(axis="y")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, frameon=False)
    for (name, end), start in zip(stages, [0, *(end for _, end in stages)], strict=False):
        if start:
            axes.axvline(start, color="#bbbbbb", linewidth=1, linestyle=":")
        axes.text((start + end) / 2, 0.02, f"{name} traffic", transform=axes.get_xaxis_transform(), ha="center")
