"""Simulates how different flow meters report the same conversations."""

from dataclasses import dataclass

import numpy as np

from edgeward.records.flow_batch import FlowBatch
from edgeward.simulator.site import SimulatedSite, swap_endpoints

_HIGH_PACKET_RATE = 100  # per second; above it, a meter keeps reporting at its first report's interval
_INITIAL_PACKET_COUNT = 6  # in each direction, sent at once when a conversation starts
_LOCAL_MAC_PREFIX = 0x02 << 40  # a locally administered address


@dataclass(frozen=True)
class SimulatedMeter:
    """The reporting behaviour of one type of flow meter."""

    interval_seconds: float  # between reports of an open conversation
    first_report_seconds: float = 0  # 0 means `interval_seconds`, and that later reports have no `age`
    reversal_probability: float = 0  # that a later report has the client and the server swapped
    reports_identities: bool = False  # DNS names and MAC addresses

    def report_flows(self, conversations: FlowBatch, site: SimulatedSite) -> FlowBatch:
        """Return the flow records that this meter reports for the complete `conversations`."""
        flows, is_later_report = self._split_conversations(conversations)
        swap_endpoints(
            flows.rows, is_later_report & (site.rng.random(len(flows)) < self.reversal_probability)
        )
        if self.reports_identities:
            _add_identities(flows, site)
        return flows

    def _split_conversations(self, conversations: FlowBatch) -> tuple[FlowBatch, np.ndarray]:
        """Return the reports of `conversations`, and a mask of those that are not a conversation's first."""
        durations = conversations.rows["duration"]
        packets = np.maximum(conversations.rows["src_pkts"], conversations.rows["dst_pkts"])
        first_seconds = self.first_report_seconds or self.interval_seconds
        intervals = np.where(packets > _HIGH_PACKET_RATE * durations, first_seconds, self.interval_seconds)
        interval_counts = np.ceil(np.maximum(durations - first_seconds, 0) / intervals)
        later_counts = np.minimum(interval_counts, packets // 2).astype(int)  # a report needs a packet or two

        # From here, each array has one element per report.
        parents = np.repeat(np.arange(len(conversations)), later_counts + 1)  # index of the conversation
        report_indices = np.arange(len(parents)) - np.searchsorted(parents, parents)
        is_sparse = (later_counts < interval_counts)[parents]
        flows, durations, later_counts = conversations[parents], durations[parents], later_counts[parents]
        rows, divisors, is_later = flows.rows, np.maximum(later_counts, 1), report_indices > 0

        first_fractions = np.where(later_counts > 0, first_seconds / np.maximum(durations, first_seconds), 1)
        for side in ("src", "dst"):
            totals = rows[f"{side}_pkts"].copy()
            first_packets = np.maximum(
                np.ceil(totals * first_fractions), np.minimum(np.ceil(totals / 2), _INITIAL_PACKET_COUNT)
            )
            cumulative, previous_cumulative = (
                np.floor(first_packets + (totals - first_packets) * indices / divisors)
                for indices in (report_indices, report_indices - 1)
            )
            rows[f"{side}_pkts"] = np.where(is_later, cumulative - previous_cumulative, first_packets)
            rows[f"{side}_bytes"] = rows[f"{side}_bytes"] * (rows[f"{side}_pkts"] / np.maximum(totals, 1))
        spans = np.where(is_later, (durations - first_seconds) / divisors, durations * first_fractions)
        is_short = (later_counts > 0) & (is_sparse | (rows["src_pkts"] + rows["dst_pkts"] < 4))
        rows["duration"] = np.where(is_short, 0.05 * (rows["dst_pkts"] > 0), spans).round(6)
        ages = (
            np.where(is_later, first_seconds + spans * report_indices - rows["duration"], 0).clip(0).round(6)
        )
        rows["ts"] += ages
        rows["age"] = ages if self.first_report_seconds else 0
        is_reported = ~is_later | (rows["src_pkts"] + rows["dst_pkts"] > 0)
        return flows[is_reported], is_later[is_reported]


_EDGEWARD_METER = SimulatedMeter(30, first_report_seconds=1, reports_identities=True)
METERS = (
    *(_EDGEWARD_METER,) * 4,
    SimulatedMeter(1e9),  # Zeek and Suricata: one report, at the end
    SimulatedMeter(
        300, reversal_probability=0.3
    ),  # the same, if keep-alives are slower than the idle timeout
    SimulatedMeter(60, reversal_probability=0.1),  # NetFlow and IPFIX exporters
    SimulatedMeter(120),  # CICFlowMeter
)


def _add_identities(flows: FlowBatch, site: SimulatedSite) -> None:
    """Set the MAC addresses and `dst_name` of `flows`, in place. Remote hosts have the router's MAC."""
    rows = flows.rows
    src_ips, dst_ips = (
        rows[f"{side}_ip"][:, 12:].copy().view(">u4")[:, 0].astype(np.int64) for side in ("src", "dst")
    )
    for side, ips in (("src", src_ips), ("dst", dst_ips)):
        rows[f"{side}_mac"] = _LOCAL_MAC_PREFIX + np.where(ips >> 16 == site.network >> 16, ips, site.router)
    unique_ips, inverse = np.unique(dst_ips, return_inverse=True)
    flows.extra["dst_name"] = np.array([site.get_dns_name(ip) for ip in unique_ips.tolist()], object)[inverse]
