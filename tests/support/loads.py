"""Generate synthetic attack traffic as flow records, and compute the alerts that it should cause."""

from contextlib import contextmanager
from functools import cache

import msgspec
import numpy as np
import paho.mqtt.client as paho

from edgeward.base.addresses import IPV4_MAPPED_PREFIX, format_ip
from edgeward.config.settings import Settings
from edgeward.detection.pipeline import Pipeline
from edgeward.inference.bundle import Bundle
from edgeward.records.flow_batch import FlowBatch
from support.flows import BASE_RECORD, make_flows

SCANNER_IP, VICTIM_IP = "192.168.1.77", "192.168.1.5"


def compute_expected_alerts(flows):
    """Return the alerts of a pipeline with no failures for `flows`, as a subscriber decodes them."""
    pipeline = Pipeline(Bundle.read_file(), Settings())
    alerts = pipeline.push_flows(flows, "sensor") + pipeline.finish_stream()
    return msgspec.json.decode(msgspec.json.encode(alerts))


def deduplicate_alerts(alerts):
    """Remove the duplicates that QoS 1 allows, and assert that alerts with one id and seq are identical."""
    alerts_by_key = {}
    for alert in alerts:
        assert alerts_by_key.setdefault((alert["id"], alert["seq"]), alert) == alert
    return list(alerts_by_key.values())


def make_syn_flows(start, seconds, count, **fields):
    """Return `count` unanswered connection attempts over `seconds`, from `start` seconds after BASE_RECORD.

    `fields` override those of BASE_RECORD. An address can be an array with one integer for each flow.
    """
    addresses = {name: fields.pop(name) for name in list(fields) if isinstance(fields[name], np.ndarray)}
    flows = make_flows({"src_pkts": 1, "src_bytes": 60, "src_flags": 2, "dst_flags": 0} | fields)
    flows = flows[np.zeros(count, int)]
    flows.rows["ts"] = (BASE_RECORD["ts"] + start + np.arange(count) * seconds / count).round(6)
    flows.rows["src_port"] = 1024 + np.arange(count) * 7919 % 60_000
    for name, integers in addresses.items():
        flows.rows[name][:, 12:] = integers.astype(">u4").view(np.uint8).reshape(-1, 4)
    return flows


def make_scan(start, seconds=10, count=200, source=SCANNER_IP):
    """Return a Telnet scan of `count` targets from `source`."""
    targets = 0xCB000000 + (int(start * 1000) + np.arange(count)) * 7919 % 2**24
    return make_syn_flows(start, seconds, count, src_ip=source, dst_ip=targets, dst_port=23)


def make_spoofed_flood(first_index, count, rate=50_000):
    """Return `count` flows of a SYN flood at `rate` flows a second, each from a different address."""
    sources = 0x0B000000 + first_index + np.arange(count)
    return make_syn_flows(
        first_index / rate, count / rate, count, src_ip=sources, dst_ip=VICTIM_IP, dst_port=80
    )


@cache
def make_consecutive_scans(count):
    """Return `count` scans, each from a different device, and too far apart to merge into an outbreak."""
    sources = (
        format_ip(IPV4_MAPPED_PREFIX + bytes([10, 1, index // 200, index % 200 + 1]))
        for index in range(count)
    )
    return FlowBatch.concatenate_batches(
        [make_scan(1000 * index, 4, 80, source) for index, source in enumerate(sources)]
    )


@contextmanager
def open_publisher(broker):
    """Yield a function that publishes a payload of flows, and ignores receipts like a third-party sensor."""
    client = paho.Client(paho.CallbackAPIVersion.VERSION2)

    def publish_payload(payload, qos=1, sensor="a"):
        return client.publish(f"edgeward/default/flows/{sensor}", payload, qos)

    client.connect("127.0.0.1", broker.port)
    client.loop_start()
    try:
        yield publish_payload
    finally:
        client.disconnect()
        client.loop_stop()
