"""Time the `detect`, `train` and `export` commands, start-up included, and measure the installed size."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import lightgbm
import numpy as np

from benchmarks import workloads
from benchmarks.public_data import get_data_directory
from edgeward.config.settings import Settings
from edgeward.features.pipeline import FeaturePipeline
from edgeward.inference.bundle import Bundle
from edgeward.inference.spec import ModelSpec
from edgeward.records.conversion import encode_json_lines
from edgeward.records.flow_batch import FlowBatch
from edgeward.simulator.simulation import simulate_traffic
from support.commands import EDGEWARD_COMMAND

BOOSTING_ROUND_COUNT = 150
MAX_PREDICTED_FLOWS = 100_000  # LightGBM is timed on this many flows from the end of a workload
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


def benchmark_detect() -> Iterator[dict[str, object]]:
    """Yield the throughput of `edgeward detect` and of LightGBM's `predict`, for each workload."""
    spec = Bundle.read_file().spec
    booster = _train_lightgbm(spec)
    with tempfile.TemporaryDirectory() as directory:
        flows_path = Path(directory, "flows.jsonl")
        flows_path.write_bytes(encode_json_lines(workloads.simulate_scan()[:100]))
        _time_command("detect", flows_path)  # a warm-up, which compiles the kernels
        for name, create_workload in (workloads.WORKLOADS | workloads.LARGE_WORKLOADS).items():
            flows = create_workload()
            flows_path.write_bytes(encode_json_lines(flows))
            detect_rate = len(flows) / _time_command("detect", flows_path)
            features = _compute_features(flows, spec)[-MAX_PREDICTED_FLOWS:]
            start_time = time.process_time()
            booster.predict(features, num_threads=1)
            lightgbm_rate = len(features) / (time.process_time() - start_time)
            yield {
                "load": name,
                "flows": len(flows),
                "detect, flows/s": int(round(detect_rate, -3)),
                "LightGBM's predict": int(round(lightgbm_rate, -3)),
                "ratio": round(detect_rate / lightgbm_rate, 1),
            }


def benchmark_train_and_export() -> Iterator[dict[str, object]]:
    """Yield the CPU seconds of `train` and `export` for DIMK-GCN, on a public and a simulated data set."""
    with tempfile.TemporaryDirectory() as directory:
        simulated_path = Path(directory, "site.jsonl")
        datasets = {
            "UNSW-NB15, 10,000 flows": get_data_directory() / "unsw_nb15/raw_contiguous_10k.csv.gz",
            "simulated, 100,000 flows": simulated_path,
        }
        flows = simulate_traffic(99, device_count=200, duration_seconds=3600, attack_count=40)
        simulated_path.write_bytes(encode_json_lines(flows[:100_000]))
        for name, path in datasets.items():
            run_directory = Path(directory, f"run-{path.stem}")
            bundle_path = run_directory / "bundle.zip"
            train_seconds = _time_command("train", path, "--model", "dimk-gcn", "--out", run_directory)
            export_seconds = _time_command("export", run_directory, "--target", "onnx", "--out", bundle_path)
            yield {"dimk-gcn on": name, "train, s": round(train_seconds), "export, s": round(export_seconds)}


def benchmark_install_size() -> Iterator[dict[str, object]]:
    """Install this checkout with no extras. Yield the total size and the four largest packages."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", directory]
        subprocess.run([*command, Path(__file__).parents[2]], check=True, capture_output=True)
        package_megabytes = {
            package.name: round(sum(path.stat().st_size for path in package.rglob("*")) / 1e6)
            for package in Path(directory).iterdir()
        }
    largest_packages = sorted(package_megabytes, key=package_megabytes.__getitem__, reverse=True)[:4]
    yield {
        "base install, MB": sum(package_megabytes.values()),
        "of which": ", ".join(f"{name} {package_megabytes[name]}" for name in largest_packages),
    }


def _train_lightgbm(spec: ModelSpec) -> lightgbm.Booster:
    """Train LightGBM with its default tree size, on the classes and features of `spec`."""
    sites = [simulate_traffic(seed, device_count=20, attack_count=10) for seed in range(4)]
    labels = [spec.classes.index(label) for flows in sites for label in flows.extra["label"]]
    features = np.concatenate([_compute_features(flows, spec) for flows in sites])
    parameters = {"objective": "multiclass", "num_class": len(spec.classes), "lambda_l2": 1, "verbose": -1}
    return lightgbm.train(parameters, lightgbm.Dataset(features[::4], labels[::4]), BOOSTING_ROUND_COUNT)


def _compute_features(flows: FlowBatch, spec: ModelSpec) -> np.ndarray:
    """Return the scaled features of `flows`, with shape (flow count, feature count)."""
    batches = FeaturePipeline(Settings(), spec.window).replay_recording([flows])
    return np.concatenate([spec.scaling.scale_batch(batch) for batch in batches])


def _time_command(*arguments: object) -> float:
    """Run `edgeward` with `arguments` on one thread, and return its user and system CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [*EDGEWARD_COMMAND, *map(str, arguments)],
        check=True,
        capture_output=True,
        env=os.environ | SINGLE_THREAD_ENVIRONMENT,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
