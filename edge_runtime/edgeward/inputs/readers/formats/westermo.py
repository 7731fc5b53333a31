"""Reads the flow tables of the Westermo network traffic data set, which have no ports."""

from edgeward.inputs.readers.tabular.fields import FieldSource
from edgeward.inputs.readers.tabular.table_format import TableFormat
from edgeward.records.protocols import parse_protocol

_DIRECTIONAL_COLUMNS = """
BytesMax BytesMin BytesAvg Load PayloadSum PayloadMax PayloadMin PayloadAvg InterPacketAvg ttl AckRate UrgRate
FinRate PshRate SynRate RstRate WinTCP FragmentRate AckDelayMax AckDelayMin AckDelayAvg
"""


def _parse_protocol_suffix(text: str) -> int:
    """Return the protocol number of `text`, which is written like IPV4-TCP or IPV4-2."""
    return parse_protocol(text.rpartition("-")[2])


WESTERMO = TableFormat(
    "Westermo",
    signature_columns="sAddress rAddress sBytesSum rBytesSum",
    fields={
        "ts": "start",
        "duration": "duration",
        "src_ip": "sAddress",
        "dst_ip": "rAddress",
        "proto": FieldSource(
            "protocol", lambda cells, column: cells.map_values(column, _parse_protocol_suffix, int)
        ),
        "src_pkts": "sPackets",
        "dst_pkts": "rPackets",
        "src_bytes": "sBytesSum",
        "dst_bytes": "rBytesSum",
        "src_mac": "sMACs",
        "dst_mac": "rMACs",
        "label": "NST_M_Label",  # the attacker's traffic; IT_M_Label marks all traffic during an attack
    },
    stat_columns=" ".join(prefix + name for name in _DIRECTIONAL_COLUMNS.split() for prefix in "sr"),
)
