"""Reads Edge-IIoTset. Each row is a packet, and becomes one flow. Its timestamps have no month or day."""

import numpy as np

from edgeward.inputs.readers.tabular.cells import CellReader
from edgeward.inputs.readers.tabular.fields import FieldSource
from edgeward.inputs.readers.tabular.table_format import TableFormat
from edgeward.records.protocols import ICMP, TCP, UDP, UNKNOWN_PROTOCOL


def _filter_rows(cells: CellReader) -> None:
    """Reject rows whose values are shifted to other columns, and skip non-IP packets."""
    if "frame.time" in cells:
        is_shifted = ~cells.match_pattern("frame.time", ":")
        cells.reject_cells(is_shifted, "frame.time", "is not a time: the values sit under the wrong headers")
    cells.skip_rows(cells.read_optional_counts("arp.opcode") > 0)
    if "ip.src_host" in cells:
        cells.skip_rows(cells.match_pattern("ip.src_host", r"^0([.,]0)?$"))


def _has_nonzero_value(cells: CellReader, *columns: str) -> np.ndarray:
    values = (cells.read_optional_counts(column) for column in columns if column in cells)
    return sum(values, np.zeros(len(cells))) > 0


def _infer_protocols(cells: CellReader, _: str) -> np.ndarray:
    conditions = [
        _has_nonzero_value(cells, "icmp.checksum"),
        _has_nonzero_value(cells, "tcp.flags", "tcp.dstport"),
        _has_nonzero_value(cells, "udp.port", "udp.stream"),
    ]
    return np.select(conditions, [ICMP, TCP, UDP], UNKNOWN_PROTOCOL)


def _read_dst_ports(cells: CellReader, tcp_column: str) -> np.ndarray:
    tcp_ports = cells.read_optional_counts(tcp_column)
    return np.maximum(tcp_ports, cells.read_optional_counts("udp.port") if "udp.port" in cells else 0)


EDGE_IIOTSET = TableFormat(
    "Edge-IIoTset",
    signature_columns="arp.opcode tcp.flags tcp.len mqtt.hdrflags",
    fields={
        "src_ip": "ip.src_host",
        "src_port": "tcp.srcport",
        "dst_ip": "ip.dst_host",
        "dst_port": FieldSource("tcp.dstport", _read_dst_ports),
        "proto": FieldSource("tcp.flags", _infer_protocols),
        "src_pkts": FieldSource("tcp.len", lambda cells, _: np.ones(len(cells))),
        "src_bytes": FieldSource("tcp.len", CellReader.read_optional_counts),
        **dict.fromkeys(
            ("dst_pkts", "dst_bytes"), FieldSource("tcp.len", lambda cells, _: np.zeros(len(cells)))
        ),
        "src_flags": "tcp.flags",
        "label": ["Attack_type", "Attack_label"],
    },
    # These are read as numbers. As text they would leak the label, which determines "0" or "0.0".
    stat_columns="""
    icmp.seq_le http.content_length http.response tcp.ack tcp.seq tcp.len tcp.connection.fin
    tcp.connection.rst tcp.connection.syn tcp.connection.synack tcp.flags.ack udp.time_delta dns.qry.type
    dns.retransmission dns.retransmit_request mqtt.conflag.cleansess mqtt.conflags mqtt.hdrflags mqtt.len
    mqtt.msgtype mqtt.proto_len mqtt.topic_len mqtt.ver mbtcp.len mbtcp.unit_id
    """,
    byte_layer="payload",
    filter_rows=_filter_rows,
)
