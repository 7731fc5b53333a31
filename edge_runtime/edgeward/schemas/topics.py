"""Define the MQTT topics of a site. docs/mqtt.md is the contract."""

from dataclasses import dataclass

from edgeward.schemas.severity import SEVERITIES, Severity

STATUS_ONLINE, STATUS_OFFLINE = b"online", b"offline"
HEARTBEAT_PAYLOAD = b"[]"  # on a flow topic: the sensor is running, and has nothing to send
HEARTBEAT_INTERVAL_SECONDS = 5.0
TOPIC_LEVEL_PATTERN = r"\A\w[\w.@:-]{0,63}\Z"  # a valid site, sensor or sender name


def parse_alert_severity(topic: str) -> Severity | None:
    """Return the severity in an alert's `topic`, or None for any other topic."""
    levels = topic.split("/")[2:4]
    return next((severity for severity in SEVERITIES if levels == ["alerts", severity]), None)


@dataclass(frozen=True)
class SiteTopics:
    """The topic names under `edgeward/<site>/`. An omitted argument gives the wildcard `+`."""

    site: str

    def get_flow_topic(self, sensor: str = "+") -> str:
        return f"edgeward/{self.site}/flows/{sensor}"

    def get_receipt_topic(self, sender: str) -> str:
        return f"edgeward/{self.site}/receipts/{sender}"

    def get_unstored_topic(self, sender: str) -> str:
        """Return the topic for sequence numbers that the gateway has accepted but could not store.

        A sender name cannot contain `~`, and the broker's access rules for receipts also match this topic.
        """
        return f"{self.get_receipt_topic(sender)}~unstored"

    def get_alert_topic(self, severity: str = "+", class_: str = "+") -> str:
        return f"edgeward/{self.site}/alerts/{severity}/{class_}"

    def get_alert_format_topic(self, format_name: str) -> str:
        """Return the topic for alerts that are converted to `format_name`, such as `eve`."""
        return f"edgeward/{self.site}/{format_name}"

    def get_chunk_topic(self, order_id: str = "+", index: str = "+") -> str:
        return f"edgeward/{self.site}/chunks/{order_id}/{index}"

    @property
    def orders(self) -> str:
        return f"edgeward/{self.site}/orders"

    @property
    def results(self) -> str:
        return f"edgeward/{self.site}/results"

    @property
    def status(self) -> str:
        return f"edgeward/{self.site}/status"

    @property
    def stats(self) -> str:
        return f"edgeward/{self.site}/stats"
