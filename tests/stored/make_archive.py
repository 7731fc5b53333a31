"""Write an archive of the stored formats: `python tests/stored/make_archive.py OUTPUT.zip`.

A release that changes a format adds an archive beside this file. Existing archives never change.

    baseline.json                  the output of `edgeward learn`
    bundles/GRAPH.zip              a manifest for each graph type that has no state
    follower/                      the checkpoint and DNS names of `edgeward send --follow`
    continuation.jsonl             the flows that follow those in the state directories
    GRAPH/state/                   a state directory after a crash, for each graph type that has state
    GRAPH/recovered.db             its database after the journal is replayed and a snapshot is written
    GRAPH/alerts.jsonl             the alerts for the continuation, up to the end of every incident
"""

import json
import shutil
import sys
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from edgeward.config.settings import LimitSettings, Settings
from edgeward.detection.learning import learn_baseline
from edgeward.detection.pipeline import Pipeline
from edgeward.features.graphs.endpoints import EndpointGraph
from edgeward.features.graphs.packet_heads import NoGraph
from edgeward.features.windows import WindowSettings
from edgeward.gateway.persistence.durable_pipeline import DurablePipeline
from edgeward.gateway.site_lock import SiteLock
from edgeward.gateway.startup import open_stopped_gateway
from edgeward.gateway.updates.bundle_registry import BundleRegistry
from edgeward.inference.bundle import STARTER_PATH, Bundle, ModelVariant
from edgeward.inputs.readers.follower import LogFollower
from edgeward.inputs.readers.read_options import ReadOptions
from edgeward.mqtt.message import MqttMessage
from edgeward.records.conversion import build_flow_batch, build_flow_records, encode_json_lines
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.flow_record import FlowRecord
from edgeward.records.rejections import RejectionCounter
from edgeward.schemas import commands
from edgeward.simulator.simulation import simulate_traffic

START_TIMESTAMP = 1_700_000_000
SNAPSHOT_SECONDS, CRASH_SECONDS, END_SECONDS = 5000, 5400, 7200  # since START_TIMESTAMP
SETTINGS = Settings(
    site="plant-7",
    backend="cpu",
    home_networks=("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"),
    device_names={"192.168.7.20": "camera"},
    learning_days=0.01,
    alert_budget=3.0,
    sensor_silence_minutes=5.0,
    limits=LimitSettings(devices=128, pairs=256, incidents=40, outbox=900),
)


def make_periodic_flows(host: int, offsets_seconds: range, **overrides: object) -> FlowBatch:
    """Return one HTTPS flow from 192.168.7.`host` at each of `offsets_seconds`."""
    record = {
        "src_ip": f"192.168.7.{host}",
        "src_port": 41000,
        "src_mac": f"02:00:00:00:07:{host}",
        "dst_ip": "198.51.100.7",
        "dst_port": 443,
        "dst_mac": "02:00:00:00:07:01",
        "src_pkts": 8,
        "dst_pkts": 7,
        "src_bytes": 900,
        "dst_bytes": 3000,
        "src_flags": 27,
        "dst_flags": 26,
        "proto": 6,
        "duration": 0.5,
        "dst_name": "api.cams.example",
        **overrides,
    }
    records = [record | {"ts": START_TIMESTAMP + offset} for offset in offsets_seconds]
    return build_flow_batch(msgspec.convert(records, list[FlowRecord]), RejectionCounter())


def make_traffic() -> FlowBatch:
    """Return a simulated site's flows, and those of devices that contact new peers after learning."""
    background_flows = simulate_traffic(
        5, device_count=3, duration_seconds=END_SECONDS, attack_count=0, start_time=START_TIMESTAMP
    )
    batches = [background_flows[::8]]
    first_anomaly_seconds = {20: 4000, 21: 3000, 22: 3200, 23: 4200, 24: SNAPSHOT_SECONDS - 1, 25: 3400}
    for host, first_seconds in first_anomaly_seconds.items():
        new_peer = {"dst_ip": f"203.0.{host}.9", "dst_port": 4400 + host, "dst_name": f"new{host}.example"}
        batches.append(make_periodic_flows(host, range(host, END_SECONDS, 60)))
        batches.append(make_periodic_flows(host, range(first_seconds, END_SECONDS, 20), **new_peer))
    # A device that changes its IP address, and one whose IP address gets another MAC address.
    batches.append(make_periodic_flows(30, range(0, 2000, 60)))
    batches.append(make_periodic_flows(30, range(2000, END_SECONDS, 60), src_ip="192.168.7.31"))
    batches.append(make_periodic_flows(20, range(4500, 4900, 45), src_mac="02:00:00:00:07:99"))
    # Port scans: one in the learning period, and one that spans the snapshot and the crash.
    probe = {"dst_ip": "192.168.7.40", "dst_mac": None, "dst_name": None, "duration": 0.0, "src_flags": 2}
    probe |= {"src_pkts": 1, "src_bytes": 44, "dst_pkts": 0, "dst_bytes": 0, "dst_flags": 0}
    for host, offsets_seconds in ((22, range(300, 340)), (26, range(4600, 5600, 4))):
        scan = make_periodic_flows(host, offsets_seconds, **probe)
        scan.rows["dst_port"] = np.arange(1, len(scan) + 1)
        batches.append(scan)
    return FlowBatch.concatenate_batches(batches).sort_by_end_time()


def select_flows(flows: FlowBatch, start_seconds: float, stop_seconds: float) -> FlowBatch:
    """Return the flows that ended in the half-open interval, in seconds since START_TIMESTAMP."""
    offsets = flows.end_times - START_TIMESTAMP
    return flows[np.flatnonzero((start_seconds <= offsets) & (offsets < stop_seconds))]


def make_meter_events(offset_seconds: int) -> bytes:
    """Return a DNS lookup and one direction of a flow, which both stay in the translator's state."""
    timestamp = START_TIMESTAMP + offset_seconds
    lookup = {"ts": timestamp, "id.orig_h": "192.168.7.20", "id.resp_h": "192.168.7.1"}
    lookup |= {"id.orig_p": 5300, "id.resp_p": 53, "proto": "udp"}
    lookup |= {"query": f"host{offset_seconds}.example", "answers": ["203.0.113.9"]}
    one_way_flow = {
        "type": "IPFIX",
        "proto": "TCP",
        "tcp_flags": 2,
        "bytes": 180,
        "packets": 3,
        "src_addr": "192.168.7.20",
        "src_port": 41040,
        "dst_addr": "203.0.113.9",
        "dst_port": 23,
        "time_flow_start_ns": timestamp * 10**9,
        "time_flow_end_ns": (timestamp + 1) * 10**9,
    }
    return f"{json.dumps(lookup)}\n{json.dumps(one_way_flow)}\n".encode()


def ingest_messages(durable: DurablePipeline, offset_seconds: int, first_seq: int) -> None:
    """Ingest a sender's batches with a repeat and a gap, other meters' events and an invalid record."""
    records = build_flow_records(make_periodic_flows(21, range(offset_seconds, offset_seconds + 1)))
    payloads = [
        msgspec.json.encode({"sender": "sender-1", "seq": seq, "flows": records, "backlog": True})
        for seq in (first_seq, first_seq, first_seq + 3)
    ]
    payloads += [*make_meter_events(offset_seconds).splitlines(), b'{"ts": "invalid"}']
    messages = [
        MqttMessage("edgeward/plant-7/flows/hall", payload, message_id)
        for message_id, payload in enumerate(payloads, first_seq)
    ]
    for sensor, flows, is_live in durable.decoder.decode_messages(messages, 1.0, True):
        durable.push_flows(flows, sensor, is_live)


def find_anomaly_id(durable: DurablePipeline, device: str) -> str:
    """Return the id of the open anomaly incident of `device`."""
    alerts = [json.loads(message.payload) for message in durable.database.read_outbox()]
    return [alert["id"] for alert in alerts if (alert["class"], alert["device"]) == ("anomaly", device)][-1]


def write_snapshot(durable: DurablePipeline, traffic: FlowBatch) -> None:
    """Process `traffic` up to SNAPSHOT_SECONDS with mutes, an accept and four sensors, then snapshot."""
    durable.push_flows(select_flows(traffic, 0, 3900), "main")
    durable.push_flows(make_periodic_flows(21, range(3700, 3900, 10)), "stopped")
    durable.apply_command(
        commands.MuteCommand(
            reason="in the snapshot",
            seconds=86_400,
            issued=START_TIMESTAMP + 3900,
            device="192.168.7.23",
            class_="anomaly",
            peer="203.0.23.0/24",
        )
    )
    durable.apply_command(commands.AcceptCommand(alert=find_anomaly_id(durable, "192.168.7.21")))
    durable.apply_command(
        commands.MuteCommand(reason="undone", seconds=7200, alert=find_anomaly_id(durable, "192.168.7.25"))
    )
    for start_seconds in range(3900, SNAPSHOT_SECONDS, 100):
        durable.push_flows(select_flows(traffic, start_seconds, start_seconds + 100), "main")
    durable.push_flows(make_periodic_flows(21, range(-9000, -8994)), "wrong-clock")
    durable.push_flows(make_periodic_flows(21, range(-20_000, -19_998)), "wrong-clock")
    ingest_messages(durable, SNAPSHOT_SECONDS - 1, first_seq=7)
    durable.pipeline.rejections.record_rejection("rejected by the pipeline", count=4)
    durable.pipeline._incident_tracker.evicted_count = 2
    durable.counters.flows_shed = 11
    durable.counters.alerts_published = 12
    durable.counters.alerts_dropped = 13
    durable.commit_pending()


def write_journal(durable: DurablePipeline, traffic: FlowBatch) -> None:
    """Append every entry type and every command type to the journal."""
    flows = select_flows(traffic, SNAPSHOT_SECONDS, CRASH_SECONDS)
    flows = flows.with_column("stats.ttl", np.full(len(flows), 64.0))
    durable.push_flows(flows.with_column("head", np.full(len(flows), b"\x45\x00", object)), "main")
    durable.advance_time(2.5)
    durable.begin_recording("hall", START_TIMESTAMP + 100.0)
    durable.push_flows(make_periodic_flows(21, range(100, 103)), "hall", False)
    ingest_messages(durable, 104, first_seq=20)
    durable.commit_pending()
    for command in (
        commands.MuteCommand(
            reason="in the journal", seconds=600, issued=1.5, class_="scan", peer="a.example"
        ),
        commands.MuteCommand(reason="by alert", seconds=900, alert=find_anomaly_id(durable, "192.168.7.24")),
        commands.ListMutesCommand(),
        commands.UnmuteCommand(mute="m2"),
        commands.AcceptCommand(alert=find_anomaly_id(durable, "192.168.7.25")),  # ended before the snapshot
        commands.ReviewCommand(device="camera"),
        commands.RelearnCommand(device="192.168.7.22"),
    ):
        durable.apply_command(command)


def write_state(directory: Path, bundle: Bundle, traffic: FlowBatch, *, ends_with_tick: bool) -> None:
    """Write `directory`/state with `bundle` deployed, and the results of recovering from it.

    A tick closes the open window, so a snapshot has either flows in that window or a ticked clock.
    """
    state_directory = directory / "state"
    (state_directory / "bundles").mkdir(parents=True)
    SiteLock(SETTINGS, state_directory)
    bundle.write_file(directory / "upload.zip")
    BundleRegistry(state_directory, str(STARTER_PATH)).add_bundle(directory / "upload.zip", bundle.version)
    with open_stopped_gateway(SETTINGS, state_directory) as durable:
        write_snapshot(durable, traffic)
        if ends_with_tick:
            durable.advance_time(0.75)
            durable.commit_pending()
        durable.commit_pending(snapshot=True)
        write_journal(durable, traffic)
    copy_directory = shutil.copytree(state_directory, directory / "copy")
    with open_stopped_gateway(SETTINGS, copy_directory) as durable:
        durable.commit_pending(snapshot=True)
        alerts = durable.pipeline.push_flows(select_flows(traffic, CRASH_SECONDS, END_SECONDS), "main")
        alerts += durable.pipeline.finish_stream()
    (directory / "alerts.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(alerts))
    (copy_directory / "state.db").rename(directory / "recovered.db")
    shutil.rmtree(copy_directory)


def write_manifests(directory: Path, template: Bundle) -> None:
    """Write bundles with no model files whose manifests have a non-default value in every field."""
    stages = template.manifest.stages
    variant = ModelVariant(target="onnx", precision="int8", stages=stages[:1], float_layers=("output",))
    graphs = {"endpoints": EndpointGraph(neighbours=5, nodes="address"), "none": NoGraph(head=False)}
    for name, graph in graphs.items():
        spec = replace(
            template.spec,
            graph=graph,
            window=WindowSettings(seconds=2.5, max_flows=300),
            scaling=replace(template.spec.scaling, clip=(-3.0, 4.0), log=False),
            groups={"dos": ("syn-flood", "udp-flood")},
            isolated_flows=True,
            calibration=(1.25, -0.5),
        )
        manifest = replace(template.manifest, model=spec, variant=variant, fields=("stats.ttl",))
        Bundle.from_files(manifest, {"notes.txt": b"no model"}, name).write_file(directory / f"{name}.zip")


def write_follower_state(directory: Path) -> None:
    """Write the state of a follower that has a pending batch, DNS names and unpaired flows."""
    directory.mkdir()
    with chdir(directory):  # the checkpoint holds the log's path as given
        log_path = Path("meter.log")
        log_path.write_bytes(make_meter_events(100) + make_meter_events(200))
        follower = LogFollower([log_path], ReadOptions(), Path("checkpoint.json"))
        follower.read_next_batch(5)
        follower.close()
        log_path.unlink()


def write_files(directory: Path) -> None:
    """Write the archive's files into `directory`."""
    traffic, starter = make_traffic(), Bundle.read_file()
    with zipfile.ZipFile(Path(__file__).with_name("format-1.zip")) as first_archive:
        similarity_path = Path(first_archive.extract("bundle.zip", directory))
    similarity_bundle = Bundle.read_file(similarity_path)
    similarity_path.unlink()
    write_state(directory / "devices", starter, traffic, ends_with_tick=False)
    write_state(directory / "similarity", similarity_bundle, traffic, ends_with_tick=True)
    (directory / "continuation.jsonl").write_bytes(
        encode_json_lines(select_flows(traffic, CRASH_SECONDS, END_SECONDS))
    )
    baseline = learn_baseline(Pipeline(starter, SETTINGS), [traffic])
    (directory / "baseline.json").write_bytes(msgspec.json.encode(baseline))
    write_manifests(directory / "bundles", starter)
    write_follower_state(directory / "follower")


def write_archive(output_path: Path) -> None:
    """Write the archive to `output_path`, which must not exist."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_files(directory)
        with zipfile.ZipFile(output_path, "x", zipfile.ZIP_LZMA) as archive:
            for path in sorted(filter(Path.is_file, directory.rglob("*"))):
                archive.write(path, path.relative_to(directory))


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]))
