"""Tests the per-flow and context features."""

import math

import pytest

from edgeward.features.extractor import FEATURE_NAMES
from support.flows import make_feature_batch, make_flows


def extract_last_features(*changes, **limits):
    return dict(
        zip(
            FEATURE_NAMES,
            make_feature_batch(make_flows(*changes), **limits).features[-1].tolist(),
            strict=True,
        )
    )


def test_per_flow_features_come_from_record():
    features = extract_last_features({"duration": 1.5, "dst_pkts": 2, "dst_bytes": 100})
    expected = {"duration_ms": 1500, "src_packet_size": 60, "dst_packet_size": 50, "unanswered": 0, "tcp": 1}
    expected |= {"dst_port": 23, "port_login": 1, "port_web": 0, "src_home": 1, "dst_home": 0}
    assert expected.items() <= features.items()


def test_fan_out_counts_each_peer_once():
    features = extract_last_features(
        *({"dst_ip": f"10.0.0.{n % 5}", "dst_port": n % 10, "dst_pkts": n % 2} for n in range(20))
    )
    expected = {"src_flows": 20, "src_peers": 5, "src_services": 10, "src_unanswered": 0.5, "src_sent": 3600}
    expected |= {"dst_flows": 4, "dst_peers": 1, "pair_flows": 4, "pair_services": 2, "service_flows": 2}
    assert {name: features[f"{name}_minutes"] for name in expected} == expected


def test_counts_decay_over_each_horizon():
    features = extract_last_features({"ts": 0}, {"ts": 10})
    assert features["src_flows_seconds"] == pytest.approx(1 + math.exp(-1))
    assert features["src_flows_hours"] == pytest.approx(1 + math.exp(-10 / 7200))
    assert features["src_peers_seconds"] == pytest.approx(1)


def test_gap_jitter_separates_periodic_from_irregular_flows():
    regular = extract_last_features(*({"ts": 30 * n} for n in range(30)))
    irregular = extract_last_features(*({"ts": 30 * n + 25 * (n % 2)} for n in range(30)))
    assert regular["service_gap_ms"] == pytest.approx(30_000)
    assert regular["service_gap_jitter"] < 0.01 < 0.4 < irregular["service_gap_jitter"]


@pytest.mark.parametrize("spoofed_prefix", ["198.18", "10.9"])
def test_spoofed_flood_does_not_evict_known_device(spoofed_prefix):
    flood = (
        {"ts": 110, "src_ip": f"{spoofed_prefix}.{n // 200}.{n % 200}", "dst_ip": "10.0.0.1"}
        for n in range(20_000)
    )
    features = extract_last_features({"ts": 0}, {"ts": 100}, *flood, {"ts": 111}, devices=64, pairs=64)
    assert features["src_flows_hours"] == pytest.approx(3, abs=0.05)


def test_continuation_record_adds_bytes_but_no_flow():
    reports = [
        {"ts": 30 * n + age, "age": age, "dst_pkts": int(age == 0)} for n in range(20) for age in (0, 9)
    ]
    features = extract_last_features(*reports)
    assert (features["continued"], features["unanswered"], features["src_unanswered_hours"]) == (1, 0, 0)
    assert features["src_flows_hours"] == pytest.approx(20, rel=0.05)
    assert features["src_sent_hours"] == pytest.approx(40 * 180, rel=0.05)
    assert features["service_gap_ms"] == pytest.approx(30_000)
