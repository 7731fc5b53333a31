"""A sensor's timeout, from its heartbeats or its usual gap."""

import numpy as np
import pytest

from edgeward.detection.incidents.sensor_activity import SensorActivity
from edgeward.inputs.readers.sources import InputSource
from edgeward.inputs.recordings import stream_in_time_order
from support.flows import make_flows

MIN_TIMEOUT, HOUR, DAY = 900.0, 3600.0, 86_400.0
BURST = make_flows(*[{}] * 8)
LONG_BURST = make_flows(*({"ts": 1e9 + 10 * index} for index in range(10)))


def replay_arrivals(times, flows=LONG_BURST, activity=None):
    """Record `flows` at each of `times`. Return the activity, and the number of gaps that timed out."""
    activity, timeout_count = activity or SensorActivity(0.0), 0
    for time in map(float, times):
        timeout_count += activity.find_silence_start(time, MIN_TIMEOUT) is not None
        activity.record_flows(flows, time, MIN_TIMEOUT)
    return activity, timeout_count


def record_heartbeats(activity, start, stop):
    for time in np.arange(start, stop, 30.0).tolist():
        activity.record_heartbeat(time, MIN_TIMEOUT)


def is_silent_after(activity, seconds):
    return activity.find_silence_start(activity.last_active_time + seconds, MIN_TIMEOUT) is not None


@pytest.mark.parametrize("mean_gap", [600, 2 * HOUR, 12 * HOUR])
def test_sensor_with_random_gaps_rarely_times_out_until_it_stops(mean_gap):
    timeout_counts = []
    for seed in range(50):
        times = np.cumsum(np.random.default_rng(seed).exponential(mean_gap, 100))
        activity, timeout_count = replay_arrivals(times - times[0], BURST)
        timeout_counts.append(timeout_count)
        assert is_silent_after(activity, 8 * np.diff(times).max() + 1)
    assert np.mean(timeout_counts) < 0.2


def test_nightly_gap_is_learned_after_two_nights():
    times = [day * DAY + minute * 60 for day in range(40) for minute in range(0, 600, 2)]
    activity, timeout_count = replay_arrivals(times)
    assert timeout_count == 2
    assert is_silent_after(activity, 3 * DAY)


@pytest.mark.parametrize("outage_seconds", [600, DAY])
def test_single_outage_does_not_extend_timeout(outage_seconds):
    times = np.arange(0, HOUR, 10)
    activity, _ = replay_arrivals([*times, *(times + HOUR + outage_seconds)])
    assert is_silent_after(activity, MIN_TIMEOUT + 1)


def test_old_gaps_are_forgotten():
    activity, _ = replay_arrivals([0, DAY, 2 * DAY])
    assert not is_silent_after(activity, DAY)
    replay_arrivals(np.arange(2 * DAY, 29 * DAY, 200), activity=activity)
    assert is_silent_after(activity, MIN_TIMEOUT + 1)


def test_heartbeat_overrides_usual_gap():
    activity, _ = replay_arrivals([0, DAY, 2 * DAY])
    record_heartbeats(activity, 2 * DAY, 4 * DAY)
    assert [is_silent_after(activity, seconds) for seconds in (MIN_TIMEOUT, MIN_TIMEOUT + 1)] == [False, True]


def test_heartbeats_without_flows_time_out_after_a_day():
    activity, _ = replay_arrivals([0])
    record_heartbeats(activity, 0, DAY)
    assert not is_silent_after(activity, 0)
    record_heartbeats(activity, DAY, DAY + 60)
    assert is_silent_after(activity, 0)


def test_usual_gap_applies_when_flows_continue_without_heartbeats():
    activity, _ = replay_arrivals([0, HOUR, 2 * HOUR])
    record_heartbeats(activity, 2 * HOUR, 3 * HOUR)
    assert replay_arrivals(HOUR * np.arange(4, 20), activity=activity)[1] == 1


def test_isolated_heartbeats_and_bursts_do_not_confirm_sensor():
    activity, _ = replay_arrivals([0, HOUR, DAY], BURST)
    for time in (DAY, DAY + HOUR):
        activity.record_heartbeat(time, MIN_TIMEOUT)
    assert not activity.is_confirmed


@pytest.mark.parametrize(
    ("flow_interval", "flow_seconds", "expected_timeout"),
    [(30, DAY + HOUR, MIN_TIMEOUT), (30, DAY - HOUR, DAY), (HOUR, 7 * DAY, DAY)],
    ids=["steady", "first day", "intermittent"],
)
def test_meter_timeout_depends_on_flow_history(flow_interval, flow_seconds, expected_timeout):
    activity, _ = replay_arrivals(np.arange(0, flow_seconds + 1, flow_interval))
    deadline = flow_seconds + expected_timeout
    record_heartbeats(activity, flow_seconds, deadline)
    assert [activity.find_silence_start(now, MIN_TIMEOUT) for now in (deadline, deadline + 1)] == [
        None,
        flow_seconds,
    ]


@pytest.mark.parametrize(("run_seconds", "is_timeout_expected"), [(DAY - HOUR, False), (DAY + HOUR, True)])
def test_initial_gap_is_discarded_after_uninterrupted_day(run_seconds, is_timeout_expected):
    activity, _ = replay_arrivals([0], BURST[:1])
    replay_arrivals(16 * HOUR + np.arange(0, run_seconds, 60), activity=activity)
    assert is_silent_after(activity, MIN_TIMEOUT + 1) == is_timeout_expected


def test_sensor_that_never_sends_flows_times_out_a_day_after_first_heartbeat():
    activity = SensorActivity(5 * DAY)
    record_heartbeats(activity, 5 * DAY, 6 * DAY)
    assert [activity.find_silence_start(6 * DAY + seconds, MIN_TIMEOUT) for seconds in (0, 1)] == [
        None,
        5 * DAY,
    ]


@pytest.mark.parametrize("has_heartbeat", [False, True])
@pytest.mark.parametrize("file_name", ["blink-cam-01.pcap", "blink-cam-02.pcap"])
def test_week_of_camera_traffic_never_times_out(data_directory, file_name, has_heartbeat):
    activity, first_end_time = SensorActivity(0.0, has_regular_heartbeat=has_heartbeat), None
    for flows in stream_in_time_order([InputSource(data_directory / "benign_week" / file_name)]):
        for index, end_time in enumerate(flows.end_times.tolist()):
            first_end_time = first_end_time or end_time
            now = max(end_time - first_end_time, activity.last_active_time)
            if has_heartbeat:
                activity.record_heartbeat(now, MIN_TIMEOUT)
            assert activity.find_silence_start(now, MIN_TIMEOUT) is None
            activity.record_flows(flows[index : index + 1], now, MIN_TIMEOUT)
    assert activity.has_regular_flows
