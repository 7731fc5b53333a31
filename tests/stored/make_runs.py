"""Write an archive of training runs and their bundles: `python tests/stored/make_runs.py NAME.zip`.

Run it with the release whose format is to be kept. A release that changes the format adds an archive beside
this file, and the archives of earlier releases never change. An archive holds:

    traffic.jsonl              the simulated flows that every run was trained on
    MODEL/config.yaml          the training settings
    MODEL/run/                 a run of two epochs, with its checkpoint
    MODEL/TARGET.zip           the run's bundle for each target
    MODEL/TARGET.json          that bundle's scores on the traffic
    MODEL/resumed.json         the losses after resuming for a third epoch
    MODEL/logits.safetensors   the network's logits on the run's samples
    ablations/NAME/            run/ and logits.safetensors for each ablation, with one sample

A bundle that reads packet bytes holds 350 kB of random check inputs, so MHPN's `trt` bundle is exported from
its statistics-only ablation.
"""

import json
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import yaml
from click.testing import CliRunner

import edgeward_train
from edgeward.cli import main
from edgeward.features.graphs.packet_heads import HEAD_PACKET_BYTES, HEAD_PACKET_COUNT
from edgeward.records.conversion import encode_json_lines
from edgeward.simulator.simulation import simulate_traffic
from edgeward_train.runs import TrainingRun

EXCLUDED_FEATURES = ["port_*", "*_size", "*_home", "*_low", "*_group", "*_share", "continued", "icmp", "udp"]
# No logarithm, feature ranking or dropout: their results can differ between processors and library versions,
# and a resumed run must reproduce the stored scaling exactly.
SHARED_SETTINGS = {
    "optimiser": {"epochs": 2, "learning_rate": 0.02},
    "features": {"log": False, "importance": 1, "most": 1024, "context": False, "exclude": EXCLUDED_FEATURES},
}
NETWORK_SETTINGS = {
    "dimk-gcn": {"width": 4, "memory": 3, "waves": 1, "dropout": 0},
    "edge-sage": {"width": 4, "node_width": 4, "waves": 1, "dropout": 0},
    "aglcnet": {"width": 4, "memory": 4, "waves": 1, "dropout": 0},
    "mhpn": {"width": 4, "channels": 2, "memory": 2, "waves": 1},
}
ABLATIONS = {
    "dimk-gcn": [("attention_depth", 0), ("gat", False), ("channels", 0), ("channels", 1), ("gru", False)],
    "edge-sage": [("own_features", False), ("layers", 2), ("waves", 0)],
    "aglcnet": [("layers", 0), ("lstm", False), ("cnn", False)],
    "mhpn": [("reads", "bytes"), ("reads", "statistics"), ("fcn", False)],
}


def run_command(*arguments):
    """Run `edgeward` with `arguments` and `--json`, and return its parsed output."""
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def write_traffic(path):
    """Write simulated flows. Their packet bytes are mostly zero, so that they compress well."""
    flows = simulate_traffic(3, device_count=4, duration_seconds=600, attack_count=2)
    flows = flows[np.arange(0, len(flows), 3)]
    packet_bytes = np.zeros((len(flows), HEAD_PACKET_COUNT, HEAD_PACKET_BYTES), np.uint8)
    port = flows.rows["dst_port"]
    packet_bytes[:, :, :3] = np.column_stack([flows.rows["proto"], port >> 8, port & 255])[:, None]
    column = np.array([row.tobytes() for row in packet_bytes], object)
    path.write_bytes(encode_json_lines(flows.with_column("head", column)))


def train_run(traffic, directory, model, network_settings, *, baselines):
    """Train `model` into `directory`/run, and return the command's arguments without `--out`."""
    directory.mkdir(parents=True)
    settings = SHARED_SETTINGS | {"baselines": baselines, model.replace("-", "_"): network_settings}
    (directory / "config.yaml").write_text(yaml.safe_dump(settings))
    arguments = ["train", traffic, "--model", model, "--config", directory / "config.yaml"]
    run_command(*arguments, "--out", directory / "run")
    (directory / "run/report.html").unlink()
    return arguments


@torch.inference_mode()
def write_logits(directory):
    run = TrainingRun.read_directory(directory / "run")
    logits = [
        run.network(**{name: torch.from_numpy(array) for name, array in inputs.items()}).numpy()
        for inputs, _ in run.samples
    ]
    safetensors.numpy.save_file({"logits": np.concatenate(logits)}, directory / "logits.safetensors")


def write_bundle(traffic, directory, target):
    bundle, precision = directory / f"{target}.zip", {"onnx": "int8", "trt": "fp16"}[target]
    run_command("export", directory / "run", "--target", target, "--precision", precision, "--out", bundle)
    bundle.with_suffix(".json").write_text(json.dumps(run_command("eval", bundle, traffic)))


def write_model(traffic, directory, model):
    arguments = train_run(traffic, directory, model, NETWORK_SETTINGS[model], baselines=True)
    write_logits(directory)
    write_bundle(traffic, directory, "onnx")
    if model != "mhpn":
        write_bundle(traffic, directory, "trt")
    resumed = shutil.copytree(directory / "run", directory / "resumed")
    run_command(*arguments, "--out", resumed, "--resume", "--epochs", 3)
    history = json.loads((resumed / "run.json").read_text())["history"]
    shutil.rmtree(resumed)
    (directory / "resumed.json").write_text(json.dumps(history))


def write_ablation(traffic, directory, model, key, value):
    train_run(traffic, directory, model, NETWORK_SETTINGS[model] | {key: value}, baselines=False)
    if (key, value) == ("reads", "statistics"):
        write_bundle(traffic, directory, "trt")
    run = TrainingRun.read_directory(directory / "run")
    TrainingRun(run.record, run.network, run.samples[:1]).write_directory(directory / "run")
    for name in ("run/resume.ckpt", "config.yaml"):
        (directory / name).unlink()
    write_logits(directory)


def write_archive(path):
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        root = Path(name)
        write_traffic(traffic := root / "traffic.jsonl")
        for model, ablations in ABLATIONS.items():
            write_model(traffic, root / model, model)
            for key, value in ablations:
                write_ablation(traffic, root / f"ablations/{model}-{key}-{value}".lower(), model, key, value)
        for file in sorted(filter(Path.is_file, root.rglob("*"))):
            archive.write(file, file.relative_to(root))


if __name__ == "__main__":
    print("Using", Path(edgeward_train.__file__).parent)
    write_archive(sys.argv[1])
