"""Test that every flow is scored, and the next attack is reported, whatever a sensor's clock does."""

import numpy as np
import pytest

from edgeward.config.settings import Settings
from edgeward.detection.pipeline import Pipeline
from edgeward.gateway.command_queue import CommandQueue
from edgeward.gateway.ingest.timestamp_correction import TimestampCorrector
from edgeward.inference.bundle import Bundle
from edgeward.mqtt.sender import FlowSender
from edgeward.records.conversion import encode_json_lines
from edgeward.records.flow_batch import FlowBatch
from edgeward.schemas.commands import ListMutesCommand, MuteCommand
from edgeward.simulator.simulation import simulate_traffic
from support import loads
from support.commands import wait_until
from support.flows import BASE_RECORD
from support.mqtt import GatewayProcess, SubscriberProcess

YEAR_SECONDS = 365 * 86_400
SCAN = loads.make_scan(0)
SECOND_SCANNER_IP = "192.168.1.99"
SECOND_SCAN = loads.make_scan(30, source=SECOND_SCANNER_IP)


def shift_timestamps(flows, seconds):
    flows = FlowBatch(flows.rows.copy())
    flows.rows["ts"] += seconds
    return flows


@pytest.mark.parametrize("sensor", ["a", "b"])
@pytest.mark.parametrize(
    "skewed_flows",
    [
        pytest.param(shift_timestamps(SCAN, -600), id="late"),
        pytest.param(SCAN, id="repeated"),
        pytest.param(SCAN[np.random.default_rng(0).permutation(len(SCAN))], id="out of order"),
        pytest.param(shift_timestamps(SCAN, 100 * YEAR_SECONDS), id="far future"),
        pytest.param(shift_timestamps(SCAN, -BASE_RECORD["ts"]), id="1970"),
    ],
)
def test_skewed_timestamps_are_scored_and_do_not_hide_next_attack(skewed_flows, sensor):
    pipeline = Pipeline(Bundle.read_file(), Settings())
    pipeline.push_flows(SCAN, "a")
    pipeline.push_flows(skewed_flows, sensor)
    alerts = [alert for alert in pipeline.push_flows(SECOND_SCAN, "a") if alert.device == SECOND_SCANNER_IP]
    assert alerts[0].first_seen[:16] == "2023-11-14T22:13"
    pipeline.advance_time(2)
    assert pipeline.scored_flow_count + pipeline.duplicate_flow_count == 600


def test_detection_continues_when_clock_jumps_from_1970():
    pipeline = Pipeline(Bundle.read_file(), Settings())
    (first_alert, *_) = pipeline.push_flows(shift_timestamps(SCAN, -BASE_RECORD["ts"]), "a")
    later_alerts = pipeline.push_flows(SECOND_SCAN, "a")
    assert (first_alert.id, "end") in [(alert.id, alert.state) for alert in later_alerts]
    assert [alert.first_seen[:4] for alert in later_alerts if alert.state == "new"] == ["2023"]


def test_far_future_records_do_not_expire_mutes_or_misdate_alerts(broker):
    with SubscriberProcess(broker) as subscriber, GatewayProcess(broker) as gateway:
        subscriber.wait_for_status("online")
        command_queue = CommandQueue(gateway.state_directory)
        command_queue.submit_command(MuteCommand(reason="ours", seconds=3600, device=SECOND_SCANNER_IP))
        for flows in (SCAN, shift_timestamps(SCAN[:9], 100 * YEAR_SECONDS), SECOND_SCAN):
            broker.publish_message("edgeward/default/flows/a", encode_json_lines(flows))
        stats = subscriber.wait_for_stats(flows_scored=409)
        assert (stats["incidents_muted"], stats["baseline"]["progress"]) == (1, 0)
        assert "until 2023-11-14T23:13Z" in command_queue.submit_command(ListMutesCommand()).lines[0]
        assert gateway.stop_process() == 0
        (end_alert, *_) = wait_until(
            lambda: [alert for alert in subscriber.read_alerts() if alert["state"] == "end"]
        )
    assert end_alert["flows"] > len(SCAN)
    assert end_alert["last_seen"][:16] == "2023-11-14T22:13"
    assert "sensor a is 36,500 days ahead" in gateway.log.read_text()


def test_correction_preserves_spacing_between_batches():
    corrector, now = TimestampCorrector(), 1.8e9
    for offset_seconds in (0, 20):
        flows = shift_timestamps(SCAN, 50 * YEAR_SECONDS + offset_seconds)
        corrector.correct_timestamps(flows, "a", now, now)
        expected = now + offset_seconds + SCAN.end_times - SCAN.end_times[0]
        assert flows.end_times == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("site_time", "machine_time"), [(50, 1.8e9), (50, 50), (-np.inf, 1.8e9)])
def test_valid_timestamps_are_not_corrected_while_site_or_machine_time_is_unset(site_time, machine_time):
    flows = shift_timestamps(SCAN, 0)
    TimestampCorrector().correct_timestamps(flows, "a", site_time, machine_time)
    assert (flows.end_times == SCAN.end_times).all()


def test_resent_recording_raises_no_alert(broker):
    flows = simulate_traffic(4, device_count=30, duration_seconds=600, attack_count=0)
    with SubscriberProcess(broker) as subscriber, GatewayProcess(broker) as gateway:
        subscriber.wait_for_status("online")
        for _ in range(3):
            with FlowSender(Settings(broker=broker.url), timeout_seconds=120) as sender:
                sender.send_flows(flows)
        gateway.kill_process()
        gateway.start_process()
        gateway.wait_for_log("connected to", 2)
        assert gateway.stop_process() == 0
        subscriber.wait_for_stats(flows_scored=3 * len(flows), incidents_open=0)
        assert subscriber.read_alerts() == loads.compute_expected_alerts(flows) == []


@pytest.mark.parametrize("outage_seconds", [600, 3000])
def test_backlog_of_only_sensor_is_scored_at_its_own_time(outage_seconds):
    flows = simulate_traffic(4, device_count=30, duration_seconds=1800, attack_count=0)
    pipeline = Pipeline(Bundle.read_file(), Settings())
    alerts = pipeline.push_flows(flows[:3000], "a")
    alerts += pipeline.advance_time(outage_seconds)
    alerts += pipeline.push_flows(flows[3000:], "a")
    assert {alert.class_ for alert in alerts} <= {"silent-sensor"}
    assert all(alert.first_seen <= alert.last_seen for alert in alerts)
    assert pipeline.site_time == flows.end_times[-1]
