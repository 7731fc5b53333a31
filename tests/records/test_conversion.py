import json

import msgspec
import pytest

from edgeward.records.conversion import build_flow_records, encode_json_lines
from edgeward.records.flow_batch import FlowBatch
from support.flows import BASE_RECORD, FULL_RECORD, make_flows


def test_optional_fields_round_trip_in_batch_with_flow_that_lacks_them():
    flows = FlowBatch.concatenate_batches([make_flows(FULL_RECORD), make_flows({})])
    assert json.loads(msgspec.json.encode(build_flow_records(flows))) == [FULL_RECORD, BASE_RECORD]


@pytest.mark.parametrize("stats", [{"ftp-data": 1, "big": 1e300, "mean": 0.1}, {'a "b"\n': -2}])
def test_json_lines_preserve_any_stat_name_and_value(stats):
    overrides = [{"dst_port": port, "stats": stats} for port in range(2001)]
    records = list(map(json.loads, encode_json_lines(make_flows(*overrides)).splitlines()))
    assert records == [BASE_RECORD | override for override in overrides]
