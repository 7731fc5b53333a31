"""Measure the log and table readers, against Polars only parsing the same text into a data frame."""

import gzip
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import polars as pl

from benchmarks.public_data import get_data_directory
from edgeward.inputs.readers.sources import InputSource, read_source
from edgeward.records.rejections import RejectionCounter

FILE_MEGABYTES = 40
RUN_COUNT = 3

_parse_zeek_log = partial(pl.read_csv, separator="\t", skip_lines=8, has_header=False, ignore_errors=True)
_parse_csv = partial(pl.read_csv, infer_schema_length=2000, ignore_errors=True)

# Each format's public sample, and the Polars function that parses it.
FORMAT_SAMPLES: dict[str, tuple[str, Callable[[Path], pl.DataFrame]]] = {
    "Zeek conn.log": ("iot23/CTU-IoT-Malware-Capture-34-1.conn.log.labeled.gz", _parse_zeek_log),
    "CICFlowMeter": ("cicids2017/improved/BENIGN_5000.csv.gz", _parse_csv),
    "UNSW-NB15": ("unsw_nb15/raw_contiguous_10k.csv.gz", _parse_csv),
    "NF-BoT-IoT-v2": ("nf_bot_iot_v2/botiot_reduced.csv.gz", _parse_csv),
    "Zeek JSON": ("formats/zeek_conn_json.log.gz", pl.read_ndjson),
    "Suricata EVE": ("formats/suricata_eve.json.gz", partial(pl.read_ndjson, ignore_errors=True)),
    "goflow2": ("formats/goflow2_ipfix.json.gz", pl.read_ndjson),
}

# Prints a log's flow count and the peak resident KiB. A fresh interpreter imports nothing but the reader.
_PEAK_MEMORY_SCRIPT = """
import sys
from pathlib import Path
from edgeward.records.rejections import RejectionCounter
from edgeward.inputs.readers.sources import InputSource, read_in_time_order
flow_count = sum(map(len, read_in_time_order([InputSource(Path(sys.argv[1]))], RejectionCounter())))
print(flow_count, Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def benchmark_throughput() -> Iterator[dict[str, object]]:
    """Yield the rows per CPU second of the reader and of Polars, for each format."""
    for name, (sample, parse_with_polars) in FORMAT_SAMPLES.items():
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "log")
            row_count = _write_repeated_sample(get_data_directory() / sample, path, FILE_MEGABYTES)
            reader_seconds = _measure_min_cpu_seconds(partial(_count_flows, path))
            polars_seconds = _measure_min_cpu_seconds(partial(parse_with_polars, path))
        yield {
            "format": name,
            "rows/CPU-s": int(round(row_count / reader_seconds, -3)),
            "Polars, parsing only": int(round(row_count / polars_seconds, -3)),
            "ratio": f"{polars_seconds / reader_seconds:.2f}",
        }


def benchmark_memory() -> Iterator[dict[str, object]]:
    """Yield the peak memory of reading a Zeek conn.log in time order, for two file sizes."""
    sample_path = get_data_directory() / FORMAT_SAMPLES["Zeek conn.log"][0]
    for megabytes in (2 * FILE_MEGABYTES, 20 * FILE_MEGABYTES):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "log")
            _write_repeated_sample(sample_path, path, megabytes)
            output = subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY_SCRIPT, path])
        flow_count, peak_kibibytes = map(int, output.split())
        yield {
            "conn.log, MB": megabytes,
            "flows put in time order": flow_count,
            "peak resident, MB": peak_kibibytes // 1000,
        }


def _write_repeated_sample(sample_path: Path, output_path: Path, megabytes: int) -> int:
    """Write the sample's header, then its rows repeated to about `megabytes`. Return the row count."""
    lines = [line + b"\n" for line in gzip.decompress(sample_path.read_bytes()).splitlines()]
    rows = [line for line in lines[1:] if not line.startswith(b"#")]
    header_lines, body = lines[: lines.index(rows[0])], b"".join(rows)
    copy_count = max(1, round(megabytes * 1e6 / len(body)))
    with output_path.open("wb") as file:
        file.writelines([*header_lines, *[body] * copy_count])
    return len(rows) * copy_count


def _count_flows(path: Path) -> int:
    return sum(map(len, read_source(InputSource(path), RejectionCounter())))


def _measure_min_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the lowest CPU time of RUN_COUNT calls of `function`."""
    run_seconds = []
    for _ in range(RUN_COUNT):
        start_time = time.process_time()
        function()
        run_seconds.append(time.process_time() - start_time)
    return min(run_seconds)
