"""Parses numbers that may have a decimal comma or thousands separators, or be hexadecimal."""

import re

import numpy as np
import polars as pl

from edgeward.inputs.readers.files import InputFile
from edgeward.inputs.readers.tabular.header import TableHeader

NULL_VALUES = ("", "-", "(empty)", "na", "n/a", "#n/a", "nan", "null", "none")

_EITHER_MARK = "either"  # with semicolon delimiters, a decimal point is no more likely than a decimal comma
_AMBIGUOUS_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # a decimal mark or a thousands separator
_DECIMAL_COMMA_PATTERN = r"^[+-]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][+-]?\d+)?$"
_DECIMAL_POINT_PATTERN = r"^[+-]?(\d+|\d{1,3}(,\d{3})+)\.\d+([eE][+-]?\d+)?$"
_GROUPED_PATTERN = r"^[+-]?[1-9]\d{0,2}((,\d{3})+|(\.\d{3})+)$"
_UNAMBIGUOUS_SEPARATORS = r"[\s'\u2019]"  # of thousands


class AmbiguousNumberError(ValueError):
    """The number at `row_index` has a mark that could be a decimal mark or a thousands separator."""

    def __init__(self, row_index: int) -> None:
        super().__init__(row_index)
        self.row_index = row_index


def detect_decimal_mark(file: InputFile, header: TableHeader) -> str | None:
    """Return "point" or "comma", as given by the user or shown by the first 100 rows of `file`.

    Without evidence, return "either" for a semicolon-delimited file, and None for any other.
    """
    if file.read_options.decimal or not header.delimiter:
        return file.read_options.decimal or "point"
    sample = b"\n".join(file.head_lines[header.line_count : header.line_count + 100]).decode(errors="replace")
    cells = re.findall(rf'"[^"\n]*"|[^\n{re.escape(header.delimiter)}]+', sample)
    texts = pl.Series(cells, dtype=pl.String).str.strip_chars('" ')
    unambiguous = texts.filter(~texts.str.contains(_AMBIGUOUS_PATTERN))
    point_count = int(unambiguous.str.contains(_DECIMAL_POINT_PATTERN).sum())
    comma_count = int(unambiguous.str.contains(_DECIMAL_COMMA_PATTERN).sum())
    if comma_count or point_count:
        return "comma" if comma_count > point_count else "point"
    return _EITHER_MARK if header.delimiter == ";" else None


def parse_numbers(
    column: pl.Series, decimal_mark: str | None, is_integer: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of `column`, NaN where there is none, and a mask of the malformed cells.

    `decimal_mark` is a result of `detect_decimal_mark`. If it is unknown, the mark in 1,234 is a thousands
    separator when `is_integer`, and otherwise raises AmbiguousNumberError.
    """
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64).to_numpy(), np.zeros(len(column), bool)
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds().to_numpy() / 1e6, np.zeros(len(column), bool)
    column = column.cast(pl.String, strict=False)
    floats = column.cast(pl.Float64, strict=False)
    values, is_malformed = floats.to_numpy(), np.zeros(len(column), bool)
    is_localized = (
        floats.is_null() & column.is_not_null() if floats.null_count() > column.null_count() else None
    )
    if decimal_mark in ("comma", _EITHER_MARK) or (decimal_mark is None and is_integer):
        is_localized = (floats.is_null() | column.str.contains(_AMBIGUOUS_PATTERN)).fill_null(False)
    if is_localized is None:
        return values, is_malformed
    if len(indices := np.flatnonzero((is_localized & (column != "-")).fill_null(False).to_numpy())):
        values = values.copy()
        try:
            values[indices], is_malformed[indices] = _parse_localized(
                column[indices], decimal_mark, is_integer
            )
        except AmbiguousNumberError as error:
            raise AmbiguousNumberError(int(indices[error.row_index])) from None
    return values, is_malformed


def _parse_localized(
    texts: pl.Series, decimal_mark: str | None, is_integer: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Parse `texts` on the slow path of `parse_numbers`."""
    texts = texts.str.normalize("NFKC").str.strip_chars().str.to_lowercase().str.replace("\u2212", "-")
    texts = texts.str.replace_all(_UNAMBIGUOUS_SEPARATORS + r"(\d{3})", "$1")
    is_mark_known = decimal_mark in ("point", "comma")
    ambiguous_marks = "[.,]" if decimal_mark == _EITHER_MARK else ","
    is_ambiguous = texts.str.contains(_AMBIGUOUS_PATTERN) & texts.str.contains(ambiguous_marks)
    if not is_mark_known and not is_integer and is_ambiguous.any():
        raise AmbiguousNumberError(int(is_ambiguous.arg_true()[0]))
    cell = pl.first()
    is_grouped = cell.str.contains(_GROUPED_PATTERN)
    if is_mark_known or not is_integer:  # then a single mark starts a fraction, unless it is the other mark
        thousands_separator = r"\." if decimal_mark == "comma" else ","
        is_grouped &= ~cell.str.contains(_AMBIGUOUS_PATTERN) | cell.str.contains(thousands_separator)
    decimal = (
        pl.when(is_grouped)
        .then(cell.str.replace_all("[.,]", ""))
        .when(cell.str.contains(_DECIMAL_COMMA_PATTERN))
        .then(cell.str.replace_all(".", "", literal=True).str.replace(",", "."))
        .when(cell.str.contains(_DECIMAL_POINT_PATTERN))
        .then(cell.str.replace_all(",", ""))
        .otherwise(cell)
        .cast(pl.Float64, strict=False)
    )
    hexadecimal = cell.str.extract("^0x([0-9a-f]+)$").str.to_integer(base=16, strict=False)
    values = texts.to_frame().select(pl.coalesce(decimal, hexadecimal)).to_series()
    return values.to_numpy(), (values.is_null() & ~texts.is_in(NULL_VALUES)).to_numpy()
