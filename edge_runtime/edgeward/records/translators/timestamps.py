"""Parses the timestamps of JSON logs."""

from datetime import datetime, timezone

import msgspec

from edgeward.records.flow_record import MAX_FIELD_VALUES

_MAX_TIMESTAMP, _MAX_DURATION = MAX_FIELD_VALUES["ts"], MAX_FIELD_VALUES["duration"]


def parse_timestamp(value: float | str | datetime) -> float:
    """Return `value` (epoch seconds or milliseconds, or ISO 8601) in epoch seconds, or raise ValueError."""
    if isinstance(value, float):
        seconds = value / 1000 if value > _MAX_TIMESTAMP else value
    else:
        parsed = _parse_datetime(value) if isinstance(value, str) else value
        seconds = (parsed if parsed.tzinfo else parsed.replace(tzinfo=timezone.utc)).timestamp()
    if not 0 <= seconds <= _MAX_TIMESTAMP:
        raise ValueError(f"'{value}' is not a time from 1970 to 2200")
    return seconds


def compute_duration(start: float, end: float) -> float:
    """Return the seconds from `start` to `end`, rounded to microseconds. Raise ValueError if out of range.

    Reordered packets can put `end` slightly before `start`, so a negative duration of up to 1 s becomes 0.
    """
    if not -1 <= end - start <= _MAX_DURATION:
        raise ValueError(f"a flow cannot last '{end - start:g}' seconds")
    return round((end - start) * 1e6) / 1e6 if end > start else 0.0


def _parse_datetime(text: str) -> datetime:
    try:
        return msgspec.convert(text, datetime, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"{text[:60]!r} is not a time") from None
