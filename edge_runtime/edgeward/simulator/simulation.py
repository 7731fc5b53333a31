"""Combines device traffic, benign events and attacks into one labelled recording."""

from itertools import cycle, islice

import numpy as np

from edgeward.records.flow_batch import FlowBatch
from edgeward.schemas.traffic_classes import BENIGN
from edgeward.simulator.attacks import ATTACKS
from edgeward.simulator.benign_events import generate_benign_events
from edgeward.simulator.device_traffic import generate_device_traffic
from edgeward.simulator.meters import METERS
from edgeward.simulator.site import SimulatedSite

DEFAULT_START_TIME = 1_767_225_600.0  # 2026-01-01


def simulate_traffic(
    seed: int,
    *,
    device_count: int = 40,
    duration_seconds: float = 3600,
    attack_count: int = 5,
    start_time: float = DEFAULT_START_TIME,
) -> FlowBatch:
    """Return labelled flows in order of end time, as a randomly chosen type of meter reports them.

    The `attack_count` attacks cycle through ATTACKS. `start_time` is in epoch seconds.
    """
    site = SimulatedSite(np.random.default_rng(seed), device_count, duration_seconds)
    meter = site.draw_choice(*METERS)
    benign_flows = FlowBatch.concatenate_batches(
        [*generate_device_traffic(site), *generate_benign_events(site)]
    )
    batches = [benign_flows.with_label(BENIGN)]
    for label, generate_attack in islice(cycle(ATTACKS), attack_count):
        batches.append(generate_attack(site, site.rng.uniform(0.1, 0.7) * duration_seconds).with_label(label))
    flows = meter.report_flows(FlowBatch.concatenate_batches(batches), site)
    flows = flows[flows.end_times < duration_seconds]
    flows.rows["ts"] = (flows.rows["ts"] + start_time).round(6)
    return flows.sort_by_end_time()
