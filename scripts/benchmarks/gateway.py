"""Measure a gateway's throughput on Mosquitto, against a minimal subscriber to the same messages."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from benchmarks import workloads
from edgeward.mqtt.sender import MAX_BATCH_FLOWS
from edgeward.records.conversion import build_flow_records, encode_json_lines
from edgeward.records.flow_batch import FlowBatch
from support.mqtt import GatewayProcess, Mosquitto, SubscriberProcess

FLOW_TOPIC = "edgeward/default/flows/benchmark"
SINGLE_RECORD_COUNT = 60_000  # mosquitto_pub has only 65,535 packet ids for its pending messages
SCALING_SITE_SIZES = ((200, 1200), (200, 12_000), (2000, 1200))  # (device count, duration in seconds)


class GatewayUsage(NamedTuple):
    """The resources that a gateway used to score a workload."""

    cpu_seconds: float
    resident_megabytes: int
    peak_megabytes: int


def benchmark_batches() -> Iterator[dict[str, object]]:
    """Yield one row for each workload, sent in envelopes that the reference subscriber decodes."""
    for name, create_workload in workloads.WORKLOADS.items():
        flows = create_workload()
        yield {"load": name, **_compare_with_subscriber(len(flows), encode_backlog(flows), "decodes")}


def benchmark_single_records() -> Iterator[dict[str, object]]:
    """Yield rows for the home and the plant, sent as single records that the reference subscriber counts."""
    for name in list(workloads.WORKLOADS)[:2]:
        flows = FlowBatch(workloads.WORKLOADS[name]()[:SINGLE_RECORD_COUNT].rows)
        payloads = encode_json_lines(flows).splitlines()
        yield {"load": name, **_compare_with_subscriber(len(flows), payloads, "counts")}


def benchmark_scaling() -> Iterator[dict[str, object]]:
    """Yield the CPU time per flow and the memory, as the flow count and the device count grow tenfold."""
    for device_count, duration_seconds in SCALING_SITE_SIZES:
        flows = workloads.simulate_plant(device_count, duration_seconds)
        usage = _measure_gateway(len(flows), encode_backlog(flows))
        yield {
            "devices": device_count,
            "flows": len(flows),
            "CPU microseconds a flow": round(usage.cpu_seconds / len(flows) * 1e6, 1),
            "resident MB": usage.resident_megabytes,
        }


@contextmanager
def start_broker() -> Iterator[Mosquitto]:
    """Run a broker whose queue holds a whole workload, so that publishers need no rate limit."""
    settings = "allow_anonymous true\nmax_queued_messages 1000000\nset_tcp_nodelay true"
    with tempfile.TemporaryDirectory() as directory, Mosquitto(Path(directory), settings) as broker:
        yield broker


def get_cpu_seconds(gateway: GatewayProcess) -> float:
    """Return the user and system CPU seconds that `gateway` has used since it started."""
    return sum(psutil.Process(gateway.process.pid).cpu_times()[:2])


def encode_envelope(flows: FlowBatch, seq: int, *, backlog: bool) -> bytes:
    """Encode `flows` as one message. Of the extra columns, only `dst_name` is included."""
    records = build_flow_records(FlowBatch(flows.rows, {"dst_name": flows.get_column("dst_name")}))
    return msgspec.json.encode({"sender": "benchmark", "seq": seq, "backlog": backlog, "flows": records})


def encode_backlog(flows: FlowBatch) -> list[bytes]:
    """Split `flows` into envelopes as `send` does for a file. An empty last envelope ends the backlog."""
    payloads = [
        encode_envelope(flows[start_index : start_index + MAX_BATCH_FLOWS], seq, backlog=True)
        for seq, start_index in enumerate(range(0, len(flows), MAX_BATCH_FLOWS))
    ]
    return [*payloads, encode_envelope(flows[:0], len(payloads), backlog=False)]


def _compare_with_subscriber(flow_count: int, payloads: list[bytes], mode: str) -> dict[str, object]:
    """Send `payloads` to a reference subscriber in `mode` and then to a gateway. Return the table cells."""
    subscriber_seconds = _time_subscriber(mode, payloads)
    usage = _measure_gateway(flow_count, payloads)
    return {
        "flows": flow_count,
        "gateway, flows/s": int(round(flow_count / usage.cpu_seconds, -3)),
        f"a subscriber that {mode}": int(round(flow_count / subscriber_seconds, -3)),
        "ratio": round(subscriber_seconds / usage.cpu_seconds, 2),
        "resident MB": usage.resident_megabytes,
        "peak MB": usage.peak_megabytes,
    }


def _measure_gateway(flow_count: int, payloads: list[bytes]) -> GatewayUsage:
    """Send `payloads` to a new gateway, and return its usage once it has scored `flow_count` flows."""
    with start_broker() as broker, SubscriberProcess(broker) as subscriber, GatewayProcess(broker) as gateway:
        subscriber.wait_for_status("online")
        initial_cpu_seconds = get_cpu_seconds(gateway)
        _publish_payloads(broker, payloads)
        subscriber.wait_for_stats(flows_scored=flow_count)
        return GatewayUsage(
            cpu_seconds=get_cpu_seconds(gateway) - initial_cpu_seconds,
            resident_megabytes=gateway.read_memory_megabytes("VmRSS"),
            peak_megabytes=gateway.read_memory_megabytes(),
        )


def _time_subscriber(mode: str, payloads: list[bytes]) -> float:
    """Return the CPU seconds that a reference subscriber in `mode` needs to receive `payloads`."""
    with start_broker() as broker:
        command = [sys.executable, "-m", "benchmarks.subscribers", mode, str(broker.port), str(len(payloads))]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as subscriber:
            assert subscriber.stdout is not None
            subscriber.stdout.readline()  # blocks until it has subscribed
            _publish_payloads(broker, payloads)
            return float(subscriber.stdout.read())


def _publish_payloads(broker: Mosquitto, payloads: list[bytes]) -> None:
    command = ["mosquitto_pub", "-h", "127.0.0.1", "-p", str(broker.port), "-q", "1", "-t", FLOW_TOPIC, "-l"]
    subprocess.run(command, input=b"\n".join(payloads) + b"\n", check=True, timeout=300)
