"""Test which records load shedding keeps."""

import pytest

from edgeward.gateway.ingest.shedding import shed_records
from edgeward.records.conversion import build_flow_records
from edgeward.records.flow_batch import FlowBatch
from support import loads


@pytest.mark.parametrize(
    "flood", [loads.make_spoofed_flood(0, 4000), loads.make_scan(0, count=4000, source="10.0.0.9")]
)
def test_only_records_of_flood_are_shed(flood):
    other_flows = FlowBatch.concatenate_batches(
        [loads.make_scan(0, count=30), loads.make_syn_flows(0, 1, 20, src_ip="10.0.0.8")]
    )
    first_batch = build_flow_records(FlowBatch.concatenate_batches([flood, other_flows[:25]]))
    second_batch = build_flow_records(other_flows[25:])
    assert shed_records([first_batch, second_batch], 1 / 32) == 4050 - 128
    assert (first_batch + second_batch)[-50:] == build_flow_records(other_flows)
