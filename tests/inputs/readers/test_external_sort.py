"""The external merge sort, and the timeline that is built with it."""

import tracemalloc
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edgeward.inputs.readers import external_sort
from edgeward.inputs.readers.sources import InputSource, read_in_time_order
from edgeward.records.conversion import encode_json_lines
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.rejections import RejectionCounter
from support.flows import BASE_RECORD, make_flows
from support.logs import format_table


def sort_by_end_time(batches):
    return external_sort.sort_batches(batches, lambda flows: flows.end_times)


@given(st.lists(st.lists(st.integers(0, 6), max_size=12), max_size=14))
def test_external_sort_equals_stable_in_memory_sort(timestamps_by_batch):
    optional_fields = [{"label": "a"}, {"stats": {"n": 1.5}, "head": "AAEC"}, {}]
    batches = [
        make_flows(
            *(
                {"ts": ts, "src_port": i, "dst_port": j} | optional_fields[i % 3]
                for j, ts in enumerate(timestamps)
            )
        )
        for i, timestamps in enumerate(timestamps_by_batch)
    ]
    with patch.multiple(external_sort, RUN_BYTES=1500, FAN_IN=2):
        merged = FlowBatch.concatenate_batches(list(sort_by_end_time(batches)))
    assert encode_json_lines(merged) == encode_json_lines(
        FlowBatch.concatenate_batches(batches).sort_by_end_time()
    )


def test_peak_memory_does_not_grow_with_input_size():
    def generate_batches(batch_count):
        rng = np.random.default_rng(0)
        for _ in range(batch_count):
            flows = FlowBatch.create_zeroed(2000)
            flows.rows["ts"] = rng.random(2000)
            yield flows

    def measure_peak_bytes(batch_count):
        tracemalloc.start()
        try:
            assert sum(map(len, sort_by_end_time(generate_batches(batch_count)))) == batch_count * 2000
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with patch.multiple(external_sort, RUN_BYTES=1_000_000, FAN_IN=4):
        assert measure_peak_bytes(300) < 1.3 * measure_peak_bytes(30)


def test_rows_without_timestamps_are_shuffled_deterministically(tmp_path):
    row = {field: value for field, value in BASE_RECORD.items() if field != "ts"}
    (tmp_path / "untimestamped").write_text(
        format_table(*(row | {"src_port": i, "duration": i} for i in range(50)))
    )
    (tmp_path / "timestamped").write_text(format_table(BASE_RECORD))
    sources = [InputSource(tmp_path / "untimestamped"), InputSource(tmp_path / "timestamped")]
    first, second = (
        FlowBatch.concatenate_batches(
            list(read_in_time_order(sources, RejectionCounter(), add_source_index=True))
        )
        for _ in range(2)
    )
    ports = first.rows["src_port"][1:].tolist()
    assert ports != sorted(ports) == list(range(50))
    assert first.extra["file"].tolist() == [1] + [0] * 50
    assert (np.diff(first.end_times) > 0).all()
    assert encode_json_lines(first) == encode_json_lines(second)
