"""A drill's latencies over time. Importing this needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from etcd_retry_proxy._lab.drill import Act
from etcd_retry_proxy._lab.report import Request

_TICKS = {0.001: "1 ms", 0.01: "10 ms", 0.1: "100 ms", 1: "1 s", 10: "10 s"}
_BLUE, _RED, _AMBER = "#0072b2", "#d55e00", "#f6dfae"


def draw(acts: Sequence[Act], title: str, file: Path) -> None:
    sides = {
        "Direct": [request for act in acts for request in act.direct.requests],
        "Through the proxy": [request for act in acts for request in act.proxied.requests],
    }
    zero = min((request.start for side in sides.values() for request in side), default=0)

    def points(requests: list[Request]) -> tuple[list[float], list[float]]:
        return [request.start - zero for request in requests], [request.latency for request in requests]

    figure = Figure(figsize=(11, 6), dpi=120, layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(2, sharex=True, sharey=True)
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
        panel.set(ylim=(0.0003, 60), ylabel="Latency")
        panel.margins(x=0.01)
        panel.spines[["top", "right"]].set_visible(False)
        for place, act in enumerate(acts):
            middle = (act.faults[0].start + act.faults[-1].end) / 2 - zero
            # A name can be wider than its act, so neighbours stand at different heights.
            panel.text(middle, 25 if place % 2 else 55, act.kind, ha="center", va="top", fontsize="small")
    panels[1].set_xlabel(
        "Start of the call (s). Between kinds of fault, both loads pause until every call has ended."
    )
    handles = [*panels[0].get_legend_handles_labels()[0], Patch(color=_AMBER, label="fault")]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file)
