"""Checks that a live gateway publishes the same alerts that `detect` prints."""

from support.commands import invoke_cli_json
from support.mqtt import GatewayProcess, SubscriberProcess


def assert_gateway_matches_detect(broker, file, *flags):
    """Send `file` through `broker` to a gateway run with `flags`, and return the alerts."""
    expected = invoke_cli_json("detect", file, *flags)
    assert expected
    with SubscriberProcess(broker) as subscriber, GatewayProcess(broker, *flags) as gateway:
        subscriber.wait_for_status("online")
        (sent,) = invoke_cli_json("send", file, "--broker", broker.url)
        assert sent["flows"] == len(invoke_cli_json("convert", file))
        assert gateway.stop_process() == 0
        subscriber.wait_for_status("offline")
        subscriber.wait_for_stats(flows_scored=sent["flows"], flows_rejected=0, flows_shed=0, backend="cpu")
        assert subscriber.read_alerts() == expected
        topics = [topic for topic, _ in subscriber.read_messages("alerts")]
        assert topics == [
            f"edgeward/default/alerts/{alert['severity']}/{alert['class']}" for alert in expected
        ]
    return expected
