"""The flow of `support.flows.BASE_RECORD` in other meters' log formats."""

import json

ZEEK_HEADER = (
    "#separator \\x09\n#fields\tts\tid.orig_h\tid.orig_p\tid.resp_h\tid.resp_p\tproto\tservice\tduration"
    "\torig_pkts\torig_ip_bytes\tresp_pkts\tresp_ip_bytes\ttunnel_parents   label   detailed-label\n"
)
ZEEK_ROW = (
    "1700000000.25\t192.168.1.20\t41040\t203.0.113.9\t23\ttcp\t-\t-\t3\t180\t0\t0\t-   Malicious   C&C\n"
)
ZEEK_CONN_LOG = ZEEK_HEADER + ZEEK_ROW + "#close\t2023\n"
ZEEK_DNS_LOG = (
    "#fields\tts\tid.orig_h\tid.resp_h\tquery\tanswers\n"
    "1699999999.0\t192.168.1.20\t192.168.1.1\tCloud.Example.org\tedge.example.net,203.0.113.9\n"
)

ZEEK_EVENT = {
    "ts": 1700000000.25,
    "id.orig_h": "192.168.1.20",
    "id.orig_p": 41040,
    "id.resp_h": "203.0.113.9",
    "id.resp_p": 23,
    "proto": "tcp",
    "conn_state": "S0",
    "history": "S",
    "orig_pkts": 3,
    "orig_ip_bytes": 180,
    "resp_pkts": 0,
    "resp_ip_bytes": 0,
}
EVE_EVENT = {
    "timestamp": "2023-11-15T00:14:20.250000+0200",
    "event_type": "flow",
    "src_ip": "192.168.1.20",
    "src_port": 41040,
    "dest_ip": "203.0.113.9",
    "dest_port": 23,
    "proto": "TCP",
    "flow": {
        "pkts_toserver": 3,
        "pkts_toclient": 0,
        "bytes_toserver": 222,
        "bytes_toclient": 0,
        "start": "2023-11-15T00:13:20.250000+0200",
        "end": "2023-11-15T00:13:20.250000+0200",
    },
    "tcp": {"tcp_flags_ts": "02", "tcp_flags_tc": "00"},
}
GOFLOW_EVENT = {
    "type": "IPFIX",
    "time_received_ns": 1700000001000000000,
    "time_flow_start_ns": 1700000000250000000,
    "time_flow_end_ns": 1700000000250000000,
    "sampling_rate": 0,
    "bytes": 180,
    "packets": 3,
    "src_addr": "192.168.1.20",
    "src_port": 41040,
    "dst_addr": "203.0.113.9",
    "dst_port": 23,
    "proto": "TCP",
    "tcp_flags": 2,
}


def format_json_lines(*events):
    return "".join(json.dumps(event) + "\n" for event in events)


def format_table(*rows, separator=","):
    """Return delimited text with a header, from `rows`, which are dicts with the same keys."""
    return "".join(separator.join(map(str, cells)) + "\n" for cells in [rows[0], *map(dict.values, rows)])
