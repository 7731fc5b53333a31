"""Measure a gateway's start-up time and its latency from a closed window to the alert, in wall time."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks import workloads
from benchmarks.gateway import FLOW_TOPIC, encode_envelope, get_cpu_seconds, start_broker
from edgeward.config.settings import Settings
from edgeward.mqtt.connection import BrokerConnection
from edgeward.records.flow_batch import FlowBatch
from edgeward.schemas.topics import STATUS_ONLINE, SiteTopics
from edgeward.simulator.simulation import DEFAULT_START_TIME
from support.flows import BASE_RECORD
from support.loads import make_scan
from support.mqtt import GatewayProcess, Mosquitto

STARTUP_COUNT = 7
STARTUP_TIMEOUT_SECONDS = 600
IDLE_SECONDS = 20
TRAFFIC_SECONDS = 2400
SCAN_INTERVAL_SECONDS = 10
SCAN_FLOW_COUNT = 100
CALIBRATION_INTERVAL_SECONDS = 0.004  # between messages, in the pass that measures their CPU cost
_TOPICS = SiteTopics("default")


class ReplayTimings(NamedTuple):
    """The timings of one pass over the messages. Times are readings of `time.monotonic`."""

    cpu_seconds: float  # of the gateway
    publish_times: list[float]  # by message index
    first_alert_times: dict[str, float]  # by scanner address


def benchmark_startup() -> Iterator[dict[str, object]]:
    """Yield the median times to come online and to import torch_geometric, and the idle CPU load."""
    startup_seconds, import_seconds = [], []
    for _ in range(STARTUP_COUNT):
        start_time = time.monotonic()
        subprocess.run([sys.executable, "-c", "import os, torch_geometric; os._exit(0)"], check=True)
        import_seconds.append(time.monotonic() - start_time)
        with start_broker() as broker:
            connection = _subscribe_to_gateway(broker)
            start_time = time.monotonic()
            with GatewayProcess(broker) as gateway:
                _wait_until_online(connection)
                startup_seconds.append(time.monotonic() - start_time)
                if len(startup_seconds) == STARTUP_COUNT:
                    initial_cpu_seconds = get_cpu_seconds(gateway)
                    time.sleep(IDLE_SECONDS)
                    idle_load = (get_cpu_seconds(gateway) - initial_cpu_seconds) / IDLE_SECONDS
    median_startup_seconds = statistics.median(startup_seconds)
    median_import_seconds = statistics.median(import_seconds)
    yield {
        "warm start to online, s": round(median_startup_seconds, 2),
        "import torch_geometric, s": round(median_import_seconds, 2),
        "ratio": round(median_startup_seconds / median_import_seconds, 2),
        "idle, % of a core": round(100 * idle_load, 2),
    }


def benchmark_alert_latency() -> Iterator[dict[str, object]]:
    """Yield the latency percentiles of scan alerts, with the gateway at half of its capacity.

    Each message holds one second of a plant's flows, so it closes the window of the previous message.
    """
    batches, scan_batch_indices = _simulate_plant_with_scans()
    payloads = [encode_envelope(flows, seq, backlog=False) for seq, flows in enumerate(batches)]
    flow_count = sum(map(len, batches))
    cpu_seconds = _replay_payloads(payloads, CALIBRATION_INTERVAL_SECONDS).cpu_seconds
    timings = _replay_payloads(payloads, 2 * cpu_seconds / len(payloads))
    latencies_ms = [
        1e3 * (timings.first_alert_times[scanner_ip] - timings.publish_times[batch_index + 1])
        for scanner_ip, batch_index in scan_batch_indices.items()
        if scanner_ip in timings.first_alert_times
    ]
    yield {
        "half load, flows/s": int(round(flow_count / cpu_seconds / 2, -3)),
        "alerts": len(latencies_ms),
        "p50 ms": round(float(np.percentile(latencies_ms, 50)), 1),
        "p99 ms": round(float(np.percentile(latencies_ms, 99)), 1),
    }


def _simulate_plant_with_scans() -> tuple[list[FlowBatch], dict[str, int]]:
    """Return one batch for each second of traffic, and the batch index of each scanner's scan."""
    flows = workloads.simulate_plant(2000, TRAFFIC_SECONDS)
    boundaries = np.searchsorted(flows.end_times, DEFAULT_START_TIME + np.arange(TRAFFIC_SECONDS + 1))
    batches = [flows[row_range] for row_range in map(slice, boundaries, boundaries[1:], strict=False)]
    scan_batch_indices = {}
    scan_seconds = range(SCAN_INTERVAL_SECONDS, TRAFFIC_SECONDS - 1, SCAN_INTERVAL_SECONDS)
    for scan_index, second in enumerate(scan_seconds):
        scanner_ip = f"10.200.{scan_index}.1"
        scan_batch_indices[scanner_ip] = second
        scan = make_scan(DEFAULT_START_TIME + second - BASE_RECORD["ts"], 0.5, SCAN_FLOW_COUNT, scanner_ip)
        batches[second] = FlowBatch.concatenate_batches([batches[second], scan]).sort_by_end_time()
    return batches, scan_batch_indices


def _replay_payloads(payloads: list[bytes], interval_seconds: float) -> ReplayTimings:
    """Publish `payloads` to a new gateway, one every `interval_seconds`, and time its scan alerts."""
    publish_times: list[float] = []
    first_alert_times: dict[str, float] = {}
    with start_broker() as broker, GatewayProcess(broker) as gateway:
        connection = _subscribe_to_gateway(broker)
        _wait_until_online(connection)
        initial_cpu_seconds = get_cpu_seconds(gateway)
        start_time = time.monotonic()
        while (now := time.monotonic()) < start_time + interval_seconds * len(payloads) + 1:
            next_index = len(publish_times)
            if next_index < len(payloads) and now >= start_time + interval_seconds * next_index:
                connection.publish_message(FLOW_TOPIC, payloads[next_index])
                publish_times.append(now)
            for message in connection.poll_messages(min(interval_seconds, 0.001)):
                if message.topic.endswith("/scan"):
                    first_alert_times.setdefault(json.loads(message.payload)["source"], time.monotonic())
        return ReplayTimings(get_cpu_seconds(gateway) - initial_cpu_seconds, publish_times, first_alert_times)


def _subscribe_to_gateway(broker: Mosquitto) -> BrokerConnection:
    """Return a connection that receives the gateway's status and alerts."""
    topics = [_TOPICS.status, _TOPICS.get_alert_topic()]
    connection = BrokerConnection(Settings(broker=broker.url), "benchmark", topics)
    connection.wait_until_connected(30)
    return connection


def _wait_until_online(connection: BrokerConnection) -> None:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while not any(message.payload == STATUS_ONLINE for message in connection.poll_messages(0.1)):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the gateway did not come online within {STARTUP_TIMEOUT_SECONDS} s")
