import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeward.records.conversion import build_flow_batch
from edgeward.records.payloads import MAX_PAYLOAD_BYTES, decode_payload
from edgeward.records.rejections import RejectionCounter
from support.flows import BASE_RECORD, FULL_RECORD, make_flows

ENCODERS_BY_SHAPE = {
    "array": json.dumps,
    "indented array": lambda records: "\ufeff \n" + json.dumps(records, indent=2),
    "lines": lambda records: "\r\n".join(map(json.dumps, records)) + "\n\n",
    "envelope": lambda records: json.dumps({"sender": "a", "seq": 1, "flows": records}),
    "envelope with sorted keys": lambda records: json.dumps({"flows": records, "sender": "a", "seq": 1}),
}


def encode_payload(shape, *records):
    return ENCODERS_BY_SHAPE[shape](records).encode()


def decode_flows(payload):
    """Return the flows of `payload`, and the counter of its rejected records."""
    rejections, decoded = RejectionCounter(), decode_payload(payload)
    decoded.report_errors(rejections, "test")
    return build_flow_batch(decoded.records, rejections), rejections


@pytest.mark.parametrize("shape", ENCODERS_BY_SHAPE)
@pytest.mark.parametrize(
    ("override", "expected_cause"),
    [
        ({"src_ip": "192.168.1"}, "not an IP address"),
        ({"dst_ip": "1.2.3.4\0"}, "not an IP address"),
        ({"src_mac": "zz"}, "not a MAC address"),
        ({"dst_port": 65536}, "dst_port"),
        ({"src_bytes": -1}, "src_bytes"),
        ({"ts": 1700000000250}, "ts"),
        ({"ts": "NaN"}, "ts"),
        ({"duration": None}, "duration"),
    ],
)
def test_invalid_record_is_rejected_and_valid_records_are_kept(shape, override, expected_cause):
    payload = encode_payload(shape, BASE_RECORD, BASE_RECORD | override, BASE_RECORD | {"unknown": [1]})
    flows, rejections = decode_flows(payload)
    assert (len(flows), rejections.rejected_count) == (2, 1)
    assert expected_cause in rejections.format_summary()[0]


@pytest.mark.parametrize("shape", ["array", "lines", "envelope"])
def test_skip_large_fields_omits_only_stats_and_head(shape):
    decoded = decode_payload(encode_payload(shape, FULL_RECORD), skip_large_fields=True)
    flows = build_flow_batch(decoded.records, RejectionCounter())
    assert set(flows.extra) == {"service", "dst_name", "label"}
    assert flows.rows.tobytes() == make_flows(FULL_RECORD).rows.tobytes()


def test_single_indented_record_is_decoded():
    flows, _ = decode_flows(json.dumps(BASE_RECORD, indent=2).encode())
    assert len(flows) == 1


@pytest.mark.parametrize(
    "payload",
    [
        b"[" * 200_000,
        b'{"a":' * 200_000,
        b" " * (MAX_PAYLOAD_BYTES + 1),
        b"\xff\xfe",
        b'{"sender":"a/#","seq":0,"flows":[]}',
    ],
    ids=["deep array", "deep object", "too large", "not text", "wildcard sender"],
)
def test_malformed_payload_counts_as_one_rejection(payload):
    flows, rejections = decode_flows(payload)
    assert (len(flows), rejections.rejected_count) == (0, 1)


@given(st.sampled_from(list(ENCODERS_BY_SHAPE)), st.integers(0, 600), st.binary(max_size=4))
def test_corrupt_payload_never_raises_or_drops_records_silently(shape, offset, replacement):
    payload = encode_payload(shape, FULL_RECORD, BASE_RECORD)
    flows, rejections = decode_flows(payload[:offset] + replacement + payload[offset + 1 :])
    assert len(flows) == 2 or rejections.rejected_count
