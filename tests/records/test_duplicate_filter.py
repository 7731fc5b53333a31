"""Removal of the flows that several sensors or files report."""

import gzip
import zipfile
from itertools import pairwise

import numpy as np
import pytest

from edgeward.config.settings import Settings
from edgeward.gateway.persistence.snapshot import create_snapshot, restore_snapshot
from edgeward.gateway.startup import open_stopped_gateway
from edgeward.inputs.readers.sources import InputSource, read_in_time_order
from edgeward.records import duplicate_filter
from edgeward.records.conversion import encode_json_lines
from edgeward.records.duplicate_filter import DuplicateFilter
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.rejections import RejectionCounter
from support.flows import BASE_RECORD, make_flows
from support.logs import format_table


def generate_flows(count, rate=20.0, port_count=60_000, seed=0):
    """Return `count` flows between two hosts at `rate` per second, from `port_count` source ports."""
    rng, flows = np.random.default_rng(seed), make_flows({})[np.zeros(count, int)]
    flows.rows["ts"] += np.cumsum(rng.exponential(1 / rate, count))
    flows.rows["src_port"] = np.arange(count) % port_count
    return flows


def remeter_flows(flows, offset_seconds=0.004, seed=1):
    """Return `flows` as another meter reports them, with a clock offset, jitter and other byte counts."""
    copy = flows[np.arange(len(flows))]
    copy.rows["ts"] += offset_seconds + np.random.default_rng(seed).uniform(-0.002, 0.002, len(flows))
    copy.rows["src_bytes"] += 14
    return copy


def count_kept_flows(flow_filter, flows, sensor):
    return len(flow_filter.remove_duplicates(flows, sensor)[0])


def read_files(*paths, **options):
    rejections = RejectionCounter()
    batches = list(read_in_time_order([InputSource(path) for path in paths], rejections, **options))
    return FlowBatch.concatenate_batches(batches), rejections.skipped.total()


@pytest.mark.parametrize("offset_seconds", [0, 0.004, -0.02])
@pytest.mark.parametrize("batch_size", [7, 3000], ids=["interleaved", "delayed"])
@pytest.mark.parametrize("sensor_count", [2, 5])
def test_flow_from_several_sensors_is_kept_once(sensor_count, batch_size, offset_seconds):
    flows, flow_filter, rng = generate_flows(3000), DuplicateFilter(), np.random.default_rng(0)
    copies = [flows] + [remeter_flows(flows, offset_seconds, seed) for seed in range(1, sensor_count)]
    kept_ports = []
    for start in range(0, len(flows), batch_size):
        for index in rng.permutation(sensor_count):
            kept, _ = flow_filter.remove_duplicates(copies[index][start : start + batch_size], f"tap{index}")
            kept_ports += kept.rows["src_port"].tolist()
    assert sorted(kept_ports) == list(range(3000))
    assert flow_filter.duplicate_count == 3000 * (sensor_count - 1)


@pytest.mark.parametrize("rate", [200, 20_000, 1e12], ids=["slow", "fast", "one timestamp"])
def test_flood_of_identical_flows_is_kept_completely_and_once(rate):
    flood, flow_filter = generate_flows(20_000, rate, port_count=1), DuplicateFilter()
    assert count_kept_flows(flow_filter, flood[:10_000], "a") == 10_000
    assert count_kept_flows(flow_filter, make_flows({"dst_port": 53}), "b") == 1
    assert count_kept_flows(flow_filter, flood[10_000:], "a") == 10_000
    assert count_kept_flows(flow_filter, remeter_flows(flood), "b") == 0


def test_sensor_that_saw_more_of_a_flood_adds_the_difference():
    flood, flow_filter = generate_flows(1000, 1e12, port_count=1), DuplicateFilter()
    assert count_kept_flows(flow_filter, flood[:300], "a") == 300
    assert count_kept_flows(flow_filter, flood, "b") == 700


def test_flow_that_differs_in_one_key_field_is_kept():
    changes = [{"src_ip": "192.168.1.21"}, {"dst_ip": "203.0.113.8"}, {"src_port": 1}, {"dst_port": 24}]
    changes += [{"proto": 17}, {"ts": BASE_RECORD["ts"] + 0.06}, {"src_ip": "2001:db8::ffff:c0a8:114"}]
    flow_filter = DuplicateFilter()
    flow_filter.remove_duplicates(make_flows({}), "a")
    assert count_kept_flows(flow_filter, make_flows(*changes), "b") == len(changes)


def test_only_sensor_allocates_no_table():
    flow_filter = DuplicateFilter()
    assert count_kept_flows(flow_filter, generate_flows(1000), "a") == 1000
    assert sum(map(len, create_snapshot({"duplicates": flow_filter}).values())) < 9 * 1000


@pytest.mark.parametrize("factor", [1, 2, 10])
def test_flows_older_than_history_are_kept_and_counted(factor, monkeypatch):
    monkeypatch.setattr(duplicate_filter, "MAX_LOGGED_KEYS", 1024)
    monkeypatch.setattr(duplicate_filter, "_SAMPLE_INTERVAL_FLOWS", 64)
    flows, flow_filter = generate_flows(1024 * factor), DuplicateFilter()
    for start in range(0, len(flows), 1500):
        flow_filter.remove_duplicates(flows[start : start + 1500], "a")
    kept, unchecked_count = flow_filter.remove_duplicates(flows, "b")
    assert kept.rows.tobytes() == flows.rows[:-1024].tobytes()
    assert len(kept) - 64 <= unchecked_count <= len(kept)


def test_full_table_keeps_recent_flows(monkeypatch):
    monkeypatch.setattr(duplicate_filter, "SET_COUNT", 64)
    flows, flow_filter = generate_flows(10 * 64 * 16), DuplicateFilter()
    flow_filter.remove_duplicates(flows[:1], "b")
    assert count_kept_flows(flow_filter, flows[1:], "a") == len(flows) - 1
    assert count_kept_flows(flow_filter, flows[-256:], "b") == 0


def test_result_does_not_depend_on_batching_or_snapshots():
    flows = generate_flows(2000, 500, port_count=5)
    inputs, results = [("a", flows[:1500]), ("b", remeter_flows(flows)), ("a", flows[1500:])], []
    for bounds in ([0, 2000], [0, 1, 700, 2000]):
        flow_filter, kept_times = DuplicateFilter(), []
        for sensor, batch in inputs:
            for start, stop in pairwise(bounds):
                kept_times += flow_filter.remove_duplicates(batch[start:stop], sensor)[0].rows["ts"].tolist()
                if start:
                    snapshot, flow_filter = create_snapshot({"x": flow_filter}), DuplicateFilter()
                    restore_snapshot({"x": flow_filter}, snapshot)
        results.append((kept_times, flow_filter.duplicate_count))
    assert results[0] == results[1]


def test_restored_copy_shares_no_table_with_original():
    flows, original, copy = generate_flows(100), DuplicateFilter(), DuplicateFilter()
    for sensor in "ab":
        original.remove_duplicates(flows[:1], sensor)
    restore_snapshot({"x": copy}, create_snapshot({"x": original}))  # as a shadow run does
    for flow_filter in (original, copy):
        assert count_kept_flows(flow_filter, flows[1:], "a") == 99
    for flow_filter in (original, copy):
        assert [count_kept_flows(flow_filter, flows[1:], "b") for _ in range(2)] == [0, 99]


def test_gateway_removes_duplicates_across_restart_and_crash(tmp_path):
    flows = generate_flows(300)
    for sensor, snapshot in (("a", True), ("b", True), ("c", False), ("d", False)):
        with open_stopped_gateway(Settings(), tmp_path) as durable:
            durable.push_flows(remeter_flows(flows, seed=ord(sensor)), sensor)
            durable.advance_time(3600)
            durable.commit_pending(snapshot=snapshot)
    assert (durable.pipeline.scored_flow_count, durable.pipeline.duplicate_flow_count) == (300, 900)


def test_repeated_file_is_read_once(tmp_path):
    content = encode_json_lines(generate_flows(500, 1e12, port_count=3))
    (path := tmp_path / "flows.jsonl").write_bytes(content)
    (tmp_path / "copy.gz").write_bytes(gzip.compress(content))
    with zipfile.ZipFile(tmp_path / "copies.zip", "w") as archive:
        for name in "ab":
            archive.writestr(name, content)
    expected, _ = read_files(path)
    assert len(expected) == 500
    for paths in ([path, path], [path, tmp_path / "copy.gz"], [tmp_path / "copies.zip"]):
        flows, duplicate_count = read_files(*paths)
        assert (encode_json_lines(flows), duplicate_count) == (encode_json_lines(expected), 500)
        assert flows.extra.keys() == expected.extra.keys()
    assert len(read_files(path, path, add_source_index=True)[0]) == 1000


def test_overlapping_files_are_merged(tmp_path):
    flows = generate_flows(900)
    (tmp_path / "a").write_bytes(encode_json_lines(flows[:600]))
    (tmp_path / "b").write_bytes(encode_json_lines(remeter_flows(flows[300:])))
    merged, duplicate_count = read_files(tmp_path / "a", tmp_path / "b")
    assert (sorted(merged.rows["src_port"]), duplicate_count) == (list(range(900)), 300)


def test_rows_without_timestamps_are_never_duplicates(tmp_path):
    row = {field: value for field, value in BASE_RECORD.items() if field != "ts"}
    for name in "ab":
        (tmp_path / name).write_text(format_table(*[row] * 20))
    assert len(read_files(tmp_path / "a", tmp_path / "b")[0]) == 40
