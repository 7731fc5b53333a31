"""The JSON schema of a flow record, with the valid range of each field."""

from typing import Annotated

import msgspec
from msgspec import Meta

MAX_FIELD_VALUES = {  # the minimum of each is 0
    "ts": 7_258_118_400,  # the year 2200, so that milliseconds are not mistaken for seconds
    **dict.fromkeys(("duration", "age"), 315_360_000),
    **dict.fromkeys(("src_pkts", "dst_pkts", "src_bytes", "dst_bytes"), 2**53),
    **dict.fromkeys(("src_port", "dst_port"), 65535),
    **dict.fromkeys(("src_flags", "dst_flags"), 4095),
    "proto": 255,
}
MAX_TEXT_LENGTH = 255
MAX_STAT_COUNT = 256
DEFAULT_AGE = 0.0  # msgspec omits a float from JSON only if it is the same object as the default

Timestamp = Annotated[float, Meta(ge=0, le=MAX_FIELD_VALUES["ts"])]
Seconds = Annotated[float, Meta(ge=0, le=MAX_FIELD_VALUES["duration"])]
Port = Annotated[int, Meta(ge=0, le=MAX_FIELD_VALUES["src_port"])]
Count = Annotated[int, Meta(ge=0, le=MAX_FIELD_VALUES["src_pkts"])]
TcpFlags = Annotated[int, Meta(ge=0, le=MAX_FIELD_VALUES["src_flags"])]
Text = Annotated[str, Meta(max_length=MAX_TEXT_LENGTH)]
Address = Annotated[str, Meta(max_length=64)]


class FlowRecord(msgspec.Struct, omit_defaults=True, gc=False):
    """One conversation between two endpoints. `src` is the one that opened it."""

    ts: Timestamp
    duration: Seconds
    src_ip: Address
    src_port: Port
    dst_ip: Address
    dst_port: Port
    proto: Annotated[int, Meta(ge=0, le=MAX_FIELD_VALUES["proto"])]
    src_pkts: Count
    dst_pkts: Count
    src_bytes: Count
    dst_bytes: Count
    age: Seconds = DEFAULT_AGE
    src_flags: TcpFlags | None = None
    dst_flags: TcpFlags | None = None
    src_mac: Address | None = None
    dst_mac: Address | None = None
    service: Text | None = None
    dst_name: Text | None = None
    stats: Annotated[dict[Text, float | None], Meta(max_length=MAX_STAT_COUNT)] | None = None
    head: Annotated[bytes, Meta(max_length=2048)] | None = None
    label: Text | None = None
