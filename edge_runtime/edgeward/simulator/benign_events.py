"""Generates benign events whose traffic resembles attacks."""

from collections.abc import Iterator

import numpy as np

from edgeward.records.flow_batch import FlowBatch
from edgeward.records.protocols import TCP, UDP
from edgeward.simulator.device_traffic import DISCOVERY_ENDPOINTS
from edgeward.simulator.site import ConversationTemplate, SimulatedSite

_MEAN_INTERVAL_SECONDS = 200
_MAX_EVENT_COUNT = 48


def generate_benign_events(site: SimulatedSite) -> Iterator[FlowBatch]:
    """Yield the conversations of randomly chosen events, at random times throughout the simulation."""
    event_count = min(int(site.duration_seconds / _MEAN_INTERVAL_SECONDS), _MAX_EVENT_COUNT)
    for start in site.rng.uniform(0, site.duration_seconds, event_count):
        yield from site.draw_choice(*_EVENT_GENERATORS)(site, start)
    if site.draw_bool(0.2):
        yield _generate_background_scanning(site)


def _draw_web_request(site: SimulatedSite) -> ConversationTemplate:
    return ConversationTemplate(
        TCP,
        sent_bytes=site.draw_log_uniform(80, 3000),
        received_bytes=site.draw_log_uniform(100, 40_000),
        duration_seconds=site.draw_log_uniform(0.005, 20),
        sigma=site.draw_choice(0.05, 0.5, 1),
    )


def _generate_device_boot(site: SimulatedSite, start: float) -> Iterator[FlowBatch]:
    """Yield a booting device's announcements, NTP requests and first cloud connections."""
    device = site.draw_device()
    for _ in range(site.draw_choice(2, 4, 8)):
        burst_start = start + site.draw_log_uniform(0.1, 30)
        times = site.draw_burst_times(
            burst_start, site.draw_log_uniform(0.3, 30), site.draw_log_uniform(2, 20)
        )
        peer, port, template = site.draw_choice(
            (
                *site.draw_choice(*DISCOVERY_ENDPOINTS),
                ConversationTemplate(
                    UDP, site.draw_log_uniform(40, 3000), 0, 1, 0, packet_count=site.draw_choice(1, 3)
                ),
            ),
            (
                site.draw_named_hosts(len(times)),
                123,
                ConversationTemplate(UDP, 48, 48, 0.03, site.draw_choice(1, 0.8, 0), 0),
            ),
            (
                site.draw_choice(site.draw_cloud_host(), site.router),
                site.draw_choice(80, 443, site.draw_high_port()),
                _draw_web_request(site),
            ),
        )
        yield site.generate_flows(times, device, peer, port, template)


def _generate_app_polling(site: SimulatedSite, start: float) -> Iterator[FlowBatch]:
    """Yield a phone's or a hub's polls of a device, each a new connection. The device may connect back."""
    client, device = site.draw_choice(site.server, site.draw_device()), site.draw_device()
    port, max_rate = site.draw_choice((80, 3.2), (80, 3.2), (443, 3), (8080, 3), (site.draw_high_port(), 1.6))
    rate = site.draw_log_uniform(max_rate / 5, max_rate)
    poll_times = site.draw_periodic_times(1 / rate, site.rng.random(), start, site.draw_log_uniform(20, 200))
    page_load_times = site.draw_burst_times(
        start + site.draw_log_uniform(0.1, 30), site.draw_log_uniform(3, 50), site.draw_log_uniform(3, 16)
    )
    times = np.concatenate([poll_times, page_load_times])
    yield site.generate_flows(times, client, device, port, _draw_web_request(site))
    if site.draw_bool(0.4):
        yield site.generate_flows(
            poll_times[::3], device, client, site.draw_high_port(), _draw_web_request(site)
        )


def _generate_web_browsing(site: SimulatedSite, start: float) -> Iterator[FlowBatch]:
    """Yield a minute of page loads, each a burst of DNS queries and connections."""
    computer, dns_query = site.draw_device(), ConversationTemplate(UDP, 40, 120, 0.02)
    for page_start in site.draw_periodic_times(site.draw_log_uniform(5, 60), 1, start, 60):
        times = site.draw_burst_times(page_start, site.draw_log_uniform(3, 40), site.draw_log_uniform(4, 60))
        host_count = len(times) // site.draw_choice(1, 3, 6) + 1
        hosts = site.rng.choice(site.draw_named_hosts(host_count), len(times))
        yield site.generate_flows(
            times, computer, hosts, site.draw_choice(443, 443, 80), _draw_web_request(site)
        )
        yield site.generate_flows(times - 0.05, computer, site.router, 53, dns_query)


def _generate_cloud_sync(site: SimulatedSite, start: float) -> Iterator[FlowBatch]:
    """Yield a device's synchronisation with its cloud service, with one connection per request."""
    times = site.draw_burst_times(start, site.draw_log_uniform(0.5, 12), site.draw_log_uniform(20, 200))
    device, cloud_host, port = site.draw_device(), site.draw_cloud_host(), site.draw_choice(443, 443, 80)
    yield site.generate_flows(times, device, cloud_host, port, _draw_web_request(site))


def _generate_service_discovery(site: SimulatedSite, start: float) -> Iterator[FlowBatch]:
    """Yield a computer's unanswered queries for printers, file shares and names."""
    computer = site.draw_device()
    for _ in range(site.draw_choice(3, 6, 10)):
        burst_start = start + site.draw_log_uniform(0.1, 60)
        times = site.draw_burst_times(
            burst_start, site.draw_log_uniform(0.05, 3), site.draw_log_uniform(3, 25)
        )
        absent_host = site.draw_choice(site.network + 240, site.draw_cloud_host())
        absent_port = site.draw_choice(80, 137, 139, 161, 445, site.draw_high_port())
        peer, port, protocol = site.draw_choice(
            (*site.draw_choice(*DISCOVERY_ENDPOINTS), UDP),
            (absent_host, absent_port, site.draw_choice(TCP, UDP)),
        )
        query = ConversationTemplate(
            protocol, site.draw_log_uniform(20, 600), 0, 1, 0, packet_count=site.draw_choice(1, 2, 3)
        )
        yield site.generate_flows(times, computer, peer, port, query)


def _generate_dns_burst(site: SimulatedSite, start: float) -> Iterator[FlowBatch]:
    """Yield the queries of a recursive resolver, or of a device that keeps retrying."""
    times = site.draw_burst_times(start, site.draw_log_uniform(0.5, 15), site.draw_log_uniform(20, 250))
    servers, reply_probability = site.draw_choice(
        (site.router, site.draw_choice(1, 0)),
        (site.draw_cloud_host(), 1),
        (site.draw_unnamed_hosts(len(times)), 0.95),
    )
    query = ConversationTemplate(UDP, 40, 150, 0.02, reply_probability)
    yield site.generate_flows(times, site.draw_device(), servers, 53, query)


def _generate_outage_retries(site: SimulatedSite, start: float) -> Iterator[FlowBatch]:
    """Yield clients' attempts to reconnect to a service that is down."""
    peer, port, min_period = site.draw_choice(  # a `min_period` of 0 selects exponential backoff
        (site.draw_cloud_host(), site.draw_choice(443, 80, 8883, 1883), 1.5),
        (site.server, site.draw_choice(1883, 502, 80, site.draw_high_port()), 1.5),
        (site.draw_cloud_host(), site.draw_high_port(), 0),
    )
    attempt = ConversationTemplate(
        TCP, 0, 0, site.draw_log_uniform(0.001, 0.1), reply_probability=site.draw_choice(0, 0, 1)
    )
    for device in site.rng.choice(site.devices, site.draw_choice(1, 1, 4)):
        backoff_times = start + np.cumsum(np.minimum(2.0 ** np.arange(12), 90))
        period = site.draw_log_uniform(min_period or 1, 30)
        periodic_times = site.draw_periodic_times(period, 0.1, start, site.draw_log_uniform(60, 600))
        yield site.generate_flows(
            periodic_times if min_period else backoff_times, device, peer, port, attempt
        )


def _generate_connection_surge(site: SimulatedSite, start: float) -> Iterator[FlowBatch]:
    """Yield many clients' connections to one server, as after a power failure."""
    connection_count = site.draw_log_uniform(40, 600)
    is_local = site.draw_bool(0.8)
    times = site.draw_burst_times(start, site.draw_log_uniform(3, 150 if is_local else 15), connection_count)
    client_count = int(connection_count / site.draw_choice(1, 2, 4))
    clients = site.get_local_hosts(client_count) if is_local else site.draw_unnamed_hosts(client_count)
    query = ConversationTemplate(UDP, site.draw_log_uniform(30, 300), site.draw_log_uniform(40, 300), 0.005)
    port, template = site.draw_choice(
        (site.draw_choice(1883, 8883, 443, 80), _draw_web_request(site)),
        (site.draw_choice(53, 123, 5683), query),
    )
    yield site.generate_flows(times, site.rng.choice(clients, len(times)), site.server, port, template)


def _generate_register_polling(site: SimulatedSite, start: float) -> Iterator[FlowBatch]:
    """Yield a master's reads of several registers from each of its units, each read a new connection."""
    units = site.get_local_hosts(site.draw_choice(1, 3, 6, 12, 30)).repeat(site.draw_choice(1, 2, 3, 4))
    period = max(site.draw_log_uniform(1, 15), len(units) / 12)
    duration = period * site.draw_log_uniform(100, 500) / len(units) + period
    cycle_starts = site.draw_periodic_times(period, 0.01, start, duration)
    offsets = np.arange(len(units)) * site.draw_log_uniform(0.001, period / len(units))
    times = (cycle_starts[:, None] + offsets).ravel()
    poll = ConversationTemplate(
        TCP,
        sent_bytes=site.draw_log_uniform(8, 30),
        received_bytes=site.draw_log_uniform(9, 250),
        duration_seconds=site.draw_log_uniform(0.002, 0.1),
        sigma=0.05,
        packet_count=3,
    )
    port = site.draw_choice(502, 502, 102, 20000, 44818)
    master = site.draw_choice(site.server, site.draw_device())
    yield site.generate_flows(times, master, np.tile(units, len(cycle_starts)), port, poll)


def _generate_nat_traversal(site: SimulatedSite, start: float) -> Iterator[FlowBatch]:
    """Yield a camera's UDP hole punching towards a phone, over consecutive ports."""
    times = site.draw_burst_times(start, site.draw_log_uniform(1, 50), site.draw_log_uniform(4, 30))
    peers = site.rng.choice(site.draw_unnamed_hosts(site.draw_choice(1, 3, 10)), len(times))
    sent_bytes, reply_probability = site.draw_log_uniform(4, 200), site.draw_choice(0, 0.3, 1)
    probe = ConversationTemplate(
        UDP, sent_bytes, 60, 0.5, reply_probability, packet_count=site.draw_choice(1, 3)
    )
    camera, ports = site.draw_device(), site.draw_high_port() // 2 + np.arange(len(times))
    yield site.generate_flows(times, camera, peers, ports, probe)


def _generate_backup(site: SimulatedSite, start: float) -> Iterator[FlowBatch]:
    """Yield one large upload to the site's server."""
    upload = ConversationTemplate(TCP, site.draw_log_uniform(1e7, 1e9), 5000, site.draw_log_uniform(5, 40))
    device, port = site.draw_device(), site.draw_choice(22, 445, 443, 2049)
    yield site.generate_flows(np.array([start]), device, site.server, port, upload)


def _generate_background_scanning(site: SimulatedSite) -> FlowBatch:
    """Generate occasional probes from the internet to a host that is reachable from it."""
    times = site.draw_periodic_times(site.draw_log_uniform(2, 30), 1)
    ports = site.rng.choice([22, 23, 80, 443, 445, *site.rng.integers(1, 65536, 12)], len(times))
    protocol = site.draw_choice(TCP, TCP, TCP, UDP)
    probe = ConversationTemplate(protocol, 0, 0, 0.001, site.draw_choice(0, 0, 1), packet_count=1)
    sources = site.draw_unnamed_hosts(len(times))
    target = site.draw_choice(site.draw_device(), site.draw_unnamed_host())
    return site.generate_flows(times, sources, target, ports, probe)


_EVENT_GENERATORS = (  # a repeated generator is twice as likely
    _generate_device_boot,
    _generate_app_polling,
    _generate_app_polling,
    _generate_web_browsing,
    _generate_cloud_sync,
    _generate_dns_burst,
    _generate_service_discovery,
    _generate_outage_retries,
    _generate_outage_retries,
    _generate_connection_surge,
    _generate_register_polling,
    _generate_nat_traversal,
    _generate_backup,
)
