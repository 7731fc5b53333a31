"""Tests when windows close."""

import numpy as np

from edgeward.features.windows import WindowAssembler, WindowSettings
from support.flows import make_flows


def pop_window_sizes(assembler, **options):
    return [size for windows in assembler.pop_windows(**options) for size in np.diff(windows.bounds)]


def test_window_closes_at_interval_boundary_and_late_flow_joins_open_window():
    assembler = WindowAssembler(WindowSettings())
    assembler.add_flows(make_flows({"ts": 10.1}, {"ts": 5, "duration": 5.9}, {"ts": 12.0}, {"ts": 10.2}), "a")
    assert pop_window_sizes(assembler) == [2]
    assert pop_window_sizes(assembler) == []
    assert pop_window_sizes(assembler, flush=True) == [2]


def test_full_window_closes_immediately():
    assembler = WindowAssembler(WindowSettings(max_flows=2))
    assembler.add_flows(make_flows(*[{}] * 4), "a")
    assert (pop_window_sizes(assembler), assembler.pending_flow_count) == ([2, 2], 0)
