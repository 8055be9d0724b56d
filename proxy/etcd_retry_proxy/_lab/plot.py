"""A drill's latencies over time. Importing this needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from etcd_retry_proxy._lab.drill import Act
from etcd_retry_proxy._lab.report import Request

_TICKS = {0.001: "1 ms", 0.01: "10 ms", 0.1: "100 ms", 1: "1 s", 10: "10 s"}
_BLUE, _RED, _AMBER = "#0072b2", "#d55e00", "#f6dfae"
# Slanted names need the same room however long they are. The pitch is a share of the chart's width.
_NAME_DEGREES, _NAME_PITCH = 30, 0.035


def draw(acts: Sequence[Act], title: str, file: Path) -> None:
    chart(acts, title).savefig(file)


def chart(acts: Sequence[Act], title: str) -> Figure:
    sides = {
        "Direct": [request for act in acts for request in act.direct.requests],
        "Through the proxy": [request for act in acts for request in act.proxied.requests],
    }
    zero = min((request.start for side in sides.values() for request in side), default=0)

    def points(requests: list[Request]) -> tuple[list[float], list[float]]:
        return [request.start - zero for request in requests], [request.latency for request in requests]

    figure = Figure(figsize=(11, 7), dpi=120, layout="constrained")
    figure.suptitle(title)
    names, *panels = figure.subplots(3, sharex=True, height_ratios=(1.1, 3, 3))
    for panel, (name, requests) in zip(panels, sides.items(), strict=True):
        answered = [request for request in requests if request.error is None]
        failed = [request for request in requests if request.error is not None]
        for fault in (fault for act in acts for fault in act.faults):
            panel.axvspan(fault.start - zero, fault.end - zero, color=_AMBER, linewidth=1, zorder=0)
        # As vectors, tens of thousands of dots would make an SVG of many megabytes.
        panel.scatter(*points(answered), s=7, color=_BLUE, linewidths=0, label="answered", rasterized=True)
        panel.scatter(*points(failed), s=26, color=_RED, marker="x", linewidths=1.2, label="error")
        slowest = max((request.latency for request in requests), default=0)
        panel.set_title(
            f"{name}: {len(failed):,} of {len(requests):,} calls failed, slowest {slowest:.2f} s", loc="left"
        )
        panel.set_yscale("log")
        panel.set_yticks(list(_TICKS), list(_TICKS.values()))
        panel.set(ylim=(0.0003, 30), ylabel="Latency")
        panel.margins(x=0.01)
        panel.spines[["top", "right"]].set_visible(False)
    panels[1].set_xlabel(
        "Start of the call (s). Between kinds of fault, both loads pause until every call has ended."
    )
    handles = [*panels[0].get_legend_handles_labels()[0], Patch(color=_AMBER, label="fault")]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    _name_the_acts(names, acts, zero)
    return figure


def _name_the_acts(strip: Axes, acts: Sequence[Act], zero: float) -> None:
    """A bar for each act, and a line from it to its name. Names move sideways until none touches another."""
    strip.set_axis_off()
    strip.set_ylim(0, 1)
    strip.margins(x=0.01)
    spans = [(act.faults[0].start - zero, act.faults[-1].end - zero) for act in acts]
    for start, end in spans:
        strip.axvspan(start, end, ymax=0.1, color=_AMBER, linewidth=1)
    left, right = strip.get_xlim()
    middles = [((start + end) / 2 - left) / (right - left) for start, end in spans]
    for act, middle, place in zip(acts, middles, _spread(middles, _NAME_PITCH), strict=True):
        strip.plot([middle, place], [0.1, 0.25], color="grey", linewidth=0.7, transform=strip.transAxes)
        strip.text(
            place,
            0.28,
            act.kind,
            transform=strip.transAxes,
            rotation=_NAME_DEGREES,
            rotation_mode="anchor",
            fontsize="small",
        )


def _spread(places: list[float], pitch: float) -> list[float]:
    """Ascending places between 0 and 1, moved so that they are `pitch` apart."""
    spread = list(places)
    for at in range(1, len(spread)):
        spread[at] = max(spread[at], spread[at - 1] + pitch)
    limit = 1 - pitch
    for at in reversed(range(len(spread))):
        spread[at] = min(spread[at], limit)
        limit = spread[at] - pitch
    return spread
