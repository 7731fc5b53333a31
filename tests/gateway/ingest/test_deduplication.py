"""Test the handling of envelopes' sequence numbers."""

from edgeward.gateway.ingest.deduplication import MAX_SENDER_COUNT, MessageDeduplicator
from edgeward.records.payloads import FlowEnvelope
from edgeward.schemas.stats import GatewayCounters


def filter_accepted(deduplicator, seqs, oldest=None):
    return [seq for seq in seqs if deduplicator.accept_envelope(FlowEnvelope("a", seq, [], oldest))]


def test_duplicates_are_dropped_and_gaps_are_counted():
    deduplicator = MessageDeduplicator(counters := GatewayCounters())
    assert filter_accepted(deduplicator, [5, 6, 6, 9, 7]) == [5, 6, 9]
    assert (counters.batches_repeated, counters.batches_missed) == (2, 2)


def test_batch_after_gap_is_refused_while_sender_can_retransmit():
    deduplicator = MessageDeduplicator(counters := GatewayCounters())
    assert filter_accepted(deduplicator, [2, 0, 2, 1, 2], oldest=0) == [0, 1, 2]
    assert filter_accepted(deduplicator, [8, 7, 8], oldest=7) == [7, 8]
    assert counters.batches_missed == 4


def test_least_recently_active_sender_is_evicted():
    deduplicator = MessageDeduplicator(GatewayCounters())
    for sender in [*map(str, range(MAX_SENDER_COUNT)), "0", "new"]:
        deduplicator.record_seq(sender, 0, 0.0)
    assert deduplicator.last_seq.keys() == deduplicator.newest_timestamp.keys()
    assert [sender in deduplicator.last_seq for sender in ("0", "1", "2", "new")] == [True, False, True, True]
