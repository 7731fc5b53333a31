"""The table reader: column maps, localized numbers and dates, and invalid rows."""

import csv
import io
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeward.base.errors import InputError
from edgeward.inputs.readers.files import create_memory_file
from edgeward.inputs.readers.read_options import ReadOptions
from edgeward.inputs.readers.registry import detect_format
from edgeward.records.conversion import encode_json_lines
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.rejections import RejectionCounter
from support.commands import invoke_cli_error, invoke_cli_json
from support.flows import BASE_RECORD, make_flows
from support.logs import (
    EVE_EVENT,
    GOFLOW_EVENT,
    ZEEK_CONN_LOG,
    ZEEK_DNS_LOG,
    ZEEK_EVENT,
    ZEEK_ROW,
    format_json_lines,
    format_table,
)

CUSTOM_ROW = {
    "Start": 1700000000250,
    "Took": 1500,
    "From": "192.168.1.20",
    "To": "203.0.113.9",
    "Kind": "TCP",
}
CUSTOM_ROW |= {"Pkts Out": 3, "Pkts In": 0, "Sent": 222, "Got": 0, "Hop Limit": 64, "Row": 7}
COLUMN_MAP = {"ts": "start", "duration": "Took", "src_ip": "From", "dst_ip": "To", "proto": "Kind"}
COLUMN_MAP |= {"src_pkts": "Pkts Out", "dst_pkts": "pkts_in", "src_bytes": "Sent", "dst_bytes": "Got"}
COLUMN_MAP |= {"duration_unit": "ms", "byte_layer": "link", "stats": "Hop Limit"}
MAPPED_RECORD = BASE_RECORD | {"duration": 1.5, "src_port": 0, "dst_port": 0, "stats": {"hop_limit": 64}}
MAP_FLAGS = [f"--map={field}={column}" for field, column in COLUMN_MAP.items()]


def read_content(content):
    file, rejections = create_memory_file("file", content, ReadOptions()), RejectionCounter()
    return FlowBatch.concatenate_batches(list(detect_format(file).read_flows(file, rejections))), rejections


def format_rows_with_dates(*dates):
    return format_table(*(BASE_RECORD | {"ts": date} for date in dates), separator=";")


def test_column_map_from_flags_equals_map_from_yaml(convert_text, tmp_path):
    records, stderr = convert_text(format_table(CUSTOM_ROW), *MAP_FLAGS)
    assert records == [MAPPED_RECORD]
    assert "no column for dst_port" in stderr
    (tmp_path / "map.yaml").write_text(
        "".join(f"{key}: {value}\n" for key, value in (COLUMN_MAP | {"stats": "[Hop Limit]"}).items())
    )
    assert convert_text(format_table(CUSTOM_ROW), "--map", tmp_path / "map.yaml")[0] == [MAPPED_RECORD]


def test_parquet_typed_columns_are_read(tmp_path):
    typed_values = {"Start": datetime(2023, 11, 14, 22, 13, 20, 250000), "Kind": 6}
    pl.DataFrame([CUSTOM_ROW | typed_values]).write_parquet(tmp_path / "flows")
    assert invoke_cli_json("convert", tmp_path / "flows", *MAP_FLAGS) == [MAPPED_RECORD]


def test_parquet_column_of_wrong_type_is_named_in_error(tmp_path):
    for override, expected_cause in [
        ({"src_ip": b"\xc0\xa8\x01\x14"}, "src_ip holds Binary"),
        ({"proto": [6]}, "proto holds List"),
        ({"src_ip": timedelta(seconds=1)}, "is not an IP address"),
    ]:
        pl.DataFrame([BASE_RECORD | override]).write_parquet(tmp_path / "flows")
        assert expected_cause in invoke_cli_error("convert", tmp_path / "flows")


def test_columns_differing_only_in_punctuation_are_distinguished(convert_text):
    text = format_table(CUSTOM_ROW).replace("Sent", "Bytes >").replace("Got", "Bytes <")
    flags = [*MAP_FLAGS, "--map=src_bytes=bytes >"]
    assert convert_text(text, *flags, "--map=dst_bytes=Bytes <")[0] == [MAPPED_RECORD]
    assert (
        "as 'column 8' or 'column 9'"
        in convert_text(text, *flags, "--map=dst_bytes=Bytes", expected_exit_code=2)[1]
    )
    flags.append("--map=dst_bytes=column 9")
    assert convert_text(text, *flags)[0] == [MAPPED_RECORD]
    assert (
        "one name in stats"
        in convert_text(text, *flags, "--map=stats=Bytes >,Bytes <", expected_exit_code=2)[1]
    )


def test_repeated_daylight_saving_hour_gives_a_note(convert_text):
    assert (
        "has twice"
        in convert_text(format_rows_with_dates("2023-10-29 02:30:00"), "--timezone=Europe/Prague")[1]
    )
    assert convert_text(format_rows_with_dates("2023-10-29 03:30:00"), "--timezone=Europe/Prague")[1] == ""


def test_duration_is_computed_from_end_column(convert_text):
    row = {name: value for name, value in BASE_RECORD.items() if name != "duration"} | {"end": 1700000002}
    assert convert_text(format_table(row))[0] == [BASE_RECORD | {"duration": 1.75}]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ([], "no column for proto, src_pkts, dst_pkts, src_bytes, dst_bytes. Name each, as in --map proto="),
        ([*MAP_FLAGS, "--map=dst_port=Port"], "the map names 'Port', but the columns are Start, Took"),
        ([*MAP_FLAGS, "--map=source=From"], "'source' is not one of ts"),
        ([*MAP_FLAGS, "--timezone=Mars"], "not a time zone"),
    ],
)
def test_invalid_column_map_gives_specific_error(convert_text, flags, expected_message):
    assert expected_message in convert_text(format_table(CUSTOM_ROW), *flags, expected_exit_code=2)[1]


@pytest.mark.parametrize(
    ("date", "flags"),
    [
        *((epoch, []) for epoch in ("1700000000", "1700000000000", "1700000000000000000", "1.700.000.000")),
        ("2023-11-14 22:13:20", []),
        ("2023-11-14T22:13:20Z", []),
        ("2023-11-14T17:13:20.000-05:00", ["--timezone=Asia/Tokyo"]),
        ("2023/11/14 23:13:20", ["--timezone=Europe/Prague"]),
        ("14.11.2023 22:13:20", []),
        ("14.11.2023 22.13.20", []),
        ("20231114221320", []),
        ("20231114T231320.000+0100", []),
        ("11/14/23 10:13:20 PM", []),
        ("15/11/2023 12:13:20 am +0200", []),
        ("Tue, 14 Nov 2023 22:13:20 GMT", []),
        ("November 14, 2023 10:13:20 p.m.", []),
        ("45244,925925926", ["--map=time_unit=days"]),
    ],
)
def test_date_notation_is_parsed(convert_text, date, flags):
    assert convert_text(format_rows_with_dates(date), *flags)[0][0]["ts"] == 1700000000


@pytest.mark.parametrize(
    ("dates", "flag", "expected_datetime"),
    [
        (["03/07/2017 14:00"], "--date-order day-first", (2017, 7, 3, 14)),
        (["03/07/2017 14:00"], "--date-order month-first", (2017, 3, 7, 14)),
        (["21/07/2017 2:00", "21/07/2017 9:00", "21/07/2017 3:00"], "--clock working-day", (2017, 7, 21, 14)),
        (["21/07/2017 2:00", "21/07/2017 9:00", "21/07/2017 3:00"], "--clock 24h", (2017, 7, 21, 2)),
        (["45244,5"], "--map time_unit=days", (2023, 11, 14, 12)),
    ],
)
def test_ambiguous_date_error_names_flag_that_resolves_it(convert_text, dates, flag, expected_datetime):
    assert flag in convert_text(format_rows_with_dates(*dates), expected_exit_code=2)[1]
    assert (
        convert_text(format_rows_with_dates(*dates), *flag.split())[0][0]["ts"]
        == datetime(*expected_datetime, tzinfo=UTC).timestamp()
    )


def test_date_order_is_inferred_from_later_block(convert_text, monkeypatch):
    monkeypatch.setattr("edgeward.inputs.readers.files.BLOCK_BYTES", 200)
    records, _ = convert_text(format_rows_with_dates(*["03/07/2017 14:00"] * 5, "03/13/2017 14:00"))
    assert records[-1]["ts"] - records[0]["ts"] == 6 * 86400


def test_low_hours_after_morning_hours_are_read_as_pm(convert_text):
    records, stderr = convert_text(
        format_rows_with_dates("21/07/2017 11:00", "21/07/2017 12:30", "21/07/2017 1:00")
    )
    assert [record["ts"] - records[0]["ts"] for record in records] == [0, 5400, 7200]
    assert "--clock 24h" in stderr


@pytest.mark.parametrize(
    ("ts", "duration", "src_bytes", "flags"),
    [
        ("1700000000,25", "1.234,5", "1.800", []),
        ("1700000000.25", "1,234.5", "1,800", []),
        ("1700000000,25", "1 234,5", "1\xa0800", []),
        ("1700000000250", "1234.5", "0x708", []),
    ],
)
def test_localized_numbers_are_parsed(convert_text, ts, duration, src_bytes, flags):
    row = BASE_RECORD | {"ts": ts, "duration": duration, "src_bytes": src_bytes}
    assert convert_text(format_table(row, separator=";"), *flags)[0] == [
        BASE_RECORD | {"duration": 1234.5, "src_bytes": 1800}
    ]


@pytest.mark.parametrize(
    ("number", "mark", "other_mark"), [("1,234", "comma", "point"), ("1.234", "point", "comma")]
)
def test_ambiguous_decimal_mark_requires_flag(convert_text, number, mark, other_mark):
    text = format_table(BASE_RECORD | {"ts": 1700000000, "duration": number}, separator=";")
    assert (
        f"line 2: duration '{number}' could have a fraction or thousands"
        in convert_text(text, expected_exit_code=2)[1]
    )
    assert convert_text(text, "--decimal", mark)[0][0]["duration"] == 1.234
    assert convert_text(text, "--decimal", other_mark)[0][0]["duration"] == 1234


def test_point_is_decimal_mark_in_comma_delimited_file(convert_text):
    assert (
        convert_text(format_table(BASE_RECORD | {"ts": 1700000000, "duration": "1.234"}))[0][0]["duration"]
        == 1.234
    )


def test_timestamp_rounded_by_spreadsheet_is_rejected(convert_text):
    assert "has rounded the time" in convert_text(format_rows_with_dates("1.7E+09"), expected_exit_code=2)[1]


@pytest.mark.parametrize(
    ("row", "expected_cause"),
    [
        (ZEEK_ROW[: ZEEK_ROW.index("180") + 2] + "\n", "line 5: the row has fewer cells"),
        ("x\t" + ZEEK_ROW, "line 5: the row has more cells"),
        (ZEEK_ROW.replace("\t180", "\t"), "line 5: orig_ip_bytes '' is not a number"),
        (ZEEK_ROW.replace("\t180", "\t0.5"), "line 5: src_bytes '0.5' is not a whole number"),
        ('"' + ZEEK_ROW.replace("tcp", "300"), "line 5: proto '300' is not an IP protocol"),
        ("\0" * 300 + ZEEK_ROW, "is not a date with a time"),
        (ZEEK_ROW.replace("192.168.1.20", "aa:bb:cc:00:11:22"), "not IP traffic"),
    ],
)
def test_invalid_row_does_not_affect_other_rows(convert_text, row, expected_cause):
    records, stderr = convert_text(ZEEK_CONN_LOG + row + ZEEK_ROW)
    assert len(records) == 2
    assert stderr.startswith("1 left out") and expected_cause in stderr


def test_concatenated_files_with_same_header_are_read(convert_text):
    assert convert_text(format_table(BASE_RECORD) * 2) == (
        [BASE_RECORD] * 2,
        "1 left out: repeats of the header\n",
    )
    records, stderr = convert_text(ZEEK_CONN_LOG * 2)
    assert (len(records), stderr) == (2, "")


@pytest.mark.parametrize(
    "text",
    [
        format_table(BASE_RECORD) + format_table(dict(reversed(BASE_RECORD.items()))),
        ZEEK_CONN_LOG + ZEEK_CONN_LOG.replace("orig_pkts\torig_ip_bytes", "orig_ip_bytes\torig_pkts"),
        ZEEK_CONN_LOG + ZEEK_DNS_LOG,
    ],
    ids=["table", "conn.log", "dns.log"],
)
def test_concatenated_files_with_different_headers_are_rejected(convert_text, text):
    assert "a second header names other columns" in convert_text(text, expected_exit_code=2)[1]


@pytest.mark.parametrize("command", ["detect", "send"])
def test_table_without_timestamps_is_rejected_even_after_conversion(convert_text, tmp_path, command):
    records, stderr = convert_text(
        format_table(*[{name: value for name, value in BASE_RECORD.items() if name != "ts"}] * 2)
    )
    assert "has no times" in stderr
    assert "has no times" in invoke_cli_error(command, tmp_path / "file")
    (tmp_path / "file").write_text(format_json_lines(*records))
    assert "has no times" in invoke_cli_error(command, tmp_path / "file")


RECORD_OVERRIDES = st.fixed_dictionaries(
    {
        "ts": st.integers(10**12, 2 * 10**12).map(lambda ms: ms / 1000 + 0.0005),
        "duration": st.integers(0, 10**7).map(lambda ms: ms / 1000),
        "src_ip": st.ip_addresses().map(str).filter(lambda text: not text.startswith("ffff")),
        "dst_port": st.integers(0, 65535),
        "src_bytes": st.integers(0, 2**53),
        "label": st.from_regex(r'[a-z]{2}[a-zé,;|"\n ]{0,6}[a-z]', fullmatch=True),
    }
)


@given(
    st.lists(RECORD_OVERRIDES, min_size=1, max_size=5),
    st.permutations([*BASE_RECORD, "label"]),
    st.sampled_from(",;|\t"),
    st.sampled_from(".,"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["", "\ufeff", "Flows, as of today\n\n"]),
)
def test_csv_dialect_does_not_change_flows(
    overrides, column_order, separator, mark, quoting, line_ending, preamble
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=line_ending)
    writer.writerow(f" {name.upper()}" for name in column_order)
    for row in (BASE_RECORD | override for override in overrides):
        writer.writerow(
            str(row[key]).replace(".", mark) if key in ("ts", "duration") else row[key]
            for key in column_order
        )
    flows, rejections = read_content((preamble + text.getvalue()).encode())
    assert (encode_json_lines(flows), rejections.rejected_count) == (
        encode_json_lines(make_flows(*overrides)),
        0,
    )


@pytest.mark.parametrize(
    "text",
    [
        ZEEK_CONN_LOG + ZEEK_ROW,
        ZEEK_DNS_LOG,
        format_rows_with_dates(*["14/11/2023 22:13"] * 2),
        *map(format_json_lines, [ZEEK_EVENT, EVE_EVENT, GOFLOW_EVENT]),
    ],
    ids=["conn.log", "dns.log", "table", "zeek", "eve", "goflow2"],
)
@given(
    st.floats(0, 1), st.binary(max_size=3) | st.sampled_from([b'"', b"\t", b";", b"-", b"9" * 30, b"e999"])
)
def test_corrupt_file_never_crashes_or_drops_rows_silently(text, relative_offset, replacement):
    content = text.encode()
    offset = int(relative_offset * len(content))
    try:
        flows, rejections = read_content(content[:offset] + replacement + content[offset + 1 :])
    except InputError:
        return
    encode_json_lines(flows)
    has_joined_lines = content[offset : offset + 1] == b"\n"
    counted_rows = len(flows) + rejections.rejected_count + rejections.skipped.total()
    assert counted_rows >= len(read_content(content)[0]) - has_joined_lines
