"""Tests of the `silent-sensor` notice."""

import msgspec
import pytest

from edgeward.config.settings import Settings
from edgeward.detection.incidents import sensor_monitor
from edgeward.detection.incidents.sensor_activity import SensorActivity
from edgeward.detection.incidents.sensor_monitor import MAX_MONITORED_SENSORS, MAX_SEPARATE_INCIDENTS
from edgeward.gateway.persistence.migrations import convert_sensor_activities
from edgeward.gateway.startup import open_stopped_gateway
from edgeward.schemas.commands import MuteCommand
from support.flows import make_flows
from support.loads import make_scan
from support.sites import CAMERA_FLOW, PipelineHarness, repeat_flow, schedule_flow

SENSOR_FLOWS = make_flows(*repeat_flow(10, CAMERA_FLOW, -0.03, 0))


@pytest.mark.parametrize(
    "batches",
    [[SENSOR_FLOWS[:1]], [SENSOR_FLOWS[:1]] * 30, [SENSOR_FLOWS[:1], SENSOR_FLOWS[-1:]], [make_scan(0)]],
    ids=["one record", "repeated record", "two records", "burst"],
)
def test_unconfirmed_sensor_is_not_reported_silent(batches):
    pipeline = PipelineHarness().pipeline
    for flows in batches:
        pipeline.push_flows(flows, "laptop")
        pipeline.advance_time(10)
    alerts = pipeline.advance_time(1000) + pipeline.advance_time(7 * 86_400)
    assert "silent-sensor" not in [alert.class_ for alert in alerts]
    assert pipeline._sensor_monitor.activities == {}


def test_sensor_confirmation_accumulates_across_restarts(tmp_path):
    for indices in (range(6), range(6, len(SENSOR_FLOWS))):
        with open_stopped_gateway(Settings(), tmp_path) as durable:
            for index in indices:
                durable.push_flows(SENSOR_FLOWS[index : index + 1], "mirror")
            durable.push_flows(SENSOR_FLOWS[:1], "laptop")
            durable.prepare_shutdown()
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        assert [alert.device for alert in durable.advance_time(1000)] == ["mirror"]


def test_silent_sensor_incident_ends_when_sensor_resumes():
    pipeline = PipelineHarness().pipeline
    pipeline.push_flows(SENSOR_FLOWS, "mirror")
    assert pipeline.advance_time(890) == []
    (silent,) = pipeline.advance_time(20)
    assert (silent.class_, silent.severity, silent.device) == ("silent-sensor", "high", "mirror")
    assert (pipeline.silent_sensors, pipeline.advance_time(3600)) == (["mirror"], [])
    (end,) = pipeline.push_flows(make_flows(*schedule_flow(2, CAMERA_FLOW)), "mirror")
    assert (end.id, end.state, pipeline.silent_sensors) == (silent.id, "end", [])
    assert [alert.device for alert in pipeline.advance_time(1000)] == ["mirror"]  # it stays confirmed


def test_silence_is_measured_by_other_sensors_traffic_but_not_clock_jumps():
    pipeline = PipelineHarness().pipeline
    for sensor in "ab":
        pipeline.push_flows(SENSOR_FLOWS, sensor)
    assert pipeline.push_flows(make_flows(*repeat_flow(1, CAMERA_FLOW, 20, 20.01)), "a") == []
    alerts = pipeline.push_flows(make_flows(*repeat_flow(60, CAMERA_FLOW, 20.02, 21)), "a")
    assert [alert.device for alert in alerts] == ["b"]


@pytest.mark.parametrize("sender", ["mirror", "laptop"])
def test_recording_does_not_affect_silence_detection(sender):
    pipeline = PipelineHarness().pipeline
    pipeline.push_flows(SENSOR_FLOWS, "mirror")
    recording = make_flows(*repeat_flow(30, CAMERA_FLOW, 0, 2))
    assert pipeline.push_flows(recording, sender, live=False) + pipeline.advance_time(890) == []
    assert [alert.device for alert in pipeline.advance_time(20) + pipeline.advance_time(3600)] == ["mirror"]


def test_recording_flag_survives_journal_replay(tmp_path):
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        durable.push_flows(SENSOR_FLOWS, "laptop", live=False)
        durable.push_flows(SENSOR_FLOWS, "mirror")
        durable.commit_pending()
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        assert [alert.device for alert in durable.advance_time(1000)] == ["mirror"]


def send_heartbeats(pipeline, sensors, seconds):
    return [alert for _ in range(seconds // 60) for alert in pipeline.record_heartbeats(sensors, 60)]


def test_sensor_with_heartbeat_is_silent_only_when_heartbeat_stops():
    pipeline = PipelineHarness().pipeline
    pipeline.push_flows(SENSOR_FLOWS, "mirror")
    assert send_heartbeats(pipeline, ["mirror"], 36_000) + send_heartbeats(pipeline, [], 900) == []
    (silent,) = send_heartbeats(pipeline, [], 60)
    (end,) = send_heartbeats(pipeline, ["mirror"], 60)
    assert (silent.device, end.id, end.state) == ("mirror", silent.id, "end")


def test_heartbeats_before_first_flow_of_site_cause_no_alert():
    pipeline = PipelineHarness().pipeline
    assert send_heartbeats(pipeline, ["mirror"], 300) + send_heartbeats(pipeline, [], 3600) == []


@pytest.mark.parametrize("snapshot", [False, True], ids=["crash", "planned stop"])
def test_backlog_after_restart_does_not_count_as_silence(tmp_path, snapshot):
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        durable.record_heartbeats([], 0)
        for sensor in "ab":
            durable.push_flows(SENSOR_FLOWS, sensor)
        durable.record_heartbeats([], 300)
        durable.commit_pending(snapshot=snapshot)
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        assert durable.push_flows(make_flows(*repeat_flow(10, CAMERA_FLOW, 0, 2)), "a") == []
        assert send_heartbeats(durable, ["a"], 600) == []
        assert [alert.device for alert in send_heartbeats(durable, ["a"], 60)] == ["b"]


@pytest.mark.parametrize("sensor_count", [300, 3000, MAX_MONITORED_SENSORS])
def test_dead_sensor_is_reported_among_many(sensor_count):
    pipeline, sensors = PipelineHarness().pipeline, [f"tap{index}" for index in range(sensor_count)]
    for sensor in sensors:
        pipeline.push_flows(SENSOR_FLOWS, sensor)
    assert [alert.device for alert in send_heartbeats(pipeline, sensors[1:], 1200)] == ["tap0"]
    assert "sensors" not in pipeline.limit_counter.counts


@pytest.mark.parametrize("factor", [2, 10])
def test_sensors_over_limit_are_counted_and_displace_no_monitored_sensor(factor, monkeypatch):
    monkeypatch.setattr(sensor_monitor, "MAX_MONITORED_SENSORS", 100)
    pipeline, sensors = PipelineHarness().pipeline, [f"tap{index}" for index in range(100 * factor)]
    pipeline.push_flows(SENSOR_FLOWS, "tap0")
    send_heartbeats(pipeline, sensors, 60)
    assert pipeline.limit_counter.counts["sensors"] == len(sensors) - 100
    assert [alert.device for alert in send_heartbeats(pipeline, sensors[1:], 1200)] == ["tap0"]


def test_unconfirmed_names_in_full_table_are_evicted_for_new_sensor(monkeypatch):
    monkeypatch.setattr(sensor_monitor, "MAX_MONITORED_SENSORS", 100)
    pipeline = PipelineHarness().pipeline
    for index in range(1000):
        pipeline.push_flows(SENSOR_FLOWS[:1], f"name{index}")
    send_heartbeats(pipeline, ["mirror"], 1200)
    assert [alert.device for alert in send_heartbeats(pipeline, [], 1200)] == ["mirror"]


def test_simultaneous_silences_share_one_incident():
    pipeline, sensors = PipelineHarness().pipeline, [f"tap{index}" for index in range(3000)]
    pipeline.push_flows(SENSOR_FLOWS, "tap0")
    send_heartbeats(pipeline, sensors, 120)
    alerts = send_heartbeats(pipeline, [], 1200)
    assert len(alerts) == MAX_SEPARATE_INCIDENTS + 1
    assert alerts[-1].summary.startswith("further sensors")
    assert alerts[-1].evidence["observed"]["sensor_count"] == 3000 - MAX_SEPARATE_INCIDENTS
    assert pipeline.silent_sensors == sensors
    assert len(send_heartbeats(pipeline, sensors[:-1], 60)) == MAX_SEPARATE_INCIDENTS
    assert pipeline.silent_sensors == sensors[-1:]
    assert [(end.id, end.state) for end in send_heartbeats(pipeline, sensors, 60)] == [(alerts[-1].id, "end")]


@pytest.mark.parametrize("is_muted_before_silence", [False, True])
def test_muting_first_aggregated_sensor_does_not_suppress_other_sensors(is_muted_before_silence):
    pipeline = PipelineHarness().pipeline
    sensors = [f"tap{index}" for index in range(MAX_SEPARATE_INCIDENTS + 3)]
    pipeline.push_flows(SENSOR_FLOWS, "tap0")
    send_heartbeats(pipeline, sensors, 120)
    if not is_muted_before_silence:
        send_heartbeats(pipeline, [], 1200)
    muted_sensor = sensors.pop(MAX_SEPARATE_INCIDENTS)
    pipeline.apply_command(MuteCommand(reason="retired", seconds=86_400, device=muted_sensor))
    shared_alert = send_heartbeats(pipeline, [], 1200)[-1]
    assert (shared_alert.state, shared_alert.evidence["observed"]["sensor_count"]) == ("new", 2)
    assert pipeline.silent_sensors == sensors
    assert send_heartbeats(pipeline, [], 1200) == []


def test_format_1_sensors_are_migrated():
    stored = {"sensors.heard": {"mirror": 50.0, "laptop": 70.0}, "sensors.unproven": {"laptop": (3, 1e9)}}
    snapshot = {key: msgspec.msgpack.encode(value) for key, value in stored.items()}
    content = convert_sensor_activities(snapshot, msgspec.msgpack.encode({}))
    mirror, laptop = msgspec.msgpack.decode(content, type=dict[str, SensorActivity]).values()
    assert [mirror.find_silence_start(now, 900) for now in (950, 951)] == [None, 50]
    assert (laptop.is_confirmed, laptop.run_flow_count, laptop.run_first_end_time) == (False, 3, 1e9)
