"""Reads TON_IoT's network tables. The processed set has timestamps, and the train and test set does not."""

from edgeward.inputs.readers.tabular.table_format import TableFormat

TON_IOT = TableFormat(
    "TON_IoT",
    signature_columns="conn_state src_pkts src_ip_bytes dst_ip_bytes",
    fields={
        **{name: name for name in ("ts", "duration", "src_ip", "src_port", "dst_ip", "dst_port", "proto")},
        **{name: name for name in ("src_pkts", "dst_pkts", "service")},
        "src_bytes": "src_ip_bytes",
        "dst_bytes": "dst_ip_bytes",
        "label": ["type", "label"],
    },
    stat_columns="""
    src_bytes dst_bytes missed_bytes dns_qclass dns_qtype dns_rcode http_trans_depth http_request_body_len
    http_response_body_len http_status_code
    """,
    categorical_columns={
        "conn_state": "s0 s1 s2 s3 sf rej rsto rstr rstos0 rstrh sh shr oth",
        "service": "dns http ssl ftp",
        **dict.fromkeys(("dns_aa", "dns_rd", "dns_ra", "dns_rejected", "ssl_established"), "t"),
    },
)
