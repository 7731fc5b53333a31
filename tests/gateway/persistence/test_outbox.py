"""Test the outbox's limits, and its delivery of the messages that remain."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from edgeward.gateway.persistence.database import StateDatabase
from edgeward.gateway.persistence.outbox import MAX_UNSAVED_MESSAGES, Outbox
from edgeward.schemas.stats import GatewayCounters
from edgeward.schemas.topics import SiteTopics

CAPACITY = 200
TOPICS = SiteTopics("a")


@pytest.fixture
def database(tmp_path):
    with closing(StateDatabase(tmp_path)) as database:
        yield database


def add_alerts(outbox, severity, numbers):
    for number in numbers:
        outbox.add_message(TOPICS.get_alert_topic(severity, "scan"), b"%d" % number)


def commit_changes(database, outbox):
    database.write_transaction(b"", outbox.get_changes(), None)
    outbox.clear_changes()


def publish_batch(outbox):
    """Return the number and the result callback of each message that one delivery publishes."""
    published = []

    def publish_message(_topic, payload, on_result):
        published.append((int(payload), on_result))
        return True

    outbox.deliver_messages(SimpleNamespace(connected=True, publish_message=publish_message))
    return published


def drain_outbox(outbox):
    numbers = []
    while published := publish_batch(outbox):
        for number, on_result in published:
            numbers.append(number)
            on_result(True)
    assert not len(outbox)
    return numbers


@pytest.mark.parametrize("multiple", [1, 2, 10])
@pytest.mark.parametrize("is_committed", [True, False])
def test_full_outbox_drops_oldest_of_lowest_severity(database, multiple, is_committed):
    counters, total_count = GatewayCounters(), multiple * CAPACITY
    outbox = Outbox(database, counters, CAPACITY)
    add_alerts(outbox, "critical", [0])
    outbox.add_message(TOPICS.get_alert_format_topic("eve"), b"1")
    add_alerts(outbox, "low", range(2, CAPACITY - 1))
    add_alerts(outbox, "medium", [CAPACITY - 1])
    commit_changes(database, outbox)
    outbox = Outbox(database, counters, CAPACITY)
    add_alerts(outbox, "low", range(CAPACITY, total_count))
    if is_committed:
        commit_changes(database, outbox)
        outbox = Outbox(database, counters, CAPACITY)
    low_numbers = [number for number in range(2, total_count) if number != CAPACITY - 1]
    assert drain_outbox(outbox) == sorted([0, 1, CAPACITY - 1, *low_numbers[3 - CAPACITY :]])
    assert (counters.alerts_published, counters.alerts_dropped) == (CAPACITY, total_count - CAPACITY)
    assert counters.limit_counter.counts.get("outbox", 0) == total_count - CAPACITY
    commit_changes(database, outbox)
    assert not list(database.read_outbox())


def test_outbox_full_of_critical_alerts_drops_new_low_alert(database):
    outbox = Outbox(database, GatewayCounters(), CAPACITY)
    add_alerts(outbox, "critical", range(CAPACITY + 1))
    add_alerts(outbox, "low", [-1])
    assert drain_outbox(outbox) == list(range(1, CAPACITY + 1))


def test_message_dropped_in_flight_is_counted_once(database):
    outbox = Outbox(database, counters := GatewayCounters(), CAPACITY)
    add_alerts(outbox, "low", range(CAPACITY))
    commit_changes(database, outbox)
    in_flight = publish_batch(outbox)
    add_alerts(outbox, "high", range(10))
    for _, on_result in in_flight:
        on_result(True)
    drain_outbox(outbox)
    assert (counters.alerts_published, counters.alerts_dropped) == (CAPACITY, 10)


@pytest.mark.parametrize("multiple", [1, 2, 10])
def test_unsaved_messages_are_trimmed_by_severity_and_stored_ones_are_kept(database, multiple):
    outbox = Outbox(database, counters := GatewayCounters(), 10**6)
    add_alerts(outbox, "low", [-1])
    commit_changes(database, outbox)
    add_alerts(outbox, "critical", [0])
    add_alerts(outbox, "low", range(1, total_count := multiple * MAX_UNSAVED_MESSAGES))
    outbox.trim_unsaved_messages()
    dropped_count = total_count - MAX_UNSAVED_MESSAGES
    assert drain_outbox(outbox) == [-1, 0, *range(dropped_count + 1, total_count)]
    assert counters.limit_counter.counts.get("unsaved_alerts", 0) == counters.alerts_dropped == dropped_count
