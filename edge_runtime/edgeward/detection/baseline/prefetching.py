"""Prefetches the table rows that the next flows will need. It modifies no table.

A large site's profile entries do not fit in the CPU cache. Without prefetching, each flow would wait for its
own cache misses in turn.
"""

import numpy as np

from edgeward.detection.baseline.matching import match_profile_entry
from edgeward.detection.baseline.tables import BaselineTable, Row
from edgeward.jit.compiler import force_inline, kernel, prefetch_rows
from edgeward.jit.probing_table import find_key
from edgeward.records.address_roles import HOME

PREFETCH_FLOW_COUNT = 32


@kernel
def prefetch_profile_rows(
    aliases: BaselineTable,
    devices: BaselineTable,
    entries: BaselineTable,
    flows: np.ndarray,
    roles: np.ndarray,
    address_keys: np.ndarray,
    domain_keys: np.ndarray,
    scratch: Row,
    start_index: int,
) -> None:
    """Prefetch for PREFETCH_FLOW_COUNT flows from `start_index`. The assessment `scratch` is overwritten."""
    for index in range(start_index, min(start_index + PREFETCH_FLOW_COUNT, len(flows))):
        src_slot = (
            _prefetch_device(aliases, devices, address_keys[0, index]) if roles[0, index] == HOME else -1
        )
        dst_slot = (
            _prefetch_device(aliases, devices, address_keys[1, index]) if roles[1, index] == HOME else -1
        )
        flow, domain_key = flows[index], domain_keys[index]
        _, entry_slot = match_profile_entry(
            devices, entries, flow, roles, address_keys, index, src_slot, dst_slot, domain_key, scratch
        )
        if entry_slot >= 0:
            prefetch_rows(entries.rows, entry_slot, 1)
            prefetch_rows(entries.slots.access_times, entry_slot, 1)


@force_inline
@kernel
def _prefetch_device(aliases: BaselineTable, devices: BaselineTable, address_key: np.uint64) -> int:
    """Prefetch the rows of the device at `address_key`. Return its slot, or -1."""
    alias_slot = find_key(aliases.slots, address_key)
    if alias_slot < 0:
        return -1
    device_slot = find_key(devices.slots, aliases.rows[alias_slot].device_id)
    prefetch_rows(aliases.slots.access_times, alias_slot, 1)
    prefetch_rows(devices.rows, max(device_slot, 0), 1)
    prefetch_rows(devices.slots.access_times, max(device_slot, 0), 1)
    return device_slot
