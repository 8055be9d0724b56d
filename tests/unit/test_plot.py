"""The drill's chart stays readable however unevenly the faults share its time."""

import itertools
import math
from types import SimpleNamespace

import pytest

from etcd_retry_proxy._lab.drill import KINDS, Act
from etcd_retry_proxy._lab.plot import chart
from etcd_retry_proxy._lab.report import Report, Request


@pytest.mark.parametrize("long_one", [0, 6, len(KINDS) - 1])
def test_no_faults_name_touches_another_or_the_data(long_one):
    acts, start = [], 0
    for place, kind in enumerate(KINDS):
        end = start + (300 if place == long_one else 1)
        report = Report([Request("get", False, start, 7), Request("get", False, end, 0.01)])
        acts.append(Act(kind, [SimpleNamespace(start=start, end=end)], report, report))
        start = end + 0.5
    figure = chart(acts, "A drill")
    figure.draw_without_rendering()

    strip, top_panel, _ = figure.axes
    assert [name.get_text() for name in strip.texts] == list(KINDS)
    anchors = [strip.transAxes.transform(name.get_position())[0] for name in strip.texts]
    for name, (here, there) in zip(strip.texts, itertools.pairwise(anchors), strict=False):
        between_baselines = (there - here) * math.sin(math.radians(name.get_rotation()))
        assert between_baselines > name.get_fontsize() * figure.dpi / 72
    for name in strip.texts:
        box = name.get_window_extent()
        assert box.y0 > top_panel.get_tightbbox().y1
        assert figure.bbox.contains(box.x1, box.y1)
