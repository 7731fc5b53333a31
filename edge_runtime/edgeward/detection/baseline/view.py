"""Read-only queries on a baseline, for the web page, the stats and the command line."""

from typing import NamedTuple

import numpy as np

from edgeward.detection.baseline import summaries
from edgeward.detection.baseline.site_baseline import SiteBaseline
from edgeward.detection.baseline.tables import INBOUND_FLAG, BaselineTable, PeerKind


class DeviceColumns(NamedTuple):
    """The known devices, one row each, sorted by `ids`."""

    ids: np.ndarray
    addresses: np.ndarray  # [devices, 16] packed IP addresses
    macs: np.ndarray
    is_silent: np.ndarray


class EntryColumns(NamedTuple):
    """Profile entries and candidate entries, one row each."""

    device_ids: np.ndarray
    peer_ids: np.ndarray
    peer_kinds: np.ndarray
    services: np.ndarray
    flow_counts: np.ndarray
    peer_addresses: np.ndarray  # [entries, 16] packed IP addresses
    idle_seconds: np.ndarray  # negative for an accepted entry, whose use is not recorded


class BaselineView:
    """Answers queries about `baseline` with copies of its data. No method changes the baseline."""

    def __init__(self, baseline: SiteBaseline) -> None:
        self._baseline = baseline

    @property
    def observed_seconds(self) -> float:
        """The seconds of traffic that the baseline has observed."""
        return float(self._baseline.site["observed_seconds"])

    def get_learning_progress(self) -> summaries.LearningProgress:
        """Return how much of the learning period has passed, and the device counts."""
        return summaries.get_learning_progress(self._baseline)

    def get_device_profiles(self, device: str | None = None) -> list[summaries.DeviceProfile]:
        """Return the profile of `device` (an IP or MAC address), or of every device if it is None.

        Raise InputError if `device` is unknown.
        """
        return summaries.get_device_profiles(self._baseline, device)

    def get_device_columns(self) -> DeviceColumns:
        """Return the id, addresses and silence flag of every known device."""
        table = self._baseline.tables.devices
        slots = np.flatnonzero(table.slots.keys)
        slots = slots[np.argsort(table.slots.keys[slots])]
        rows = table.rows
        return DeviceColumns(
            table.slots.keys[slots], rows["address"][slots], rows["mac"][slots], rows["is_silent"][slots]
        )

    def get_link_identities(self) -> tuple[np.ndarray, list[int], int]:
        """Return the devices' addresses, the MAC addresses of internet clients, and the router's."""
        aliases, _, entries, _ = self._baseline.tables
        rows = entries.rows[entries.slots.keys != 0]
        is_outbound = np.isin(rows["peer_kind"], (PeerKind.NAMED, PeerKind.UNNAMED)) & (
            rows["service"] < INBOUND_FLAG
        )
        ids, addresses, macs, _ = self.get_device_columns()
        shared_ids = aliases.rows["device_id"][(aliases.slots.keys != 0) & aliases.rows["is_shared"]]
        is_client = np.isin(ids, rows["device_id"][is_outbound]) & ~np.isin(ids, shared_ids) & (macs != 0)
        return addresses, macs[is_client].tolist(), int(self._baseline.site["router_mac"])

    def find_client_ids(self, device: str) -> np.ndarray:
        """Return the owner's id of each profile entry that connects to `device`, busiest entry first.

        An id appears once for each service. Raise InputError if `device` is unknown.
        """
        devices, entries = self._baseline.tables.devices, self._baseline.tables.entries
        server_id = devices.slots.keys[summaries.find_device_slot(self._baseline, device)]
        rows = entries.rows[(entries.slots.keys != 0) & (entries.rows["peer_id"] == server_id)]
        rows = rows[(rows["peer_kind"] == PeerKind.LOCAL) & (rows["service"] < INBOUND_FLAG)]
        return rows["device_id"][np.argsort(-rows["flow_count"], kind="stable")]

    def get_recent_entries(self, max_idle_seconds: float) -> EntryColumns:
        """Return the profile and candidate entries with a unicast peer, used within `max_idle_seconds`."""
        tables = self._baseline.tables
        selections = (
            self._select_recent_entries(table, max_idle_seconds)
            for table in (tables.entries, tables.candidates)
        )
        return EntryColumns(*map(np.concatenate, zip(*selections, strict=True)))

    def format_peer(self, peer_kind: int, peer_id: int, packed_address: bytes) -> str:
        """Return an entry's peer as a domain, a network or an IP address."""
        return summaries.format_peer(self._baseline, peer_kind, peer_id, packed_address)

    def _select_recent_entries(self, table: BaselineTable, max_idle_seconds: float) -> EntryColumns:
        slots, rows = np.flatnonzero(table.slots.keys), table.rows
        idle_seconds = self._baseline.site["observed_seconds"] - table.slots.access_times[slots, 1]
        is_recent = (rows["peer_kind"][slots] <= PeerKind.UNNAMED) & (rows["device_id"][slots] != 0)
        is_recent &= idle_seconds < max_idle_seconds
        slots = slots[is_recent]
        return EntryColumns(
            device_ids=rows["device_id"][slots],
            peer_ids=rows["peer_id"][slots],
            peer_kinds=rows["peer_kind"][slots],
            services=rows["service"][slots],
            flow_counts=rows["flow_count"][slots],
            peer_addresses=rows["peer_address"][slots],
            idle_seconds=idle_seconds[is_recent],
        )
