"""The details of one flagged flow, which an incident keeps as a sample."""

import math

import msgspec
import numpy as np

from edgeward.features.extractor import FeatureBatch
from edgeward.records.address_roles import HOME

ProfileEntryTuple = tuple[int, int, int, int, int, bytes]  # the fields of a ProfileEntryIdentity


class FlowSample(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """One flow and its assessment by the anomaly detector. Each pair is (source, target)."""

    timestamp: float = msgspec.field(name="ts")
    duration: float = msgspec.field(name="duration")
    source: bytes = msgspec.field(name="source")
    target: bytes = msgspec.field(name="target")
    ports: tuple[int, int] = msgspec.field(name="ports")
    protocol: int = msgspec.field(name="proto")
    packet_counts: tuple[int, int] = msgspec.field(name="packets")
    byte_counts: tuple[int, int] = msgspec.field(name="sizes")
    macs: tuple[int, int] = msgspec.field(name="macs")
    target_name: str | None = msgspec.field(name="name")
    is_source_local: bool = msgspec.field(name="source_at_home")
    # The profile entry that the flow matches or would create, and the address of that entry's device.
    entry: ProfileEntryTuple | None = msgspec.field(name="habit")
    device_address: bytes = msgspec.field(name="owner")
    # That device's peak rate and peak volume, or None while it is learning.
    learned_peaks: tuple[float, float] | None = msgspec.field(name="usual")


def create_flow_sample(
    batch: FeatureBatch, assessments: np.ndarray, detections: np.ndarray, detection_index: int
) -> FlowSample:
    """Return the sample for the flow of `batch` that `detections[detection_index]` refers to."""
    index = detections["flow_index"].item(detection_index)
    is_reversed = detections["is_reversed"].item(detection_index)
    flow, assessment = (
        dict(zip(rows.dtype.names or (), rows.item(index), strict=True))
        for rows in (batch.flows.rows, assessments)
    )
    addresses, macs = (flow["src_ip"].tobytes(), flow["dst_ip"].tobytes()), [flow["src_mac"], flow["dst_mac"]]
    device_side, entry, learned_peaks = assessment["device_side"], None, None
    if assessment["entry_key"]:
        macs[device_side] = assessment["mac"]
        entry = (
            assessment["entry_key"],
            assessment["device_id"],
            assessment["peer_kind"],
            assessment["peer_id"],
            assessment["service"],
            addresses[1 - device_side],
        )
        if not math.isnan(assessment["peak_rate"]):
            learned_peaks = assessment["peak_rate"], assessment["peak_volume"]
    device_address = addresses[device_side]
    if entry and not device_side and assessment["mac"] and assessment["mac"] == assessment["sender_mac"]:
        device_address = assessment["sender_address"].tobytes()  # the flow may use one of its IPv6 addresses
    source, target = ("dst", "src") if is_reversed else ("src", "dst")
    dns_names = batch.flows.extra.get("dst_name")
    return FlowSample(
        timestamp=flow["ts"],
        duration=flow["duration"],
        source=addresses[is_reversed],
        target=addresses[not is_reversed],
        ports=(flow[f"{source}_port"], flow[f"{target}_port"]),
        protocol=flow["proto"],
        packet_counts=(flow[f"{source}_pkts"], flow[f"{target}_pkts"]),
        byte_counts=(flow[f"{source}_bytes"], flow[f"{target}_bytes"]),
        macs=(macs[is_reversed], macs[not is_reversed]),
        target_name=None if dns_names is None or is_reversed else dns_names[index],
        is_source_local=bool(batch.roles[int(is_reversed), index] == HOME),
        entry=entry,
        device_address=device_address,
        learned_peaks=learned_peaks,
    )
