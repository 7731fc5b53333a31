"""The traffic that the benchmarks share. No model was trained or tuned on the simulated workloads."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.public_data import get_data_directory
from edgeward.inputs.readers.sources import InputSource, read_in_time_order
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.rejections import RejectionCounter
from edgeward.simulator.simulation import simulate_traffic
from support.loads import make_scan, make_spoofed_flood

PUBLIC_LOG_PATTERNS = ("iot23/*.gz", "ctu_mixed/*.gz")


def simulate_home(duration_seconds: int = 86_400) -> FlowBatch:
    """Return the flows of a site with 12 devices."""
    return simulate_traffic(99, device_count=12, duration_seconds=duration_seconds)


def simulate_plant(device_count: int = 2000, duration_seconds: int = 1200) -> FlowBatch:
    """Return the flows of a site with `device_count` devices."""
    return simulate_traffic(99, device_count=device_count, duration_seconds=duration_seconds)


def simulate_scan(flow_count: int = 300_000) -> FlowBatch:
    """Return one device's scan of `flow_count` addresses, at 5,000 flows per second."""
    return make_scan(0, flow_count / 5000, flow_count)


def simulate_spoofed_flood() -> FlowBatch:
    """Return a SYN flood of one million flows, each from a different address."""
    return make_spoofed_flood(0, 1_000_000)


def read_public_logs() -> FlowBatch:
    """Return the flows of the IoT-23 and CTU logs, in time order."""
    directory = get_data_directory()
    paths = [path for pattern in PUBLIC_LOG_PATTERNS for path in sorted(directory.glob(pattern))]
    sources = [InputSource(path) for path in paths]
    return FlowBatch.concatenate_batches(list(read_in_time_order(sources, RejectionCounter())))


def repeat_flows(flows: FlowBatch, copy_count: int) -> FlowBatch:
    """Return `copy_count` copies of `flows`, with timestamps shifted so that each follows the previous."""
    repeated = FlowBatch.concatenate_batches([flows] * copy_count)
    repeated.rows["ts"] += np.arange(copy_count).repeat(len(flows)) * (np.ptp(flows.end_times) + 1)
    return repeated


WORKLOADS: dict[str, Callable[[], FlowBatch]] = {
    "a quiet home, simulated": simulate_home,
    "a 2,000-device plant, simulated": simulate_plant,
    "a scan, simulated": simulate_scan,
    "a spoofed flood, simulated": simulate_spoofed_flood,
    "IoT-23 and CTU logs, real": read_public_logs,
}
LARGE_WORKLOADS: dict[str, Callable[[], FlowBatch]] = {  # about a million flows each, like the flood
    "the home's week": partial(simulate_home, duration_seconds=7 * 86_400),
    "the plant's hour": partial(simulate_plant, duration_seconds=3600),
    "a longer scan": partial(simulate_scan, flow_count=1_000_000),
    "the real logs, 16 times over": lambda: repeat_flows(read_public_logs(), 16),
}
