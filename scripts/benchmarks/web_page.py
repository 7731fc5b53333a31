"""Measure the cost of an open web page: two gateways score the same flows, and one of them is polled."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil

from benchmarks import workloads
from benchmarks.gateway import encode_backlog, start_broker
from edgeward.base.addresses import format_ip
from edgeward.config.settings import Settings
from edgeward.mqtt.connection import BrokerConnection
from edgeward.schemas.topics import SiteTopics
from support.commands import wait_until
from support.mqtt import GatewayProcess, Mosquitto
from support.web import fetch_url, wait_for_page_url

REFRESH_SECONDS = 3.0  # the polling interval of page.js
SITE_NAMES = ("closed", "open")  # by the state of the gateway's page
WORKLOADS = {"plant": workloads.simulate_plant, "flood": workloads.simulate_spoofed_flood}


def benchmark_page_overhead() -> Iterator[dict[str, object]]:
    """Yield the throughput and peak memory with the page closed and open, for each workload."""
    for name, create_workload in WORKLOADS.items():
        flows = create_workload()
        payloads = encode_backlog(flows)
        final_receipt = b"%d" % (len(payloads) - 1)
        device_ip = format_ip(flows.rows["src_ip"][0].tobytes())
        stop_event = threading.Event()
        with start_broker() as broker, ThreadPoolExecutor() as pool, ExitStack() as stack:
            gateways = [_start_gateway(site, broker, stack) for site in SITE_NAMES]
            page_url = wait_for_page_url(gateways[1])
            # The gateways are suspended until every message is queued, so they never wait for the sender.
            processes = [psutil.Process(gateway.process.pid) for gateway in gateways]
            for process in processes:
                process.suspend()
            connections = [_enqueue_payloads(payloads, site, broker) for site in SITE_NAMES]
            stack.callback(stop_event.set)
            polling = pool.submit(_poll_page, page_url, device_ip, stop_event)
            closed_seconds, open_seconds = pool.map(
                _time_backlog, processes, connections, [final_receipt] * 2
            )
            stop_event.set()
            yield {
                "load": name,
                "flows": len(flows),
                "refreshes": polling.result(),
                "flows per CPU second, closed": int(round(len(flows) / closed_seconds, -3)),
                "open": int(round(len(flows) / open_seconds, -3)),
                "change": f"{closed_seconds / open_seconds - 1:+.1%}",
                "peak MB, closed": gateways[0].read_memory_megabytes(),
                "peak MB, open": gateways[1].read_memory_megabytes(),
            }


def _start_gateway(site: str, broker: Mosquitto, stack: ExitStack) -> GatewayProcess:
    """Start a gateway for `site` that runs until `stack` closes, and wait until it has connected."""
    gateway = stack.enter_context(GatewayProcess(broker, "--site", site, "--page", 0, name=site))
    wait_until(lambda: "connected to" in gateway.log.read_text(), 600)
    return gateway


def _enqueue_payloads(payloads: list[bytes], site: str, broker: Mosquitto) -> BrokerConnection:
    """Publish `payloads` to the flow topic of `site`. Return the connection that receives their receipts."""
    topics = SiteTopics(site)
    connection = BrokerConnection(
        Settings(broker=broker.url), f"bench-{site}", [topics.get_receipt_topic("benchmark")]
    )
    connection.wait_until_connected(30)
    for payload in payloads:
        connection.publish_message(topics.get_flow_topic("bench"), payload)
        while connection.pending_publishes:
            connection.poll_messages(0.1)
    return connection


def _poll_page(page_url: str, device_ip: str, stop_event: threading.Event) -> int:
    """Send the requests of a page that shows a device, its most expensive view, until `stop_event` is set.

    Return the number of successful refreshes, which is at least one.
    """
    refresh_count = 0
    while refresh_count == 0 or not stop_event.wait(REFRESH_SECONDS):
        overview_status = fetch_url(f"{page_url}api/overview").status
        device_status = fetch_url(f"{page_url}api/device?q={device_ip}").status
        refresh_count += overview_status == device_status == 200
    return refresh_count


def _time_backlog(process: psutil.Process, connection: BrokerConnection, final_receipt: bytes) -> float:
    """Resume a suspended gateway, and return the CPU seconds that it uses until it sends `final_receipt`."""
    initial_cpu_seconds = sum(process.cpu_times()[:2])
    process.resume()
    while not any(message.payload == final_receipt for message in connection.poll_messages(0.1)):
        pass
    return sum(process.cpu_times()[:2]) - initial_cpu_seconds
