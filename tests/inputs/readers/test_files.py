"""Compression, archives, pipes and unreadable files."""

import bz2
import gzip
import io
import json
import lzma
import os
import tarfile
import threading
import zipfile

import pytest
import zstandard

from support.commands import invoke_cli, invoke_cli_error, invoke_cli_json
from support.flows import BASE_RECORD
from support.logs import ZEEK_CONN_LOG, ZEEK_HEADER, ZEEK_ROW


def create_zip(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member_content in members.items():
            archive.writestr(name, member_content)
    return content.getvalue()


CONTENTS_BY_ENCODING = {
    "plain": ZEEK_CONN_LOG.encode(),
    "gzip": gzip.compress(ZEEK_CONN_LOG.encode()),
    "bzip2": bz2.compress(ZEEK_CONN_LOG.encode()),
    "xz": lzma.compress(ZEEK_CONN_LOG.encode()),
    "zip": create_zip(
        {"__MACOSX/._a": b"\0\5", "README": "Hello", "logs/a.gz": gzip.compress(ZEEK_CONN_LOG.encode())}
    ),
    "windows": ZEEK_CONN_LOG.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "old mac": ZEEK_CONN_LOG.replace("\n", "\r").encode(),
    "spreadsheet": (
        "My log\n" + ZEEK_CONN_LOG.replace("#fields\t", "").replace("   ", ";").replace("\t", ";")
    ).encode(),
    "JSON array": json.dumps([BASE_RECORD | {"label": "C&C"}]).encode(),
    "indented JSON": json.dumps(BASE_RECORD | {"label": "C&C"}, indent=2).encode("utf-8-sig"),
    "envelope": json.dumps({"sender": "a", "seq": 0, "flows": [BASE_RECORD | {"label": "C&C"}]}).encode(),
}


@pytest.mark.parametrize("encoding", CONTENTS_BY_ENCODING)
def test_every_encoding_gives_the_same_record(tmp_path, encoding):
    (tmp_path / "log").write_bytes(CONTENTS_BY_ENCODING[encoding])
    assert invoke_cli_json("convert", tmp_path / "log") == [BASE_RECORD | {"label": "C&C"}]


def test_named_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[CONTENTS_BY_ENCODING["gzip"]], daemon=True).start()
    assert invoke_cli_json("convert", pipe) == [BASE_RECORD | {"label": "C&C"}]


@pytest.mark.parametrize("indent", [None, 1])
def test_json_array_may_exceed_line_length_limit(tmp_path, monkeypatch, indent):
    monkeypatch.setattr("edgeward.inputs.readers.formats.json_logs.BLOCK_BYTES", 70_001)
    records = [BASE_RECORD | {"src_port": port} for port in range(6000)]
    (tmp_path / "log").write_text(json.dumps(records, indent=indent))
    assert invoke_cli_json("convert", tmp_path / "log") == records


def test_invalid_row_is_reported_with_its_line_number(tmp_path):
    (tmp_path / "log").write_text(
        ZEEK_HEADER + ZEEK_ROW + "\n" + ZEEK_ROW.replace("41040", "99999") + ZEEK_ROW
    )
    result = invoke_cli("convert", tmp_path / "log")
    assert len(result.stdout.splitlines()) == 2
    assert "1 left out" in result.stderr
    assert "line 5: src_port '99999' is not a number from 0 to 65,535" in result.stderr


def test_file_without_flows_is_reported(convert_text):
    assert convert_text(ZEEK_HEADER) == ([], "the input holds no flows\n")


def test_label_suffix_overrides_labels_of_file(tmp_path):
    (tmp_path / "a=b.log").write_text(ZEEK_CONN_LOG)
    assert invoke_cli_json("convert", tmp_path / "a=b.log")[0]["label"] == "C&C"
    assert invoke_cli_json("convert", f"{tmp_path}/a=b.log=scan")[0]["label"] == "scan"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (bytes(range(256)), "not in a format"),
        (gzip.compress(ZEEK_CONN_LOG.encode())[:-20], "cut off"),
        (CONTENTS_BY_ENCODING["zip"][:-30], "cut off"),
        (CONTENTS_BY_ENCODING["xz"][:40] + bytes(200), "damaged"),
        (b"PAR1 and no more", "Parquet file is damaged"),
        (CONTENTS_BY_ENCODING["JSON array"][:-9], "cut off"),
        (ZEEK_CONN_LOG.encode("utf-16"), "Save it as UTF-8"),
        (create_zip({"[Content_Types].xml": ""}), "Save the sheet as CSV"),
        (zstandard.compress(ZEEK_CONN_LOG.encode()), "zstd"),
        (tarfile.TarInfo("conn.log").tobuf() + ZEEK_CONN_LOG.encode(), "tar archive"),
        (b'{"SrcAddr": "192.0.2.1", "Bytes": 60}\n' * 3, "the JSON is not in a format"),
        (b"x" * 2_000_000, "over the limit"),
        ((ZEEK_HEADER + ZEEK_ROW.replace("203.0.113.9", "nowhere")).encode(), "no usable flows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_gives_one_line_error(tmp_path, content, expected_message):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    assert expected_message in invoke_cli_error("convert", tmp_path / "log")
