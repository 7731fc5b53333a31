"""Test `edgeward deploy` and signed commands against a running gateway."""

import json
import threading
import zipfile
from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest

from edgeward.base.errors import InputError
from edgeward.cli.gateway_client import send_command
from edgeward.config.settings import Settings
from edgeward.fleet.dispatch import create_install_action, sign_order
from edgeward.gateway.updates.keys import OrderSigner, generate_key_pair
from edgeward.inference.bundle import Bundle
from edgeward.mqtt.connection import BrokerConnection
from edgeward.mqtt.sender import FlowSender
from edgeward.records.conversion import encode_json_lines
from edgeward.schemas.commands import ListMutesCommand, MuteCommand, UnmuteCommand
from edgeward.schemas.orders import CHUNK_BYTES, RollbackAction
from edgeward.schemas.topics import SiteTopics
from support import loads
from support.bundles import create_modified_bundle
from support.commands import invoke_cli, invoke_cli_error, invoke_cli_json, wait_until
from support.mqtt import GatewayProcess, Mosquitto, SubscriberProcess

TOPICS = SiteTopics("default")
STARTER_VERSION = Bundle.read_file().version


class RunningSite(NamedTuple):
    broker: Mosquitto
    subscriber: SubscriberProcess
    gateway: GatewayProcess
    key_path: Path


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One gateway for all these tests. Each must leave the starter bundle active."""
    directory = tmp_path_factory.mktemp("deploy")
    (key_paths,) = invoke_cli_json("keygen", directory / "deploy.key")
    with (
        Mosquitto(directory) as broker,
        SubscriberProcess(broker) as subscriber,
        GatewayProcess(broker, "--trust", key_paths["public"]) as gateway,
    ):
        subscriber.wait_for_stats()
        yield RunningSite(broker, subscriber, gateway, Path(key_paths["private"]))


def run_deploy(site, *arguments, expected_exit_code=0):
    """Run `edgeward deploy`, and return its results by site name."""
    flags = ("--broker", site.broker.url, "--key", site.key_path, "--json")
    result = invoke_cli("deploy", *arguments, *flags, expected_exit_code=expected_exit_code)
    return {row["site"]: row for row in json.loads(result.stdout)["sites"]}


def publish_and_await_result(site, *messages):
    """Publish each (topic, payload) of `messages`, and return the first final result as `state: text`."""
    connection = BrokerConnection(Settings(broker=site.broker.url), "operator", [TOPICS.results])
    connection.wait_until_connected(60)
    for topic, payload in messages:
        content = payload if isinstance(payload, bytes) else msgspec.json.encode(payload)
        connection.publish_message(topic, content)
    results = (json.loads(message.payload) for _ in range(1200) for message in connection.poll_messages(0.1))
    result = next(result for result in results if "lines" in result)
    connection.close()
    return f"{result['state']}: {' '.join(result['lines'])}"


def sign_action(site, action, *, site_name="default", key_path=None):
    challenge = site.subscriber.read_stats()[-1]["challenge"]
    return sign_order(action, site_name, challenge, OrderSigner(key_path or site.key_path))


def build_install_messages(site, content, signed_content=None):
    """Return an install order for `signed_content`, by default `content`, and the chunks of `content`."""
    order = sign_action(site, create_install_action(signed_content or content))
    chunk_messages = [
        (TOPICS.get_chunk_topic(order.id, str(index)), content[start : start + CHUNK_BYTES])
        for index, start in enumerate(range(0, len(content), CHUNK_BYTES))
    ]
    return [(TOPICS.orders, order), *chunk_messages]


def test_deployment_loses_no_flow_survives_crash_and_can_be_rolled_back(site, tmp_path):
    bundle, stop_event = create_modified_bundle(tmp_path / "new.zip"), threading.Event()
    with FlowSender(Settings(broker=site.broker.url)) as sender:

        def send_until_stopped():
            while not stop_event.wait(0.02):
                sender.send_flows(loads.make_scan(sender.next_seq, 1, 20))

        (thread := threading.Thread(target=send_until_stopped)).start()
        try:
            site_flags = ("--site", "default", "--site", "nowhere")
            results = run_deploy(site, bundle.origin, *site_flags, expected_exit_code=1)
        finally:
            stop_event.set()
            thread.join()
    assert (results["default"]["state"], results["default"]["detail"]["version"]) == ("done", bundle.version)
    assert "its gateway is not known to this broker" in results["nowhere"]["message"]

    old_instance = site.subscriber.read_stats()[-1]["instance"]
    site.gateway.kill_process()
    site.gateway.start_process()
    stats = site.subscriber.wait_for_stats(lambda stats: stats["instance"] != old_instance)
    assert stats["model"]["version"] == bundle.version
    assert stats["flows_scored"] + stats["flows_waiting"] == sender.delivered_flow_count > 0
    assert run_deploy(site, "--rollback", "--all")["default"]["detail"]["version"] == STARTER_VERSION
    second_rollback = run_deploy(site, "--rollback", expected_exit_code=1)["default"]
    assert "none to go back from" in second_rollback["message"]


def test_shadow_run_reports_extra_incidents_without_publishing_them(site, tmp_path):
    noisy_bundle = create_modified_bundle(tmp_path / "noisy.zip", threshold=0.0)
    old_alert_count = len(site.subscriber.read_alerts())
    dns_fields = {"dst_ip": "192.168.1.1", "dst_port": 53, "proto": 17, "dst_pkts": 1, "dst_bytes": 90}
    benign_flows = loads.make_syn_flows(500, 50, 300, src_ip="192.168.1.9", **dns_fields)

    def send_during_shadow_run():
        site.gateway.wait_for_log("in shadow")
        site.broker.publish_message(TOPICS.get_flow_topic("a"), encode_json_lines(benign_flows[::5]))

    (thread := threading.Thread(target=send_during_shadow_run)).start()
    report = run_deploy(site, noisy_bundle.origin, "--shadow", 2)["default"]["detail"]
    thread.join()
    assert report["flows"] >= 60
    assert report["incidents"]["candidate"] > report["incidents"]["current"]
    assert "192.168.1.9" in str(report["only_candidate"])
    new_alerts = site.subscriber.read_alerts()[old_alert_count:]
    assert all(alert["model"]["version"] != noisy_bundle.version for alert in new_alerts)


def test_unverifiable_orders_are_refused(site, tmp_path):
    generate_key_pair(tmp_path / "other.key")
    valid = sign_action(site, RollbackAction())
    orders_by_reason = {
        "not signed": msgspec.structs.replace(valid, signature=b""),
        "was changed": msgspec.structs.replace(valid, order=valid.order.replace(b"rollback", b"mutes")),
        "does not trust": sign_action(site, RollbackAction(), key_path=tmp_path / "other.key"),
        "for the site 'other'": sign_action(site, RollbackAction(), site_name="other"),
        "replay, or older": sign_order(RollbackAction(), "default", "expired", OrderSigner(site.key_path)),
        "not a signed order": b"[" * 9999,
        "over the limit": b" " * 99_999,
    }
    for reason, order in orders_by_reason.items():
        result = publish_and_await_result(site, (TOPICS.orders, order))
        assert result.startswith("refused")
        assert reason in result
    assert "none to go back from" in publish_and_await_result(site, (TOPICS.orders, valid))
    assert publish_and_await_result(site, (TOPICS.orders, valid)).startswith("refused: the order is a replay")


def test_invalid_bundles_fail_while_detection_continues(site, tmp_path):
    def install_content(content, signed_content=None):
        return publish_and_await_result(site, *build_install_messages(site, content, signed_content))

    bundle_path = tmp_path / "a.zip"
    create_modified_bundle(bundle_path)
    content = bundle_path.read_bytes()
    assert "changed on the way" in install_content(content[:-1] + b"x", signed_content=content)
    assert "not a bundle" in install_content(b"no zip")
    with zipfile.ZipFile(bundle_path, "a") as archive:
        archive.writestr("../outside", b"")
    assert "../outside" in install_content(bundle_path.read_bytes())

    partial_transfer = build_install_messages(site, content)[:2]
    rollback_message = TOPICS.orders, sign_action(site, RollbackAction())
    assert "superseded it" in publish_and_await_result(site, *partial_transfer, rollback_message)
    scan = loads.make_scan(600, source="192.168.1.66")
    site.broker.publish_message(TOPICS.get_flow_topic("a"), encode_json_lines(scan))
    (scan_alert, *_) = wait_until(
        lambda: [alert for alert in site.subscriber.read_alerts() if alert["device"] == "192.168.1.66"]
    )
    assert scan_alert["model"]["version"] == STARTER_VERSION
    assert not list(site.gateway.state_directory.glob("bundles/*.zip"))

    bundle = create_modified_bundle(tmp_path / "needs_ttl.zip", required_field="stats.ttl")
    assert "needs stats.ttl" in run_deploy(site, bundle.origin, expected_exit_code=1)["default"]["message"]


def test_commands_work_through_broker_and_state_directory(site):
    remote_flags = {"broker": site.broker.url, "key": site.key_path}
    local_flags = {"state_dir": str(site.gateway.state_directory)}
    send_command(MuteCommand(device="192.168.1.50", reason="remote", seconds=1e6), None, **remote_flags)
    send_command(MuteCommand(device="192.168.1.51", reason="local", seconds=1e6), None, **local_flags)
    for flags in (remote_flags, local_flags):
        with pytest.raises(InputError, match="absent"):
            send_command(UnmuteCommand("absent"), None, **flags)
    mute_lines = send_command(ListMutesCommand(), None, **remote_flags).lines
    assert all(reason in str(mute_lines) for reason in ("remote", "local"))
    site.gateway.kill_process()
    assert send_command(ListMutesCommand(), None, **local_flags).lines == mute_lines


def test_key_files_are_private_validated_and_never_overwritten(broker, tmp_path):
    private_path, public_path = tmp_path / "a.key", tmp_path / "a.pub"
    invoke_cli("keygen", private_path)
    assert private_path.stat().st_mode & 0o777 == 0o600
    assert "there is a key of that name" in invoke_cli_error("keygen", private_path)
    assert "is a directory" in invoke_cli_error("keygen", tmp_path)
    deploy_flags = ("--broker", broker.url, "--rollback")
    assert "not a private" in invoke_cli_error("deploy", *deploy_flags, "--key", public_path)
    run_flags = ("--broker", broker.url, "--state-dir", tmp_path / "state")
    assert "not a public" in invoke_cli_error("run", *run_flags, "--trust", private_path)
