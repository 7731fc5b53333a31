"""The user's options for reading files: the column map, units, and how to parse dates and numbers."""

from typing import Annotated, Literal

from msgspec import Meta

from edgeward.config.loader import ConfigSection

ByteLayer = Literal["ip", "link", "payload"]
UNITS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
NO_COLUMN = "none"  # maps a field to no column, so that it is 0


def _validate_time_zone(time_zone: str) -> None:
    import polars as pl  # Polars applies the time zone, but is slow to import

    try:
        pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(time_zone)
    except pl.exceptions.PolarsError:
        raise ValueError(f"{time_zone!r} is not a time zone. Write it like Europe/Prague.") from None


class ReadOptions(ConfigSection, frozen=True):
    """The contents of a --map file and the related flags. Each field up to `label` holds a column name."""

    ts: str | None = None
    end: str | None = None  # an alternative to `duration`
    duration: str | None = None
    src_ip: str | None = None
    src_port: str | None = None
    dst_ip: str | None = None
    dst_port: str | None = None
    proto: str | None = None
    src_pkts: str | None = None
    dst_pkts: str | None = None
    src_bytes: str | None = None
    dst_bytes: str | None = None
    src_flags: str | None = None
    dst_flags: str | None = None
    src_mac: str | None = None
    dst_mac: str | None = None
    service: str | None = None
    dst_name: str | None = None
    label: str | None = None
    stats: tuple[str, ...] = ()

    duration_unit: Literal["s", "ms", "us", "ns"] | None = None
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None  # by default, inferred from magnitude
    byte_layer: ByteLayer | None = None
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["day-first", "month-first"] | None = None
    clock: Literal["24h", "working-day"] | None = None
    timezone: Annotated[str, Meta(extra={"check": _validate_time_zone})] = "UTC"
    packet_bytes: bool = False  # whether a capture's flows have `head`

    @property
    def column_map(self) -> dict[str, str]:
        """The column name of each field that the user has mapped."""
        return {field: column for field in _MAPPABLE_FIELDS if (column := getattr(self, field))}


_MAPPABLE_FIELDS = ReadOptions.__struct_fields__[: ReadOptions.__struct_fields__.index("stats")]
