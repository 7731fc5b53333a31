"""Zeek's JSON, EVE and goflow2, as files and as messages."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeward.records.payloads import decode_payload
from edgeward.records.rejections import RejectionCounter
from edgeward.records.translators.event_translator import EventTranslator
from support.flows import BASE_RECORD
from support.logs import (
    EVE_EVENT,
    GOFLOW_EVENT,
    ZEEK_CONN_LOG,
    ZEEK_DNS_LOG,
    ZEEK_EVENT,
    format_json_lines,
    format_table,
)
from support.mqtt import GatewayProcess, SubscriberProcess

SRC_IP, DST_IP = BASE_RECORD["src_ip"], BASE_RECORD["dst_ip"]
GOFLOW_REPLY = GOFLOW_EVENT | {"src_addr": DST_IP, "src_port": 23, "dst_addr": SRC_IP, "dst_port": 41040}
GOFLOW_REPLY |= {"packets": 2, "bytes": 100, "tcp_flags": 0x18, "time_flow_end_ns": 1700000001750000000}
EVE_DNS_EVENT = {"timestamp": "2023-11-14T22:13:19.000000+0000", "event_type": "dns"}
EVE_DNS_FROM_SERVER = EVE_DNS_EVENT | {
    "src_ip": "192.168.1.1",
    "src_port": 53,
    "dest_ip": SRC_IP,
    "dest_port": 5000,
}
EVE_DNS_FROM_CLIENT = EVE_DNS_EVENT | {
    "src_ip": SRC_IP,
    "src_port": 5000,
    "dest_ip": "192.168.1.1",
    "dest_port": 53,
}
DNS_QUERY = {"rrname": "cloud.example.org"}
DNS_ANSWERS = [DNS_QUERY | {"rdata": "edge.example.net"}, {"rrname": "edge.example.net", "rdata": DST_IP}]
DNS_EVENTS = {
    "EVE 1": EVE_DNS_FROM_SERVER | {"dns": DNS_QUERY | {"rdata": DST_IP}},
    "EVE 2": EVE_DNS_FROM_CLIENT | {"dns": DNS_QUERY | {"answers": DNS_ANSWERS}},
    "EVE 2, grouped": EVE_DNS_FROM_CLIENT | {"dns": DNS_QUERY | {"grouped": {"A": [DST_IP]}}},
    "EVE 3": EVE_DNS_FROM_SERVER | {"dns": {"queries": [DNS_QUERY], "answers": DNS_ANSWERS}},
    "Zeek": {key: ZEEK_EVENT[key] for key in list(ZEEK_EVENT)[:6]}
    | {"query": DNS_QUERY["rrname"], "answers": [DST_IP]},
}


def translate_messages(*messages, restart=False):
    """Decode `messages` as a gateway does, with a `restart` after each. Return the records and rejections."""
    translator, rejections, records = EventTranslator(), RejectionCounter(), []
    for message in messages:
        payload = decode_payload(message.encode())
        payload.report_errors(rejections, "test")
        records += payload.records + translator.translate_events(payload.events, rejections, "test")
        translator = EventTranslator(translator.serialize_state()) if restart else translator
    return json.loads(msgspec.json.encode(records + translator.flush_pending_flows())), rejections


@pytest.mark.parametrize(
    "event",
    [
        ZEEK_EVENT,
        ZEEK_EVENT | {"ts": "2023-11-14T22:13:20.250000Z"},
        {key.replace(".", "_"): value for key, value in (ZEEK_EVENT | {"ts": 1700000000250}).items()},
        EVE_EVENT,
        EVE_EVENT | {"vlan": [7], "flow": EVE_EVENT["flow"] | {"bytes_toserver": 234}},
        GOFLOW_EVENT,
        GOFLOW_EVENT | {"type": "SFLOW_5", "sampling_rate": 3, "packets": 1, "bytes": 74},
    ],
)
def test_every_meter_gives_the_same_flow_from_file_and_message(convert_text, event):
    (record,), _ = convert_text(format_json_lines(event))
    assert record.items() >= (BASE_RECORD | {"src_flags": 2}).items()
    for message in (
        format_json_lines(event),
        json.dumps([event]),
        json.dumps({"sender": "a", "seq": 0, "flows": [event]}),
    ):
        assert translate_messages(message)[0] == [record]


def test_zeek_tsv_and_json_give_the_same_record(convert_text):
    line = ZEEK_EVENT | {"history": "ShADdfR", "orig_bytes": 7, "resp_bytes": 9, "missed_bytes": 0}
    line |= {"duration": 1.5, "service": "ssh", "orig_l2_addr": "aa:00:00:00:00:01"}
    (record,), _ = convert_text(format_table(line, separator="\t"))
    assert (record["src_flags"], record["dst_flags"], record["src_mac"]) == (0x16, 0x13, "aa:00:00:00:00:01")
    assert convert_text(format_json_lines(line))[0] == [record]


def test_zeek_icmp_between_ipv6_addresses_is_icmpv6(convert_text):
    pings = [
        ZEEK_EVENT | {"proto": "icmp"} | endpoints
        for endpoints in ({}, {"id.orig_h": "fe80::1", "id.resp_h": "ff02::2"})
    ]
    for text in (format_json_lines(*pings), format_table(*pings)):
        assert [record["proto"] for record in convert_text(text)[0]] == [1, 58]


def test_zeek_event_without_byte_counts_is_rejected(convert_text):
    line = {key: value for key, value in ZEEK_EVENT.items() if "bytes" not in key}
    assert "no orig_ip_bytes" in convert_text(format_json_lines(line), expected_exit_code=2)[1]


def test_table_options_on_json_give_a_note(convert_text):
    assert "only to tables" in convert_text(format_json_lines(EVE_EVENT), "--map=byte_layer=ip")[1]
    assert convert_text(format_json_lines(EVE_EVENT), "--packet-bytes")[1] == ""


def test_echo_request_and_reply_are_paired():
    request = GOFLOW_EVENT | {"proto": "ICMP", "src_port": 0, "dst_port": 8 * 256}
    (record,), _ = translate_messages(
        format_json_lines(request, GOFLOW_REPLY | {"proto": "ICMP", "src_port": 0, "dst_port": 0})
    )
    assert (record["src_ip"], record["src_pkts"], record["dst_pkts"]) == (SRC_IP, 3, 2)


def test_eve_mac_is_set_only_if_unique(convert_text):
    ether = {"src_macs": ["aa:00:00:00:00:01"], "dest_macs": ["aa:00:00:00:00:02", "aa:00:00:00:00:03"]}
    (record,), _ = convert_text(format_json_lines(EVE_EVENT | {"ether": ether}))
    assert (record["src_mac"], record.get("dst_mac")) == ("aa:00:00:00:00:01", None)


def test_every_event_of_mixed_stream_is_counted(convert_text):
    invalid_events = [
        EVE_EVENT | {"flow": {}},
        GOFLOW_EVENT | {"sampling_rate": 2**53},
        ZEEK_EVENT | {"id.resp_p": -1},
    ]
    text = format_json_lines(BASE_RECORD, EVE_EVENT, {"event_type": "stats"}, ZEEK_EVENT, *invalid_events)
    records, rejections = translate_messages(text)
    assert (len(records), rejections.rejected_count, rejections.skipped.total()) == (3, 3, 1)
    assert "file, line 7: Expected `int` >= 0" in convert_text(text)[1]


@pytest.mark.parametrize("order", [(GOFLOW_EVENT, GOFLOW_REPLY), (GOFLOW_REPLY, GOFLOW_EVENT)])
def test_goflow_directions_are_paired_in_either_order(order):
    expected_fields = {"duration": 1.5, "dst_pkts": 2, "dst_bytes": 100, "src_flags": 2, "dst_flags": 0x18}
    assert translate_messages(*map(format_json_lines, order), restart=True)[0] == [
        BASE_RECORD | expected_fields
    ]


def test_unpaired_server_direction_is_reversed():
    first, second = translate_messages(
        format_json_lines(GOFLOW_EVENT, GOFLOW_REPLY | {"time_received_ns": 1700000060 * 10**9})
    )[0]
    assert (first["dst_pkts"], second["src_ip"], second["src_pkts"], second["dst_pkts"]) == (0, SRC_IP, 0, 2)


HALF_FLOW_EVENTS = st.builds(
    lambda event, port, second: (
        event
        | {"src_port" if event is GOFLOW_EVENT else "dst_port": port, "time_received_ns": second * 10**9}
    ),
    st.sampled_from([GOFLOW_EVENT, GOFLOW_REPLY]),
    st.integers(40000, 40002),
    st.integers(1, 20),
)


@given(st.lists(HALF_FLOW_EVENTS | st.sampled_from([EVE_EVENT, *DNS_EVENTS.values()]), max_size=12))
def test_translation_is_independent_of_batching_and_restarts(events):
    records, _ = translate_messages(format_json_lines(*events))
    assert translate_messages(*map(format_json_lines, events), restart=True)[0] == records
    packets = sum(event.get("packets", 3 * (event is EVE_EVENT)) for event in events)
    assert sum(record["src_pkts"] + record["dst_pkts"] for record in records) == packets


@pytest.mark.parametrize("name", DNS_EVENTS)
def test_dst_name_comes_from_lookup_by_the_same_source(convert_text, name):
    events = [DNS_EVENTS[name], EVE_EVENT, EVE_EVENT | {"src_ip": "192.168.1.21"}]
    assert [record.get("dst_name") for record in translate_messages(*map(format_json_lines, events))[0]] == [
        "cloud.example.org",
        None,
    ]
    assert convert_text(format_json_lines(*reversed(events)))[0][1]["dst_name"] == "cloud.example.org"


def test_dns_log_supplies_names_to_other_files(convert_text, tmp_path):
    (tmp_path / "dns.log").write_text(ZEEK_DNS_LOG)
    assert convert_text(ZEEK_CONN_LOG, tmp_path / "dns.log")[0][0]["dst_name"] == "cloud.example.org"


def test_gateway_scores_events_published_without_envelope(broker):
    with SubscriberProcess(broker) as subscriber, GatewayProcess(broker):
        subscriber.wait_for_status("online")
        for sensor, events in {
            "zeek": [ZEEK_EVENT, DNS_EVENTS["Zeek"], ZEEK_EVENT | {"id.resp_p": -1}],
            "suricata": [{"event_type": "stats"}, EVE_EVENT],
            "goflow2": [GOFLOW_EVENT, GOFLOW_REPLY],
        }.items():
            for event in events:
                broker.publish_message(f"edgeward/default/flows/{sensor}", format_json_lines(event).encode())
        subscriber.wait_for_stats(flows_scored=1, flows_duplicate=2, flows_rejected=1)
