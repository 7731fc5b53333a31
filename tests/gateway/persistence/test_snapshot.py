"""A pipeline keeps its state across a snapshot and a bundle swap, and packed flows keep their values."""

import msgspec
import numpy as np
import pytest

from edgeward.config.settings import LimitSettings, Settings
from edgeward.detection.pipeline import Pipeline
from edgeward.gateway.persistence.snapshot import create_snapshot, restore_snapshot
from edgeward.inference.bundle import Bundle
from edgeward.records.packed_batch import PackedFlowBatch
from edgeward.simulator.simulation import simulate_traffic
from support.commands import invoke_cli
from support.flows import make_flows
from support.heads import add_packet_heads

FLOWS = add_packet_heads(simulate_traffic(5, device_count=6, duration_seconds=900))
SENSOR = "a"


def assert_restarts_preserve_results(bundle):
    """Compare an uninterrupted pipeline with one that is restored after every batch. Return the alerts."""
    reference, restarted = Pipeline(bundle, Settings()), Pipeline(bundle, Settings())
    batch_size, alerts = len(FLOWS) // 7, []
    for start_index in range(0, len(FLOWS), batch_size):
        alerts += reference.push_flows(FLOWS[start_index : start_index + batch_size], SENSOR)
        restarted.push_flows(FLOWS[start_index : start_index + batch_size], SENSOR)
        snapshot = create_snapshot(restarted.get_stateful_components())
        restarted = Pipeline(bundle, Settings())
        assert restore_snapshot(restarted.get_stateful_components(), snapshot) == []
    *_, actual = restarted.replay_recording([FLOWS[-50:]])
    *_, expected = reference.replay_recording([FLOWS[-50:]])
    assert np.array_equal(actual.predictions.scores, expected.predictions.scores)
    assert restarted.finish_stream() == reference.finish_stream()
    assert restarted.scored_flow_count == reference.scored_flow_count
    return alerts


def test_restarts_preserve_results_of_starter_model():
    alerts = assert_restarts_preserve_results(Bundle.read_file())
    assert alerts


def test_restarts_preserve_results_of_each_model(each_run_directory, tmp_path):
    bundle_path = tmp_path / "bundle.zip"
    invoke_cli("export", each_run_directory, "--target", "onnx", "--precision", "fp32", "--out", bundle_path)
    assert_restarts_preserve_results(Bundle.read_file(bundle_path))


def test_open_incidents_are_restored_when_limits_change():
    original = Pipeline(Bundle.read_file(), Settings())
    original.push_flows(FLOWS, SENSOR)
    snapshot = create_snapshot(original.get_stateful_components())
    resized = Pipeline(Bundle.read_file(), Settings(limits=LimitSettings(pairs=64)))
    assert restore_snapshot(resized.get_stateful_components(), snapshot) == ["context"]
    assert list(resized.open_incidents) == list(original.open_incidents) != []


def test_bundle_swap_scores_every_flow_and_ends_every_incident():
    old_bundle = Bundle.read_file()
    new_manifest = msgspec.structs.replace(old_bundle.manifest, scores={"note": 1})
    new_bundle = Bundle.from_files(new_manifest, old_bundle.files, "new")
    pipeline, swap_index = Pipeline(old_bundle, Settings()), len(FLOWS) // 2
    alerts_before = pipeline.push_flows(FLOWS[:swap_index], SENSOR) + pipeline.swap_bundle(new_bundle)
    assert pipeline.scored_flow_count == swap_index
    alerts_after = pipeline.push_flows(FLOWS[swap_index:], SENSOR) + pipeline.finish_stream()
    assert pipeline.scored_flow_count == len(FLOWS)
    assert {alert.model["version"] for alert in alerts_after} == {new_bundle.version}
    alerts = alerts_before + alerts_after
    opened_ids = {alert.id for alert in alerts if alert.state == "new"}
    ended_ids = {alert.id for alert in alerts if alert.state == "end"}
    assert opened_ids == ended_ids != set()


@pytest.mark.parametrize("overrides", [{}, {"stats": {"ttl": 3}, "head": b"\x00\xff", "label": "é"}])
def test_packed_flows_round_trip_through_msgpack(overrides):
    expected = make_flows({}, overrides, {"src_ip": "fe80::1"})
    encoded = msgspec.msgpack.encode(PackedFlowBatch.from_batch(expected))
    actual = msgspec.msgpack.decode(encoded, type=PackedFlowBatch).to_batch()
    assert (actual.rows == expected.rows).all()
    np.testing.assert_equal(actual.extra, expected.extra)


def test_field_missing_from_packed_flows_gets_its_default():
    packed = PackedFlowBatch.from_batch(make_flows({"src_flags": 2}))
    older_fields = [field for field in packed.fields if field[0] != "src_flags"]
    older_packed = msgspec.structs.replace(packed, fields=older_fields)
    assert (older_packed.to_batch().rows == make_flows({}).rows).all()
