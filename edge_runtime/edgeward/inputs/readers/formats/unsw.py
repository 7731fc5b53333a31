"""Reads UNSW-NB15: the raw files, which are published without a header, and the partition."""

import re
from collections.abc import Sequence

from edgeward.inputs.readers.formats.argus import read_argus_ports
from edgeward.inputs.readers.tabular.fields import FieldSource
from edgeward.inputs.readers.tabular.table_format import TableFormat
from edgeward.records.flow_record import MAX_TEXT_LENGTH

_RAW_COLUMNS = """
srcip sport dstip dsport proto state dur sbytes dbytes sttl dttl sloss dloss service sload dload spkts dpkts
swin dwin stcpb dtcpb smeansz dmeansz trans_depth res_bdy_len sjit djit stime ltime sintpkt dintpkt tcprtt
synack ackdat is_sm_ips_ports ct_state_ttl ct_flw_http_mthd is_ftp_login ct_ftp_cmd ct_srv_src ct_srv_dst
ct_dst_ltm ct_src_ltm ct_src_dport_ltm ct_dst_sport_ltm ct_dst_src_ltm attack_cat label
"""
_PARTITION_KEYS_BY_RAW_KEY = {
    "smeansz": "smean",
    "dmeansz": "dmean",
    "resbdylen": "responsebodylen",
    "sintpkt": "sinpkt",
    "dintpkt": "dinpkt",
}


def _infer_column_names(row: Sequence[str]) -> list[str] | None:
    """Return the raw files' column names if `row` matches their width and their IPv4 columns."""
    column_names = _RAW_COLUMNS.split()
    is_raw_row = len(row) == len(column_names) and all(re.fullmatch(r"\d+(\.\d+){3}", row[i]) for i in (0, 2))
    return column_names if is_raw_row else None


def _parse_label(category: str) -> str:
    """Return the attack `category`, which the raw files leave blank for a normal row."""
    return "Normal" if category in ("", "0") else category[:MAX_TEXT_LENGTH]


UNSW_NB15 = TableFormat(
    "UNSW-NB15",
    signature_columns="dur spkts dpkts sbytes dbytes sload",  # copies drop sttl, which leaks the label
    fields={
        "ts": "stime",
        "duration": "dur",
        "src_ip": "srcip",
        "src_port": FieldSource("sport", read_argus_ports),
        "dst_ip": "dstip",
        "dst_port": FieldSource("dsport", read_argus_ports),
        "proto": "proto",
        "src_pkts": "spkts",
        "dst_pkts": "dpkts",
        "src_bytes": "sbytes",
        "dst_bytes": "dbytes",
        "service": "service",
        "label": [
            FieldSource("attack_cat", lambda cells, column: cells.map_values(column, _parse_label, object)),
            "label",
        ],
    },
    stat_columns="""
    rate sttl dttl sload dload sloss dloss sinpkt dinpkt sjit djit swin dwin stcpb dtcpb tcprtt synack ackdat
    smean dmean trans_depth response_body_len ct_srv_src ct_state_ttl ct_dst_ltm ct_src_dport_ltm
    ct_dst_sport_ltm ct_dst_src_ltm is_ftp_login ct_ftp_cmd ct_flw_http_mthd ct_src_ltm ct_srv_dst
    is_sm_ips_ports
    """,
    categorical_columns={"state": "fin int con req rst", "service": "dns http smtp ftp ftp-data ssh pop3"},
    canonicalize_key=lambda key: _PARTITION_KEYS_BY_RAW_KEY.get(key, key),
    infer_column_names=_infer_column_names,
)
