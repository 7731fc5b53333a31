"""Test that a junk message of any shape takes bounded time and memory, and is counted."""

import json
import time
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeward.gateway.ingest.decoder import MessageDecoder
from edgeward.mqtt.message import MqttMessage
from edgeward.records.json_arrays import split_json_array
from edgeward.records.payloads import MAX_PAYLOAD_BYTES, OVERSIZE_ERROR
from edgeward.schemas.stats import GatewayCounters
from support.flows import BASE_RECORD

VALID_RECORD = json.dumps(BASE_RECORD).encode()
LAYOUTS = {  # prefix, separator, suffix
    "lines": (b"", b"\n", b""),
    "array": (b"[", b",", b"]"),
    "envelope": (b'{"sender":"a","seq":0,"flows":[', b",", b"]}"),
}
INVALID_ITEMS = {
    "number": b"0",
    "empty object": b"{}",
    "bad event": b'{"event_type":"flow"}',
    "long string": b'"%s"' % (b"x" * 64),
    "nested arrays": b"[" * 50 + b"]" * 50,
    "bad address": json.dumps(BASE_RECORD | {"src_ip": "x"}).encode(),
}
SINGLE_DOCUMENTS = {
    "deep array": b"[" * MAX_PAYLOAD_BYTES,
    "deep valid array": b"[" * 900_000 + b"]" * 900_000,
    "deep envelope": b'{"sender":"a","seq":0,"flows":' + b"[" * 1_900_000,
    "many keys": b"{%s}" % b",".join(b'"%x":0' % index for index in range(200_000)),
    "nested wide array": b"[[%s0]]" % (b"{}," * 600_000),
    "unclosed array": b"[" + b"0," * 990_000,
    "blank lines": b"\n" * 1_999_000 + b"x",
    "binary": b"\xff" * MAX_PAYLOAD_BYTES,
}


def decode_message(message):
    """Return the number of flows in `message`, its rejections and its limit counts."""
    decoder = MessageDecoder(counters := GatewayCounters())
    flow_count = sum(len(flows) for _, flows, _ in decoder.decode_messages([message], 1, False))
    return flow_count, decoder.rejections, counters.limit_counter.counts


def decode_within_time_limit(payload):
    started_at = time.process_time()
    flow_count, rejections, _ = decode_message(MqttMessage("flows/a", payload))
    assert time.process_time() - started_at < 1.5
    return flow_count, rejections.rejected_count


def build_payload(layout, item, size):
    """Return a payload under `size` bytes with `item` repeated between two valid records, and the count."""
    prefix, separator, suffix = LAYOUTS[layout]
    count = (size - 1000) // (len(item) + 1)
    return prefix + separator.join([VALID_RECORD, *[item] * count, VALID_RECORD]) + suffix, count


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("item", INVALID_ITEMS.values(), ids=INVALID_ITEMS)
def test_every_invalid_item_is_counted_and_valid_records_are_kept(layout, item):
    payload, invalid_count = build_payload(layout, item, MAX_PAYLOAD_BYTES)
    assert decode_within_time_limit(payload) == (2, invalid_count)


@pytest.mark.parametrize("payload", SINGLE_DOCUMENTS.values(), ids=SINGLE_DOCUMENTS)
def test_invalid_document_is_one_rejection(payload):
    assert decode_within_time_limit(payload) == (0, 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_is_a_small_multiple_of_payload_size(layout):
    payload, _ = build_payload(layout, b"0", 200_000)
    tracemalloc.start()
    decode_message(MqttMessage("flows/a", payload))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 16 * len(payload)


@pytest.mark.parametrize(
    "message",
    [MqttMessage("flows/hall", bytes(2_000_001)), MqttMessage("flows/hall", b"", discarded_bytes=2_000_001)],
    ids=["received", "discarded"],
)
def test_oversize_message_is_counted_with_its_sensor_and_size(message):
    _, rejections, limit_counts = decode_message(message)
    assert (rejections.counts, limit_counts) == ({OVERSIZE_ERROR: 1}, {"message_bytes": 1})
    assert rejections.examples[OVERSIZE_ERROR].startswith("hall (2,000,001 bytes)")


JSON_TEXT = st.text('"\\,[]{}é ', max_size=5)
JSON_VALUES = st.recursive(JSON_TEXT, lambda values: st.lists(values) | st.dictionaries(JSON_TEXT, values))


@settings(derandomize=True, max_examples=50)
@given(st.lists(JSON_VALUES, max_size=4), st.sampled_from([0, 2000]))
def test_array_is_split_at_its_own_commas(values, padding_count):
    expected = values + [0] * padding_count
    assert [json.loads(item) for item in split_json_array(json.dumps(expected).encode())] == expected
