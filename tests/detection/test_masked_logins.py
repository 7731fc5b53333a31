"""A scan or a flood does not hide the brute force that follows it. These tests use the starter model."""

import numpy as np
import pytest

from edgeward.config.settings import Settings
from edgeward.detection.incidents.masked_logins import MAX_SCANNERS
from edgeward.detection.pipeline import Pipeline
from edgeward.gateway.persistence.snapshot import create_snapshot, restore_snapshot
from support.flows import make_flows
from support.sites import START_TIME, STARTER_BUNDLE, PipelineHarness

ATTACKER, VICTIM = "10.1.0.99", "10.1.0.41"
PROBE = {"src_ip": ATTACKER, "dst_ip": VICTIM, "src_pkts": 1, "src_bytes": 60}
SESSION = PROBE | {"duration": 1.5, "src_pkts": 12, "dst_pkts": 11, "src_bytes": 2300, "dst_bytes": 1600}
PRECEDING_ATTACKS = {
    "port scan": [PROBE | {"dst_port": 1 + n} for n in range(600)],
    "short port scan": [PROBE | {"dst_port": 1 + n} for n in range(100)],
    "refused port scan": [PROBE | {"dst_port": 1 + n, "dst_pkts": 1, "dst_bytes": 40} for n in range(600)],
    "host scan": [PROBE | {"dst_port": 22, "dst_ip": f"10.1.{n // 200}.{1 + n % 200}"} for n in range(600)],
    "flood": [PROBE | {"dst_port": 80}] * 1500,
}


def schedule_flows(flows, start_seconds, rate):
    return [
        flow | {"ts": START_TIME + start_seconds + n / rate, "src_port": 30_000 + n}
        for n, flow in enumerate(flows)
    ]


def find_brute_force(pipeline, flows, batch_size=10_000):
    """Return the `end` alerts of class `brute-force` for `flows`, which are pushed `batch_size` at a time."""
    batch, alerts = make_flows(*flows).sort_by_end_time(), []
    for start in range(0, len(batch), batch_size):
        alerts += pipeline.push_flows(batch[start : start + batch_size], "a")
    alerts += pipeline.finish_stream()
    return [alert for alert in alerts if (alert.class_, alert.state) == ("brute-force", "end")]


@pytest.mark.parametrize(
    ("attack_name", "port", "rate"),
    [
        *((name, 22, 1) for name in PRECEDING_ATTACKS),
        *(("port scan", port, rate) for port, rate in ((23, 0.4), (3306, 4), (80, 8))),
    ],
)
def test_brute_force_after_another_attack_is_reported(attack_name, port, rate):
    flows = schedule_flows(PRECEDING_ATTACKS[attack_name], 0, 50)
    flows += schedule_flows([SESSION | {"dst_port": port}] * 240, 120, rate)
    (alert,) = find_brute_force(Pipeline(STARTER_BUNDLE, Settings()), flows)
    assert (alert.source, alert.target, alert.severity) == (ATTACKER, VICTIM, "high")


@pytest.mark.parametrize(
    ("changes", "count", "rate"),
    [
        ({"dst_port": 22}, 10, 1),  # an administrator's logins
        ({"dst_port": 22}, 200, 0.1),  # a monitor
        ({"dst_port": 502}, 600, 1),  # polling
        ({"dst_port": 80}, 40, 20),  # one web page
    ],
)
def test_ordinary_sessions_after_scan_are_not_brute_force(changes, count, rate):
    flows = schedule_flows(PRECEDING_ATTACKS["port scan"], 0, 50)
    flows += schedule_flows([SESSION | changes] * count, 120, rate)
    assert find_brute_force(Pipeline(STARTER_BUNDLE, Settings()), flows) == []


def test_result_is_independent_of_batching_and_restart():
    scan = schedule_flows(PRECEDING_ATTACKS["port scan"], 0, 50)
    logins = schedule_flows([SESSION | {"dst_port": 22}] * 100, 3600, 1)
    original, restored = Pipeline(STARTER_BUNDLE, Settings()), Pipeline(STARTER_BUNDLE, Settings())
    find_brute_force(original, scan)
    restore_snapshot(restored.get_stateful_components(), create_snapshot(original.get_stateful_components()))
    assert find_brute_force(restored, logins, 7) == find_brute_force(original, logins) != []


@pytest.mark.parametrize("multiple", [1, 2, 10])
def test_spoofed_sources_do_not_evict_scanner(multiple):
    site = PipelineHarness()
    site.push_flows(schedule_flows([PROBE | {"label": "scan"}] * 30, 0, 50))
    spoofed_probe = PROBE | {
        "ts": START_TIME + 10,
        "src_ip": "11.0.0.0",
        "dst_ip": "10.1.0.7",
        "label": "dos",
    }
    flood = make_flows(spoofed_probe)[np.zeros(multiple * MAX_SCANNERS, int)]
    flood.rows["src_ip"][:, 13:] = np.random.default_rng(0).integers(0, 256, (len(flood), 3))
    site.push_flows(flood)
    assert find_brute_force(site.pipeline, schedule_flows([SESSION | {"dst_port": 22}] * 100, 120, 1))
    assert "scanners" not in site.pipeline.limit_counter.counts
