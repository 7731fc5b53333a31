"""Generates the routine traffic of cameras, smart plugs, sensors and controllers."""

from collections.abc import Iterator

import numpy as np

from edgeward.records.flow_batch import FlowBatch
from edgeward.records.protocols import ICMP, TCP, UDP
from edgeward.simulator.site import ConversationTemplate, SimulatedSite

IGMP = 2
DISCOVERY_ENDPOINTS = (  # multicast or broadcast address, and port
    (0xEFFFFFFA, 1900),  # SSDP
    (0xE00000FB, 5353),  # mDNS
    (0xE00000FC, 5355),  # LLMNR
    (0xFFFFFFFF, 67),  # DHCP
    (0xFFFFFFFF, 137),  # NetBIOS
)


def generate_device_traffic(site: SimulatedSite) -> Iterator[FlowBatch]:
    """Draw a type for each device of `site`, and yield its conversations over the whole simulation."""
    generators = [
        _generate_camera_traffic,
        _generate_plug_traffic,
        _generate_sensor_traffic,
        _generate_controller_traffic,
    ]
    for device in site.devices.tolist():
        generator = generators[site.rng.choice(len(generators), p=[0.25, 0.35, 0.35, 0.05])]
        yield FlowBatch.concatenate_batches(
            [
                *_generate_maintenance_traffic(site, device),
                *_generate_unanswered_traffic(site, device),
                *generator(site, device),
            ]
        )


def _generate_maintenance_traffic(site: SimulatedSite, device: int) -> Iterator[FlowBatch]:
    """Yield the DNS queries, NTP requests, pings and firmware downloads of `device`."""
    resolver = site.draw_choice(site.router, site.router, int(site.cloud_hosts[0]))
    dns_query = ConversationTemplate(
        UDP,
        reply_probability=site.draw_choice(1, 1, 1, 0.98, 0.6, 0),
        sent_bytes=site.draw_log_uniform(25, 120),
        received_bytes=site.draw_log_uniform(50, 400),
        duration_seconds=site.draw_log_uniform(0.001, 0.2),
    )
    times = site.draw_periodic_times(site.draw_log_uniform(10, 3000), site.rng.random())
    yield site.generate_flows(times, device, resolver, 53, dns_query)

    ntp_request = ConversationTemplate(
        UDP, 48, 48, site.draw_log_uniform(0.002, 0.3), site.draw_choice(1, 0.97, 0.7, 0), 0
    )
    times = site.draw_periodic_times(site.draw_log_uniform(10, 2000), site.draw_choice(0.02, 1))
    servers = site.rng.choice(site.draw_named_hosts(site.draw_choice(1, 1, 4, 40)), len(times))
    ntp_flows = site.generate_flows(times, device, servers, 123, ntp_request)
    if site.draw_bool(0.5):
        ntp_flows.rows["src_port"] = 123
    yield ntp_flows

    if site.draw_bool(0.2):
        duration, reply_probability = site.draw_log_uniform(0.001, 4), site.draw_choice(1, 1, 0)
        ping = ConversationTemplate(ICMP, 56, 56, duration, reply_probability, 0, site.draw_choice(1, 1, 4))
        target = site.draw_choice(site.router, resolver, site.draw_cloud_host())
        times = site.draw_periodic_times(site.draw_log_uniform(3, 300), 0.02)
        yield site.generate_flows(times, device, target, 0, ping)
    if site.draw_bool(0.2):
        download = ConversationTemplate(
            TCP, 800, site.draw_log_uniform(1e4, 1e8), site.draw_log_uniform(0.5, 40), sigma=1
        )
        times = site.draw_periodic_times(3000, 1)
        yield site.generate_flows(times, device, site.draw_cloud_host(), site.draw_choice(80, 443), download)


def _generate_unanswered_traffic(site: SimulatedSite, device: int) -> Iterator[FlowBatch]:
    """Yield announcements, group membership reports and unsolicited replies."""
    if site.draw_bool(0.4):
        destination, port = site.draw_choice(
            *DISCOVERY_ENDPOINTS,
            (0xFFFFFFFF, site.draw_high_port()),
            (site.network + 255, site.draw_high_port()),
        )
        sent_bytes, duration = site.draw_log_uniform(20, 8000), site.draw_log_uniform(0.1, 100)
        announcement = ConversationTemplate(
            UDP, sent_bytes, 0, duration, 0, 0.1, site.draw_choice(1, 1, 3, 12)
        )
        times = site.draw_periodic_times(site.draw_log_uniform(4, 600), 0.1)
        source = site.draw_choice(*[device] * 9, 0)  # 0.0.0.0, before the device has an address
        yield site.generate_flows(times, source, destination, port, announcement)
    if site.draw_bool(0.1):
        protocol, sent_bytes = site.draw_choice(IGMP, ICMP), site.draw_log_uniform(8, 500)
        membership_report = ConversationTemplate(protocol, sent_bytes, 0, 1, 0, 0, site.draw_choice(1, 2))
        target = site.draw_choice(0xE0000016, site.router, site.draw_cloud_host())
        times = site.draw_periodic_times(site.draw_log_uniform(10, 300), 0.3)
        yield site.generate_flows(times, device, target, 0, membership_report)
    if site.draw_bool(0.2):  # replies to multicast queries, and late packets of connections that timed out
        source, port = site.draw_choice(
            (site.draw_device(), 1900), (site.draw_cloud_host(), 443), (site.router, site.draw_choice(53, 67))
        )
        if port == 443:
            reply = ConversationTemplate(TCP, 0, 0, 0, 0)
        else:
            reply = ConversationTemplate(UDP, site.draw_log_uniform(60, 3000), 0, 1, 0)
        times = site.draw_periodic_times(site.draw_log_uniform(8, 600), 0.8)
        replies = site.generate_flows(
            times, source, device, site.rng.integers(1024, 65535, len(times)), reply
        )
        replies.rows["src_port"] = port
        yield replies


def _generate_sessions(site: SimulatedSite, device: int, peer: int, protocol: int, port: int) -> FlowBatch:
    """Generate consecutive long-lived connections that carry keep-alives."""
    duration = min(site.draw_log_uniform(600, 20_000), site.duration_seconds)
    keepalive_count = duration / site.draw_log_uniform(2, 200)
    session = ConversationTemplate(
        protocol,
        sent_bytes=keepalive_count * site.draw_log_uniform(2, 400),
        received_bytes=keepalive_count * site.draw_log_uniform(2, 400),
        duration_seconds=duration,
        reply_probability=site.draw_choice(1, 1, 1, 1, protocol == TCP),
        sigma=0,
        packet_count=max(keepalive_count, 1),
    )
    times = np.arange(site.draw_log_uniform(0.1, 60), site.duration_seconds, duration + 5)
    return site.generate_flows(times, device, peer, port, session)


def _generate_cloud_requests(site: SimulatedSite, device: int, port: int, min_period: float) -> FlowBatch:
    """Generate periodic requests to one cloud address, or to several in one /24."""
    request = ConversationTemplate(
        TCP,
        sent_bytes=site.draw_log_uniform(40, 6000),
        received_bytes=site.draw_log_uniform(20, 9000),
        duration_seconds=site.draw_log_uniform(0.05, 60),
        reply_probability=0.99,
    )
    times = site.draw_periodic_times(site.draw_log_uniform(min_period, 1500), site.draw_log_uniform(0.01, 1))
    subnet = site.draw_cloud_host() // 256 * 256
    hosts = subnet + site.rng.integers(0, site.draw_choice(1, 1, 8), len(times))
    return site.generate_flows(times, device, hosts, port, request)


def _generate_cloud_traffic(site: SimulatedSite, device: int) -> Iterator[FlowBatch]:
    if site.draw_bool(0.6):
        yield _generate_cloud_requests(site, device, site.draw_choice(443, 443, 80, 8883), 6)
    if site.draw_bool(0.25):
        yield _generate_cloud_requests(site, device, site.draw_high_port(), 70)
    if site.draw_bool(0.5):
        cloud_host, port = site.draw_cloud_host(), site.draw_choice(443, 8883, 1883, site.draw_high_port())
        yield _generate_sessions(site, device, cloud_host, TCP, port)
    if site.draw_bool(0.2):  # keeps a NAT mapping open, so that the owner's phone can connect
        port, period = site.draw_high_port(), site.draw_log_uniform(10, 300)
        sizes = site.draw_log_uniform(4, 300), site.draw_log_uniform(4, 300)
        keepalive = ConversationTemplate(UDP, *sizes, 0.1, site.draw_choice(1, 1, 0), 0.02)
        for relay in site.draw_unnamed_hosts(site.draw_choice(1, 1, 3)).tolist():
            times = site.draw_periodic_times(period, 0.05)
            keepalives = site.generate_flows(times, device, relay, port, keepalive)
            yield site.draw_choice(keepalives, _generate_sessions(site, device, relay, UDP, port))


def _generate_camera_traffic(site: SimulatedSite, device: int) -> Iterator[FlowBatch]:
    yield from _generate_cloud_traffic(site, device)
    duration, protocol = site.draw_log_uniform(3, 300), site.draw_choice(TCP, TCP, UDP)
    clip_upload = ConversationTemplate(protocol, duration * site.draw_log_uniform(5e3, 3e5), 5000, duration)
    port = site.draw_choice(443, 443, 80, site.draw_high_port())
    times = site.draw_periodic_times(site.draw_log_uniform(600, 6000), 0.5)
    yield site.generate_flows(times, device, site.draw_cloud_host(), port, clip_upload)
    if site.draw_bool(0.3):
        rtsp_stream = ConversationTemplate(TCP, 2000, site.draw_log_uniform(1e6, 5e7), 120, sigma=0.5)
        yield site.generate_flows(site.draw_periodic_times(1200, 0.5), site.server, device, 554, rtsp_stream)


def _generate_plug_traffic(site: SimulatedSite, device: int) -> Iterator[FlowBatch]:
    yield from _generate_cloud_traffic(site, device)
    command = ConversationTemplate(
        site.draw_choice(TCP, TCP, UDP), site.draw_log_uniform(40, 900), site.draw_log_uniform(40, 9000), 0.05
    )
    port = site.draw_choice(80, 80, 443, 22, site.draw_high_port(), site.draw_high_port())
    times = site.draw_periodic_times(site.draw_log_uniform(10, 900), site.rng.random())
    yield site.generate_flows(times, site.server, device, port, command)


def _generate_sensor_traffic(site: SimulatedSite, device: int) -> Iterator[FlowBatch]:
    protocol, port = site.draw_choice((TCP, 1883), (TCP, 8883), (UDP, 5683), (TCP, 80), (UDP, 514))
    broker = site.draw_choice(site.server, site.server, site.draw_cloud_host())
    if site.draw_bool(0.3):
        yield _generate_sessions(site, device, broker, protocol, port)
    else:
        measurement = ConversationTemplate(
            protocol,
            sent_bytes=site.draw_log_uniform(40, 2000),
            received_bytes=site.draw_log_uniform(8, 3000),
            duration_seconds=site.draw_log_uniform(0.01, 1),
            reply_probability=0.99 * (port != 514),  # syslog has no replies
            sigma=0.05,
        )
        times = site.draw_periodic_times(site.draw_log_uniform(4, 300), 0.02)
        yield site.generate_flows(times, device, broker, port, measurement)


def _generate_controller_traffic(site: SimulatedSite, device: int) -> Iterator[FlowBatch]:
    period = site.draw_log_uniform(5, 60)
    protocol, port = site.draw_choice(
        (TCP, 502), (TCP, 502), (TCP, 102), (TCP, 44818), (UDP, 47808), (UDP, 161)
    )
    for unit in site.rng.choice(site.devices, site.draw_choice(2, 4, 8)):
        poll = ConversationTemplate(
            protocol, 12, site.draw_log_uniform(11, 200), 0.01, site.draw_choice(1, 1, 1, 1, 1, 1, 0), 0.02
        )
        yield site.generate_flows(site.draw_periodic_times(period, 0.01), device, unit, port, poll)
