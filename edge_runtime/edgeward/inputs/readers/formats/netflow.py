"""Reads the NF-* data sets, versions 1 to 3, which nProbe wrote with NetFlow's field names."""

import numpy as np

from edgeward.inputs.readers.tabular.cells import CellReader
from edgeward.inputs.readers.tabular.fields import FieldSource
from edgeward.inputs.readers.tabular.table_format import TableFormat

_WRAPAROUND_MILLISECONDS = 2**32 // 1000


def _read_durations(cells: CellReader, column: str) -> np.ndarray:
    """Return seconds.

    Versions 1 and 2 computed start minus end in unsigned 32-bit microseconds, so 4,293,513 ms means 1,454 ms.
    """
    values = cells.read_numbers(column, is_integer=True)
    is_wrapped = (
        (values > 4_000_000) & (values <= _WRAPAROUND_MILLISECONDS) & ("FLOW_START_MILLISECONDS" not in cells)
    )
    return np.where(is_wrapped, _WRAPAROUND_MILLISECONDS - values, values) / 1000


NF_DATA_SETS = TableFormat(
    "NF-* NetFlow",
    signature_columns="IN_BYTES IN_PKTS OUT_BYTES OUT_PKTS FLOW_DURATION_MILLISECONDS",
    fields={
        "ts": "FLOW_START_MILLISECONDS",
        "duration": FieldSource("FLOW_DURATION_MILLISECONDS", _read_durations),
        "src_ip": "IPV4_SRC_ADDR",
        "src_port": "L4_SRC_PORT",
        "dst_ip": "IPV4_DST_ADDR",
        "dst_port": "L4_DST_PORT",
        "proto": "PROTOCOL",
        "src_pkts": "IN_PKTS",
        "dst_pkts": "OUT_PKTS",
        "src_bytes": "IN_BYTES",
        "dst_bytes": "OUT_BYTES",
        "src_flags": "CLIENT_TCP_FLAGS",
        "dst_flags": "SERVER_TCP_FLAGS",
        "label": ["Attack", "Label"],
    },
    stat_columns="""
    l7_proto tcp_flags duration_in duration_out min_ttl max_ttl longest_flow_pkt shortest_flow_pkt
    min_ip_pkt_len max_ip_pkt_len src_to_dst_second_bytes dst_to_src_second_bytes retransmitted_in_bytes
    retransmitted_in_pkts retransmitted_out_bytes retransmitted_out_pkts src_to_dst_avg_throughput
    dst_to_src_avg_throughput num_pkts_up_to_128_bytes num_pkts_128_to_256_bytes num_pkts_256_to_512_bytes
    num_pkts_512_to_1024_bytes num_pkts_1024_to_1514_bytes tcp_win_max_in tcp_win_max_out icmp_type
    icmp_ipv4_type dns_query_type dns_ttl_answer ftp_command_ret_code src_to_dst_iat_min src_to_dst_iat_max
    src_to_dst_iat_avg src_to_dst_iat_stddev dst_to_src_iat_min dst_to_src_iat_max dst_to_src_iat_avg
    dst_to_src_iat_stddev
    """,
)
