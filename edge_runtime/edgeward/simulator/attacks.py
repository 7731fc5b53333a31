"""Generates simulated attacks. Each generator returns one attack's conversations, from `start`."""

from collections.abc import Callable

import numpy as np

from edgeward.records.flow_batch import FlowBatch
from edgeward.records.protocols import ICMP, TCP, UDP
from edgeward.simulator.site import ConversationTemplate, SimulatedSite, swap_endpoints

_REFLECTOR_PORTS = (19, 53, 123, 161, 389, 500, 1900, 3702, 11211, 47808)  # UDP services that answer anyone


def _draw_attacker_and_victim(site: SimulatedSite) -> tuple[int, int]:
    """Draw two addresses. Either may be remote, and both appear so at a site that has public addresses."""
    idle_host = site.network + int(site.rng.integers(3, 10))  # has no other traffic
    attacker, victim = site.rng.choice(site.devices, 2, replace=False).tolist()
    return (
        site.draw_choice(attacker, attacker, idle_host, site.draw_unnamed_host(), site.draw_unnamed_host()),
        site.draw_choice(victim, victim, site.server, site.network + 250, site.draw_unnamed_host()),
    )


def generate_scan(site: SimulatedSite, start: float) -> FlowBatch:
    """Generate a scan of many ports on one host, or of one port on many hosts."""
    times = site.draw_burst_times(start, site.draw_log_uniform(1, 3000), site.draw_log_uniform(100, 600))
    source, target = _draw_attacker_and_victim(site)
    reply_probability, attempt_count = site.draw_choice(0, 0, 0.03, 0.3), site.draw_choice(1, 1, 1, 2, 3)
    if site.draw_bool(0.45):  # one host's ports, which may all reply with an RST
        ports = site.rng.permutation(site.draw_choice(1024, 10000, 65535))[: len(times)] + 1
        protocol = site.draw_choice(TCP, TCP, TCP, UDP)
        probe = ConversationTemplate(
            protocol, 0, 0, 0.001, site.draw_choice(reply_probability, 1), packet_count=attempt_count
        )
        return site.generate_flows(times, source, target, ports, probe)
    is_remote = site.draw_bool(0.5)
    hosts = site.draw_unnamed_hosts(len(times)) if is_remote else site.network + 1 + np.arange(len(times))
    port = site.draw_choice(
        22, 23, 23, 80, 443, 445, 502, 1883, 8080, site.draw_high_port(), site.draw_high_port()
    )
    probe = site.draw_choice(
        *[ConversationTemplate(TCP, 0, 0, 0.001, reply_probability, packet_count=attempt_count)] * 5,
        ConversationTemplate(ICMP, 8, 8, 0.001, reply_probability / 2, 0),
        ConversationTemplate(UDP, site.draw_log_uniform(8, 200), 100, 0.01, reply_probability / 4, 0),
    )
    return site.generate_flows(times, source, hosts, port, probe)


def generate_flood(site: SimulatedSite, start: float) -> FlowBatch:
    """Generate a packet, reflection or request flood of many connections."""
    source, target = _draw_attacker_and_victim(site)
    port = site.draw_choice(22, 53, 80, 80, 443, 1883, site.draw_high_port())
    generator = site.draw_choice(
        *[_generate_packet_flood] * 2, _generate_reflection_flood, *[_generate_request_flood] * 2
    )
    return generator(site, start, source, target, port)


def _draw_flood_size(site: SimulatedSite) -> float:
    return site.draw_log_uniform(3000, 12_000) if site.draw_bool(0.04) else site.draw_log_uniform(250, 1000)


def _generate_packet_flood(
    site: SimulatedSite, start: float, source: int, target: int, port: int
) -> FlowBatch:
    times = site.draw_burst_times(start, site.draw_log_uniform(30, 50_000), _draw_flood_size(site))
    sources = site.draw_choice(source, source, site.draw_unnamed_hosts(len(times)))
    duration, reply_probability = site.draw_log_uniform(1e-5, 0.5), site.draw_choice(0, 0, 0.2, 1)
    template = site.draw_choice(
        ConversationTemplate(
            TCP, 0, 0, duration, reply_probability, packet_count=site.draw_choice(1, 1, 2, 4)
        ),
        ConversationTemplate(TCP, 0, 0, 0, 0, packet_count=1),
        ConversationTemplate(UDP, site.draw_log_uniform(10, 20_000), 0, site.draw_log_uniform(1e-4, 3), 0),
    )
    flows = site.generate_flows(times, sources, target, port, template)
    if template.reply_probability == 0 and site.draw_bool(0.25):  # Zeek does not count bad checksums
        flows.rows["src_pkts"] = flows.rows["src_bytes"] = 0
        flows.rows["duration"] *= site.draw_choice(0, 1)
    elif site.draw_bool(0.2):
        flows.rows["src_port"] = site.rng.integers(1, 65536, len(times))
    return flows


def _generate_reflection_flood(
    site: SimulatedSite, start: float, source: int, target: int, port: int
) -> FlowBatch:
    """Generate servers' replies to requests whose source address was spoofed as `target`."""
    times = site.draw_burst_times(start, site.draw_log_uniform(10, 50_000), _draw_flood_size(site))
    server_count = len(times) // site.draw_choice(1, 1, 3) + 1
    servers = site.rng.choice(site.draw_unnamed_hosts(server_count), len(times))
    server_port, reply = site.draw_choice(
        (
            site.draw_choice(*_REFLECTOR_PORTS),
            ConversationTemplate(
                UDP, site.draw_log_uniform(60, 20_000), 0, site.draw_log_uniform(0.001, 5), 0, 0.5
            ),
        ),
        (
            site.draw_choice(*_REFLECTOR_PORTS, site.draw_high_port()),
            ConversationTemplate(UDP, site.draw_log_uniform(60, 1400), 0, 0, 0),
        ),
        (
            site.draw_choice(80, 443, 22),
            ConversationTemplate(TCP, 0, 0, 0, 0, packet_count=site.draw_choice(1, 1, 2)),
        ),
    )
    ports = site.draw_choice(port, site.rng.integers(1024, 65536, len(times)))
    flows = site.generate_flows(times, servers, target, ports, reply)
    flows.rows["src_port"] = server_port
    if site.draw_bool(0.4):  # a meter that infers direction from ports and flags makes `target` the client
        swap_endpoints(flows.rows, slice(None))
    return flows


def _generate_request_flood(
    site: SimulatedSite, start: float, source: int, target: int, port: int
) -> FlowBatch:
    """Generate established connections: rapid requests, or connections that are held open."""
    times = site.draw_burst_times(start, site.draw_log_uniform(25, 3000), site.draw_log_uniform(200, 800))
    request = ConversationTemplate(
        TCP,
        sent_bytes=site.draw_log_uniform(10, 1000),
        received_bytes=site.draw_log_uniform(4, 20_000),
        duration_seconds=site.draw_log_uniform(0.002, 60),
        reply_probability=site.draw_choice(1, 1, 0.8),
        sigma=site.draw_choice(0.02, 0.5),
    )
    bots = site.rng.choice(site.draw_unnamed_hosts(site.draw_choice(3, 20)), len(times))
    sources = site.draw_choice(source, source, source, bots)
    return site.generate_flows(times, sources, target, 80 if port == 53 else port, request)


def generate_fixed_port_flood(site: SimulatedSite, start: float) -> FlowBatch:
    """Generate thousands of packets per second in a few connections, as the source port does not change."""
    duration, connection_count = site.draw_log_uniform(4, 300), site.draw_choice(1, 1, 1, 2, 4)
    burst_starts = start + np.arange(site.draw_choice(1, 1 + 150 // duration)) * duration * 2
    times = burst_starts.repeat(connection_count) + site.rng.random(len(burst_starts) * connection_count)
    udp_packet_bytes = site.draw_choice(28, site.draw_log_uniform(29, 1500), site.draw_log_uniform(500, 1500))
    protocol, packet_bytes, replies_per_packet = site.draw_choice(
        *[(UDP, udp_packet_bytes, 0)] * 3,
        (ICMP, site.draw_choice(28, 84, site.draw_log_uniform(84, 1500)), site.draw_choice(0, 0.3, 1)),
        (TCP, site.draw_choice(40, 60, site.draw_log_uniform(60, 1500)), 0),
        (TCP, site.draw_log_uniform(40, 120), site.draw_choice(0.3, 1)),
    )
    port = 0
    if protocol != ICMP:
        port = site.draw_choice(53, 80, 80, 123, 443, 1883, site.draw_high_port(), site.draw_high_port())
    source, target = _draw_attacker_and_victim(site)
    flows = site.generate_flows(times, source, target, port, ConversationTemplate(protocol, 0, 0, 0))
    rows = flows.rows
    rows["duration"] = duration * site.rng.uniform(0.9, 1.1, len(times))
    rows["src_pkts"] = rows["duration"] * site.draw_log_uniform(2500, 150_000)
    rows["dst_pkts"] = rows["src_pkts"] * replies_per_packet
    rows["src_bytes"] = rows["src_pkts"] * packet_bytes
    rows["dst_bytes"] = rows["dst_pkts"] * (packet_bytes if protocol == ICMP else site.draw_choice(40, 52))
    return flows


def generate_brute_force(site: SimulatedSite, start: float) -> FlowBatch:
    """Generate repeated guesses at passwords, or at a web application's inputs."""
    port, min_rate = site.draw_choice(
        *[(site.draw_choice(21, 22, 22, 23, 23, 2222, 3389), 0.3)] * 2,
        (site.draw_choice(int(site.draw_log_uniform(100, 1024)), site.draw_high_port()), 2.5),
        (site.draw_choice(80, 80, 443, 8080, 1883), 4.5),
    )
    times = site.draw_burst_times(start, site.draw_log_uniform(min_rate, 22), site.draw_log_uniform(60, 300))
    login = ConversationTemplate(
        TCP,
        sent_bytes=site.draw_log_uniform(30, 2500),
        received_bytes=site.draw_log_uniform(30, 8000),
        duration_seconds=site.draw_log_uniform(0.005, 12),
        sigma=site.draw_choice(0.02, 0.1, 0.4),
    )
    return site.generate_flows(times, *_draw_attacker_and_victim(site), port, login)


def generate_beaconing(site: SimulatedSite, start: float) -> FlowBatch:
    """Generate a device's periodic connections to a command-and-control server."""
    period, jitter = site.draw_log_uniform(3, 20), site.draw_log_uniform(0.01, 0.5)
    times = site.draw_periodic_times(period, jitter, start, period * site.draw_log_uniform(80, 200))
    beacon = ConversationTemplate(
        TCP,
        sent_bytes=site.draw_log_uniform(20, 600),
        received_bytes=site.draw_log_uniform(10, 900),
        duration_seconds=site.draw_log_uniform(0.1, 10),
        reply_probability=site.draw_choice(0, 0.3, 1, 1),
        sigma=0.05,
    )
    return site.generate_flows(
        times, site.draw_device(), site.draw_unnamed_host(), site.draw_high_port(), beacon
    )


def generate_exfiltration(site: SimulatedSite, start: float) -> FlowBatch:
    """Generate a series of large uploads from a device to a remote host."""
    duration = site.draw_log_uniform(2, 8)
    upload = ConversationTemplate(TCP, duration * site.draw_log_uniform(4e6, 4e7), 2000, duration)
    times = site.draw_periodic_times(duration * 1.5, 0.2, start, duration * site.draw_log_uniform(15, 50))
    source, target = site.draw_device(), site.draw_unnamed_host()
    port = site.draw_choice(21, 22, 443, site.draw_high_port())
    return site.generate_flows(times, source, target, port, upload)


ATTACKS: tuple[tuple[str, Callable[[SimulatedSite, float], FlowBatch]], ...] = (  # label and generator
    ("scan", generate_scan),
    ("dos", generate_flood),
    ("brute-force", generate_brute_force),
    ("c2", generate_beaconing),
    ("exfiltration", generate_exfiltration),
    ("dos", generate_fixed_port_flood),
)
