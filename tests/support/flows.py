"""Builds small flow batches from overrides of one base record."""

import msgspec

from edgeward.config.settings import LimitSettings, Settings
from edgeward.features.pipeline import FeaturePipeline
from edgeward.features.windows import WindowSettings
from edgeward.records.conversion import build_flow_batch
from edgeward.records.flow_record import FlowRecord
from edgeward.records.rejections import RejectionCounter

BASE_RECORD = {
    "ts": 1700000000.25,
    "duration": 0.0,
    "src_ip": "192.168.1.20",
    "src_port": 41040,
    "dst_ip": "203.0.113.9",
    "dst_port": 23,
    "proto": 6,
    "src_pkts": 3,
    "dst_pkts": 0,
    "src_bytes": 180,
    "dst_bytes": 0,
}
FULL_RECORD = BASE_RECORD | {  # with every optional field
    "src_ip": "fe80::1",
    "age": 31.5,
    "src_flags": 2,
    "dst_flags": 0,
    "src_mac": "aa:bb:cc:00:11:22",
    "dst_mac": "00:00:5e:00:53:01",
    "service": "telnet",
    "dst_name": "example.org",
    "stats": {"ttl": 64.0},
    "head": "AAEC",
    "label": "scan",
}


def make_flows(*overrides):
    """Return one flow for each of `overrides`, a dict of the fields that differ from BASE_RECORD."""
    return build_flow_batch(
        [msgspec.convert(BASE_RECORD | fields, FlowRecord) for fields in overrides], RejectionCounter()
    )


def make_feature_batch(flows, **limits):
    """Return the features of all `flows` as one batch, with the default one-second windows."""
    pipeline = FeaturePipeline(Settings(limits=LimitSettings(**limits)), WindowSettings(), len(flows))
    pipeline.window_assembler.add_flows(flows, "test")
    (batch,) = pipeline.extract_batches(flush=True)
    return batch
