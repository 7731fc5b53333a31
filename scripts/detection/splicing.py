"""Splices a recorded attack into a benign device's traffic."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from edgeward.base.addresses import split_ip_column
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.protocols import TCP

SPLICED_LABEL = "spliced"
_SLOW_INTERVAL_SECONDS = 40 * 60
_MAX_SLOW_FLOW_COUNT = 36  # one day at that interval


class AttackVariant(NamedTuple):
    """One way to splice an attack."""

    description: str
    flows: FlowBatch
    replaced_address: bytes  # the address that becomes the benign device's


def find_busiest_address(flows: FlowBatch) -> bytes:
    """Return the address that is in the most flows. In a capture of one device, that is the device's."""
    return _find_most_common(split_ip_column(flows.rows["src_ip"]) + split_ip_column(flows.rows["dst_ip"]))


def find_attack_endpoints(attack: FlowBatch) -> tuple[bytes | None, bytes, FlowBatch]:
    """Return the attacker's address (None if there are many), the victim's, and the flows between them."""
    first_reports = attack[attack.rows["age"] == 0]
    sources, destinations = (split_ip_column(first_reports.rows[field]) for field in ("src_ip", "dst_ip"))
    (attacker, victim), flow_count = Counter(zip(sources, destinations, strict=True)).most_common(1)[0]
    if flow_count >= len(first_reports) / 2:
        mask = _match_address(attack, attacker, "src") & _match_address(attack, victim, "dst")
        return attacker, victim, attack[mask]
    victim = find_busiest_address(first_reports)
    return None, victim, attack[_match_address(attack, victim, "src") | _match_address(attack, victim, "dst")]


def iterate_attack_variants(attack: FlowBatch) -> Iterator[AttackVariant]:
    """Yield `attack` with the device as its victim, and as its attacker if there is only one."""
    attacker, victim, flows = find_attack_endpoints(attack)
    yield AttackVariant("as the victim", flows, victim)
    if attacker:
        yield AttackVariant("as the attacker", flows, attacker)


def iterate_c2_variants(c2_flows: FlowBatch, device_flows: FlowBatch) -> Iterator[AttackVariant]:
    """Yield command-and-control traffic as recorded, on the device's usual TCP port, and also slowed down."""
    infected_address = _find_most_common(split_ip_column(c2_flows.rows["src_ip"]))
    yield AttackVariant("as recorded", c2_flows, infected_address)

    is_outbound = _match_address(device_flows, find_busiest_address(device_flows), "src")
    tcp_ports = device_flows.rows[is_outbound & (device_flows.rows["proto"] == TCP)]["dst_port"]
    on_usual_port = c2_flows[np.arange(len(c2_flows))]  # indexing with an array makes a copy
    on_usual_port.rows["dst_port"] = np.bincount(tcp_ports).argmax() if len(tcp_ports) else 443
    yield AttackVariant("on the usual port", on_usual_port, infected_address)

    slowed = on_usual_port[np.arange(min(len(on_usual_port), _MAX_SLOW_FLOW_COUNT))]
    slowed.rows["ts"] = np.arange(len(slowed)) * _SLOW_INTERVAL_SECONDS
    yield AttackVariant("on the usual port, and slowed", slowed, infected_address)


def splice_attack(device_flows: FlowBatch, variant: AttackVariant, start_time: float) -> FlowBatch:
    """Return `device_flows` with `variant` inserted at `start_time`, truncated at the end of the attack."""
    device_address = find_busiest_address(device_flows)
    is_outbound = _match_address(device_flows, device_address, "src")
    device_mac = _find_most_common(device_flows.rows["src_mac"][is_outbound].tolist())
    attack = FlowBatch(variant.flows.rows.copy()).with_label(SPLICED_LABEL)
    attack.rows["ts"] += start_time - attack.rows["ts"].min()
    for side in ("src", "dst"):
        is_device = _match_address(attack, variant.replaced_address, side)
        attack.rows[f"{side}_ip"][is_device] = np.frombuffer(device_address, np.uint8)
        attack.rows[f"{side}_mac"] = device_mac * is_device
    background = device_flows[device_flows.end_times <= attack.end_times.max()]
    return FlowBatch.concatenate_batches([background, attack]).sort_by_end_time()


def _match_address(flows: FlowBatch, address: bytes, side: str) -> np.ndarray:
    """Return a mask of the flows that have `address` on `side`, which is "src" or "dst"."""
    return (flows.rows[f"{side}_ip"] == np.frombuffer(address, np.uint8)).all(axis=1)


def _find_most_common(values: list[Any]) -> Any:
    return Counter(values).most_common(1)[0][0]
