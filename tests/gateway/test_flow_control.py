"""Test the timing of commits, load shedding and ticks, with simulated time."""

import pytest

from edgeward.gateway.flow_control import (
    BACKLOG_TIMEOUT_SECONDS,
    CATCH_UP_SECONDS,
    CommitScheduler,
    OverloadDetector,
    TickScheduler,
)


def simulate_broker(message_rate, broker_window, seconds=60):
    """Return the number of commits, and the number of messages that the broker still holds at the end.

    The broker receives `message_rate` messages a second, and sends up to `broker_window` unacknowledged.
    """
    scheduler = CommitScheduler()
    received_count = unacknowledged_count = commit_count = 0
    for millisecond in range(seconds * 1000):
        published_count = millisecond * message_rate // 1000 // 5 * 5  # in bursts of five
        new_count = min(published_count - received_count, broker_window - unacknowledged_count)
        received_count += new_count
        unacknowledged_count += new_count
        if scheduler.is_commit_due(millisecond / 1000, unacknowledged_count, unacknowledged_count, False):
            scheduler.record_commit()
            unacknowledged_count, commit_count = 0, commit_count + 1
    return commit_count, message_rate * seconds - received_count


def sample_keep_ratios(detector, start, seconds, idle_ratio, site_time_speed=1):
    """Give `detector` four samples a second, and return its `keep_ratio` after each."""
    keep_ratios = []
    for step in range(1, int(4 * seconds) + 1):
        now = start + step / 4
        detector.record_sample(now, detector._idle_seconds + idle_ratio / 4, site_time_speed * now)
        keep_ratios.append(detector.keep_ratio)
    return keep_ratios


@pytest.mark.parametrize(("message_rate", "max_commit_count"), [(0, 0), (1, 12), (200, 40), (5000, 600)])
def test_messages_share_commits(message_rate, max_commit_count):
    commit_count, _ = simulate_broker(message_rate, 1024)
    assert commit_count <= max_commit_count


@pytest.mark.parametrize("broker_window", [1, 20, 1024])
def test_full_broker_window_does_not_stall_delivery(broker_window):
    _, undelivered_count = simulate_broker(800, broker_window)
    assert undelivered_count <= 5


def test_scheduler_detects_smaller_broker_window():
    scheduler = CommitScheduler()
    assert scheduler.is_commit_due(0, 600, 600, False)
    scheduler.record_commit()
    assert [scheduler.is_commit_due(now, 20, 20, False) for now in (0, 0.1)] == [False, True]


def test_shedding_starts_only_after_sustained_overload():
    detector = OverloadDetector(0, grace_seconds=3)
    assert set(sample_keep_ratios(detector, 0, 60, idle_ratio=0.1)) == {1}
    assert set(sample_keep_ratios(detector, 60, 2.5, idle_ratio=0)) == {1}
    assert sample_keep_ratios(detector, 62.5, 3, idle_ratio=0)[-1] == 1 / 32
    assert sample_keep_ratios(detector, 65.5, 0.25, idle_ratio=0.5) == [1]
    detector.record_connection(100)
    assert set(sample_keep_ratios(detector, 100, CATCH_UP_SECONDS - 1, idle_ratio=0)) == {1}


def test_reconnection_during_overload_does_not_suspend_shedding():
    detector = OverloadDetector(0, grace_seconds=3)
    assert sample_keep_ratios(detector, 0, 10, idle_ratio=0)[-1] == 1 / 32
    detector.record_connection(10)
    assert set(sample_keep_ratios(detector, 10, 5, idle_ratio=0)) == {1 / 32}


def test_shedding_is_delayed_for_telemetry_faster_than_real_time():
    detector, seconds = OverloadDetector(0, grace_seconds=3), CATCH_UP_SECONDS - 1
    assert set(sample_keep_ratios(detector, 0, seconds, idle_ratio=0, site_time_speed=500)) == {1}
    assert sample_keep_ratios(detector, seconds, 2, idle_ratio=0, site_time_speed=500)[-1] < 1


def test_ticks_wait_for_backlog_and_add_no_time_while_disconnected():
    scheduler, window_state, timeout = TickScheduler(0, 2), (1, True), BACKLOG_TIMEOUT_SECONDS
    assert scheduler.poll_tick(0, window_state, has_backlog=True, connected=True) is None
    assert scheduler.poll_tick(10, window_state, has_backlog=True, connected=True) is None
    assert scheduler.poll_tick(timeout, window_state, has_backlog=True, connected=True) == timeout
    assert scheduler.poll_tick(99, window_state, has_backlog=False, connected=False) == 0
