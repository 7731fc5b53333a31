"""Parses dates in common notations. An ambiguous one is resolved from the rest of its column, or rejected."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
import polars as pl

from edgeward.base.errors import InputError
from edgeward.inputs.readers.files import InputFile
from edgeward.records.rejections import RejectionCounter

FIRST_WORKING_HOUR = 8  # on the `working-day` clock, hours 1 to 7 are PM
MIN_AGREEMENT_RATIO = 0.9  # of the pairs of rows, for their order to determine the clock

_DATE_PATTERN = (
    r"(?i)^\s*(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"(?<a>[0-9]{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/. ]+(?<b>[0-9]{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+"
    r"(?<c>[0-9]{1,4})(?:[t_, ]+| at )(?<hour>[0-9]{1,2})[:.](?<minute>[0-9]{2})"
    r"(?:[:.](?<second>(?:[0-5][0-9]|60)(?:[.,][0-9]+)?))?\s*(?:(?<meridiem>[ap])\.?m\.?)?"
    r"\s*(?<utc>z|utc|gmt)?\s*(?:(?<sign>[+-])(?<zone_hour>[0-9]{2}):?(?<zone_minute>[0-9]{2})?)?\s*$"
)
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_NUMBERS = {name: number for number, name in enumerate(_MONTH_NAMES, 1)}
_COMPACT_PATTERN = r"^\s*(20[0-9]{2})([0-9]{2})([0-9]{2})[T_ -]?([0-9]{2})([0-9]{2})([0-9]{2})([^0-9]|$)"
_ISO_PATTERN = r"^[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?$"
DATE_HINT_PATTERN = rf":|[-/.][0-9]{{2,4}} [0-9]{{1,2}}\.|{_COMPACT_PATTERN}"  # never in an epoch timestamp


def _extract_components(texts: pl.Series) -> pl.DataFrame:
    """Return the groups of _DATE_PATTERN in `texts`, with `year` and these derived columns.

    - `left` and `right`: the day and the month, in the order written.
    - `is_month_first`: null if the notation does not show it.
    - `lacks_meridiem`: whether the hour may be on a 12-hour clock, but has no AM or PM.
    """
    a, b, c = pl.col("a"), pl.col("b"), pl.col("c")
    is_year_first, is_name_first = a.str.contains(r"^\d{4}"), a.str.contains(r"^\D")
    year = pl.when(is_year_first).then(a).otherwise(c).cast(pl.Int64, strict=False)
    return (
        texts.str.normalize("NFKC")
        .str.replace(_COMPACT_PATTERN, "$1-$2-$3 $4:$5:$6$7")
        .str.extract_groups(_DATE_PATTERN)
        .struct.unnest()
        .with_columns(
            pl.col("hour", "minute", "zone_hour", "zone_minute").cast(pl.Int64),
            second=pl.col("second").str.replace(",", ".").cast(pl.Float64).fill_null(0),
            year=pl.when(year < 69).then(year + 2000).when(year < 100).then(year + 1900).otherwise(year),
            left=_parse_day_or_month(pl.when(is_year_first).then(b).otherwise(a)),
            right=_parse_day_or_month(pl.when(is_year_first).then(c).otherwise(b)),
            is_month_first=pl.when(is_year_first | is_name_first)
            .then(True)
            .when(b.str.contains(r"^\D"))
            .then(False),
            lacks_meridiem=pl.col("meridiem").is_null() & ~is_year_first,
        )
    )


def _parse_day_or_month(component: pl.Expr) -> pl.Expr:
    abbreviation = component.str.head(3).str.to_lowercase()
    month = abbreviation.replace_strict(_MONTH_NUMBERS, default=None, return_dtype=pl.Int64)
    return pl.coalesce(component.cast(pl.Int64, strict=False), month)


class DateColumnParser:
    """Parses the dates in one column of `file`.

    `scan_column` yields the entire column in blocks, and is called only to resolve an ambiguity.
    `has_cic_dates` means that CICFlowMeter wrote the file: day first, on a 12-hour clock without AM or PM.
    """

    def __init__(
        self,
        file: InputFile,
        scan_column: Callable[[], Iterator[pl.Series]],
        has_cic_dates: bool,
        rejections: RejectionCounter,
    ) -> None:
        self._file, self._scan_column = file, scan_column
        self._has_cic_dates, self._rejections = has_cic_dates, rejections

    def parse_dates(self, texts: pl.Series) -> np.ndarray:
        """Return `texts` in epoch seconds, NaN where invalid. Raise InputError if they are ambiguous."""
        if texts.str.contains(_ISO_PATTERN).all():
            return self.convert_datetimes(
                texts.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False, time_unit="us")
            )
        components = _extract_components(texts)
        is_month_first, hour = pl.col("is_month_first"), pl.col("hour")
        if components.select((is_month_first.is_null() & hour.is_not_null()).any()).item():
            is_month_first = is_month_first.fill_null(self._is_month_first)
        meridiem = pl.col("meridiem").str.to_lowercase()
        if components["lacks_meridiem"].any() and self._is_working_day_clock:
            meridiem = meridiem.fill_null(
                pl.when(pl.col("lacks_meridiem"), hour < FIRST_WORKING_HOUR).then(pl.lit("p"))
            )
        hour = (
            pl.when(meridiem == "p")
            .then(hour % 12 + 12)
            .when(meridiem == "a")
            .then(hour % 12)
            .otherwise(hour)
        )
        month = pl.when(is_month_first).then("left").otherwise("right")
        day = pl.col("left") + pl.col("right") - month
        iso_minute = pl.format("{}-{}-{} {}:{}", "year", month, day, hour, "minute")
        zone_seconds = pl.col("zone_hour") * 3600 + pl.col("zone_minute").fill_null(0) * 60
        utc_offset = (
            pl.when(sign="+")
            .then(zone_seconds)
            .when(sign="-")
            .then(-zone_seconds)
            .when(pl.col("utc") != "")
            .then(0)
        )
        naive_times, utc_offsets = components.select(
            iso_minute.str.to_datetime("%Y-%m-%d %H:%M", strict=False, time_unit="us"), utc_offset=utc_offset
        )
        zoned_seconds = naive_times.dt.epoch("s").to_numpy() - utc_offsets.to_numpy()  # NaN without an offset
        seconds = np.where(np.isnan(zoned_seconds), self.convert_datetimes(naive_times), zoned_seconds)
        return seconds + components["second"].to_numpy()

    def convert_datetimes(self, datetimes: pl.Series) -> np.ndarray:
        """Return `datetimes` in epoch seconds. Naive ones are in the time zone of the read options."""
        if getattr(datetimes.dtype, "time_zone", None) is None:
            time_zone = self._file.read_options.timezone
            localize = partial(
                datetimes.cast(pl.Datetime("us")).dt.replace_time_zone, time_zone, non_existent="null"
            )
            datetimes = localize(ambiguous="earliest")
            if time_zone != "UTC" and (datetimes != localize(ambiguous="latest")).any():
                self._rejections.add_note(
                    f"{self._file.name}: some times fall in the hour that {time_zone} has twice when "
                    "its clocks go back. They were read as the first of the two."
                )
        return datetimes.dt.epoch("us").to_numpy() / 1e6

    @cached_property
    def _is_month_first(self) -> bool:
        """Whether the month precedes the day in dates such as 03/07/2017. A value above 12 shows it."""
        if self._file.read_options.date_order:
            return self._file.read_options.date_order == "month-first"
        example = None
        for texts in self._scan_column():
            dates = (
                _extract_components(texts).with_columns(text=texts).filter(pl.col("is_month_first").is_null())
            )
            if (dates["left"] > 12).any() or (dates["right"] > 12).any():
                return (dates["right"] > 12).sum() > (dates["left"] > 12).sum()
            example = example or dates.filter(pl.col("left") != pl.col("right"))["text"].first()
        if example and not self._has_cic_dates and not _is_dotted_date(str(example)):
            raise InputError(
                f"{self._file.name}: {example!r} could have the day or the month first. "
                "Say which with --date-order day-first or --date-order month-first."
            )
        return False

    @cached_property
    def _is_working_day_clock(self) -> bool:
        """Whether the low hours, 1 to 7, are PM. Row order can show it, because logs are chronological."""
        if self._file.read_options.clock:
            return self._file.read_options.clock == "working-day"
        row_counts: Counter[tuple[tuple, bool]] = Counter()  # so far, by date and by whether the hour is low
        pair_counts = {True: 0, False: 0}  # of a low and a high hour on one date, by whether the low is later
        example = ""
        for texts in self._scan_column():
            rows = _extract_components(texts).with_columns(text=texts).filter("lacks_meridiem")
            if (~rows["hour"].is_between(1, 12)).any():
                return False
            rows = rows.with_columns(is_low=pl.col("hour") < FIRST_WORKING_HOUR)
            example = example or str(rows.filter("is_low")["text"].first() or "")
            runs = rows.select(pl.struct("left", "right", "is_low").rle()).to_series().struct.unnest()
            for run_length, run in runs.rows():
                date, is_low = (run["left"], run["right"]), run["is_low"]
                pair_counts[is_low] += run_length * row_counts[date, not is_low]
                row_counts[date, is_low] += run_length
        return self._infer_working_day_clock(pair_counts[True], pair_counts[False], example)

    def _infer_working_day_clock(self, descending_count: int, ascending_count: int, example: str) -> bool:
        """Decide from the counts of row pairs whose hours descend or ascend. Raise InputError if unclear."""
        file_name, pair_count = self._file.name, descending_count + ascending_count
        if descending_count > MIN_AGREEMENT_RATIO * pair_count:
            self._rejections.add_note(
                f"{file_name}: a 12-hour clock with no AM or PM. Hours 1 to 7 come after the morning, "
                "so they were read as the afternoon. If they are not, pass --clock 24h."
            )
            return True
        if (
            example
            and ascending_count <= MIN_AGREEMENT_RATIO * pair_count
            and (pair_count or self._has_cic_dates)
        ):
            raise InputError(
                f"{file_name}: {example!r} may be on a 12-hour clock with no AM or PM. "
                "Pass --clock working-day if hours 1 to 7 are the afternoon, as in CIC-IDS2017 and 2018, "
                "or else --clock 24h."
            )
        if self._has_cic_dates:
            self._rejections.add_note(
                f"{file_name}: the times have no AM or PM, and were read as written (see --clock)"
            )
        return False


def _is_dotted_date(text: str) -> bool:
    return text.split()[0].count(".") == 2  # locales that write dots put the day first
