"""The simulated site: its addresses, its random draws, and the generation of flows from templates."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgeward.base.addresses import IPV4_MAPPED_PREFIX
from edgeward.records.flow_batch import FlowBatch
from edgeward.records.protocols import TCP

_HOME_NETWORKS = (0xC0A80000, 0x0A140000, 0xAC100000)  # 192.168, 10.20 and 172.16
_NAMED_NETWORK, _NAMED_NETWORK_SIZE = 0xC6120000, 2**17  # 198.18/15, which is reserved for benchmarking
_UNNAMED_NETWORK = 0x64400000  # 100.64/10, which is not routed either
_MSS = 1400  # TCP maximum segment size, in bytes


@dataclass(frozen=True)
class ConversationTemplate:
    """The typical sizes and duration of one type of conversation."""

    protocol: int
    sent_bytes: float  # payload, from the client
    received_bytes: float
    duration_seconds: float
    reply_probability: float = 1.0
    sigma: float = 0.2  # standard deviation of the logarithms of the sizes and the duration
    packet_count: float = 0  # small packets in each direction, besides those full of payload; 0 is random


class SimulatedSite:
    """A network of devices, with the generator that all random draws use.

    Addresses are IPv4 addresses as integers. Times are seconds from the start of the simulation.
    """

    def __init__(self, rng: np.random.Generator, device_count: int, duration_seconds: float) -> None:
        self.rng, self.duration_seconds = rng, duration_seconds
        self.network = int(rng.choice(_HOME_NETWORKS)) + 256 * int(rng.integers(0, 4))
        self.router, self.server = self.network + 1, self.network + 2
        self.devices = self.get_local_hosts(device_count)
        self.cloud_hosts = self.draw_named_hosts(8 + device_count // 4)

    def get_local_hosts(self, count: int) -> np.ndarray:
        """Return the site's first `count` device addresses, of which each /24 has 200."""
        indices = np.arange(count)
        return self.network + indices // 200 * 256 + indices % 200 + 10

    def draw_named_hosts(self, count: int) -> np.ndarray:
        """Draw `count` remote addresses that have a DNS name."""
        return _NAMED_NETWORK + self.rng.integers(0, _NAMED_NETWORK_SIZE, count)

    def draw_unnamed_hosts(self, count: int) -> np.ndarray:
        """Draw `count` remote addresses that no device has looked up."""
        return _UNNAMED_NETWORK + self.rng.integers(0, 2**22, count)

    def get_dns_name(self, address: int) -> str | None:
        has_name = _NAMED_NETWORK <= address < _NAMED_NETWORK + _NAMED_NETWORK_SIZE
        return f"host{address % 256}.vendor{address // 256 % 16}.example" if has_name else None

    def draw_choice(self, *options: Any) -> Any:
        """Draw one of `options` uniformly. Repeat an option to increase its weight."""
        return options[self.rng.integers(len(options))]

    def draw_device(self) -> int:
        return int(self.rng.choice(self.devices))

    def draw_cloud_host(self) -> int:
        return int(self.rng.choice(self.cloud_hosts))

    def draw_unnamed_host(self) -> int:
        return int(self.draw_unnamed_hosts(1)[0])

    def draw_high_port(self) -> int:
        return int(self.draw_log_uniform(1024, 65535))

    def draw_bool(self, probability: float) -> bool:
        return self.rng.random() < probability

    def draw_log_uniform(self, low: float, high: float) -> float:
        """Draw a number from `low` to `high` whose logarithm is uniformly distributed."""
        return low * (high / low) ** self.rng.random()

    def draw_periodic_times(
        self, period: float, jitter: float, start: float = 0.0, duration: float = np.inf
    ) -> np.ndarray:
        """Draw times about `period` apart, for `duration` from `start`. With `jitter` 1 they are Poisson."""
        stop = min(start + duration, self.duration_seconds)
        count = int(max(stop - start, 0) / period) + 2
        times = start + np.cumsum(period * (1 - jitter + jitter * self.rng.exponential(size=count)))
        times -= period * self.rng.random()
        return times[(times >= start) & (times < stop)]

    def draw_burst_times(self, start: float, rate: float, count: float) -> np.ndarray:
        """Draw about `count` times from `start`, at `rate` per second, singly or in groups."""
        times = self.draw_periodic_times(1 / rate, self.rng.random(), start, count / rate)
        group_size = self.draw_choice(1, 1, 1, 4, 16)
        group_times = times[np.arange(len(times)) // group_size * group_size]
        return group_times + self.rng.random(len(times)) / rate / 10

    def generate_flows(
        self,
        times: np.ndarray,
        src_ip: ArrayLike,
        dst_ip: ArrayLike,
        dst_port: ArrayLike,
        template: ConversationTemplate,
    ) -> FlowBatch:
        """Generate a complete conversation from `template` at each of `times`. A meter may split it later."""
        rng, count = self.rng, len(times)
        medians = np.array([[template.sent_bytes], [template.received_bytes], [template.duration_seconds]])
        sent_bytes, received_bytes, durations = medians * rng.lognormal(0, template.sigma, (3, count))
        has_reply = rng.random(count) < template.reply_probability
        src_packets, dst_packets = np.ceil(sent_bytes / _MSS), np.ceil(received_bytes / _MSS)
        if template.protocol == TCP:
            header_bytes = self.draw_choice(40, 52)
            if template.sent_bytes:  # handshake, acknowledgements and teardown
                control_packets = np.ceil(template.packet_count) or self.draw_choice(2, 3, 3, 4, 6, 10)
                src_packets, dst_packets = (
                    src_packets + dst_packets // 2 + control_packets + 1,
                    dst_packets + src_packets // 2 + control_packets - self.draw_choice(0, 0, 1),
                )
            else:  # a SYN, and at most an RST or a SYN-ACK
                src_packets, dst_packets = src_packets + (template.packet_count or 1), dst_packets + 1
            is_probe = template.packet_count and not template.sent_bytes
            syn_count = template.packet_count if is_probe else self.draw_choice(1, 1, 2, 3, 5)
            option_bytes = self.draw_choice(0, 4, 8) * syn_count
            src_packets = np.where(has_reply, src_packets, syn_count)
            sent_bytes = np.where(has_reply & (sent_bytes > 0), sent_bytes, option_bytes)
            backoff_seconds = (2 ** (syn_count - 1) - 1) * rng.uniform(1, 1.05, count)
            durations = np.where(has_reply, durations, backoff_seconds)
        else:
            header_bytes, min_packets = 28, max(template.packet_count // 1, 1)
            src_packets, dst_packets = (
                np.maximum(src_packets, min_packets),
                np.maximum(dst_packets, min_packets),
            )
            durations = np.where(has_reply | (src_packets > 1), durations, 0)

        flows = FlowBatch.create_zeroed(count)
        rows = flows.rows
        rows["ts"], rows["duration"], rows["proto"] = times, durations.round(6), template.protocol
        rows["src_ip"], rows["dst_ip"] = _pack_addresses(src_ip, count), _pack_addresses(dst_ip, count)
        rows["src_port"], rows["dst_port"] = rng.integers(32768, 61000, count), dst_port
        rows["src_pkts"], rows["src_bytes"] = src_packets, sent_bytes + src_packets * header_bytes
        rows["dst_pkts"] = dst_packets * has_reply
        rows["dst_bytes"] = (received_bytes + dst_packets * header_bytes) * has_reply
        return flows


def swap_endpoints(rows: np.ndarray, selection: np.ndarray | slice) -> None:
    """Swap client and server in `rows[selection]` in place, as a meter may do by mistake."""
    for field in ("ip", "port", "pkts", "bytes"):
        src, dst = rows[f"src_{field}"], rows[f"dst_{field}"]
        src[selection], dst[selection] = dst[selection].copy(), src[selection].copy()


def _pack_addresses(addresses: ArrayLike, count: int) -> np.ndarray:
    packed = np.empty((count, 16), np.uint8)
    packed[:, :12] = list(IPV4_MAPPED_PREFIX)
    packed[:, 12:] = np.broadcast_to(addresses, count).astype(">u4").view(np.uint8).reshape(-1, 4)
    return packed
