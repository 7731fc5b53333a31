"""Dispatch a gateway's events to its outputs: alert formats, files, metrics and the web page."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from edgeward.config.settings import Settings
from edgeward.detection.pipeline import Pipeline
from edgeward.mqtt.connection import BrokerConnection
from edgeward.mqtt.message import MqttMessage
from edgeward.records.flow_batch import FlowBatch
from edgeward.schemas.alert import Alert
from edgeward.schemas.limits import LimitCounter
from edgeward.schemas.stats import Stats
from edgeward.schemas.topics import SiteTopics

log = logging.getLogger(__name__)

EventT = TypeVar("EventT")
AlertEncoder = Callable[[Alert], tuple[str, bytes]]  # returns a topic and a payload for the outbox


class LoopContext(NamedTuple):
    """The data of one iteration of the gateway's loop. The pipeline is idle while listeners receive it."""

    pipeline: Pipeline
    connection: BrokerConnection
    messages: list[MqttMessage]  # received on `OutputDispatcher.subscriptions`
    batches: list[FlowBatch]  # pushed to the pipeline in this iteration


class OutputDispatcher:
    """The registry of output callbacks.

    Listeners run on the gateway's loop, so they must not block. A listener's exception does not stop the
    gateway, and only its first is logged.
    """

    def __init__(self, settings: Settings) -> None:
        topics = SiteTopics(settings.site)
        self.alert_encoders: list[AlertEncoder] = [
            lambda alert: (topics.get_alert_topic(alert.severity, alert.class_), msgspec.json.encode(alert))
        ]
        self.alert_listeners: list[Callable[[Alert], None]] = []
        self.stats_listeners: list[Callable[[Stats], None]] = []  # called every 5 s, even with no broker
        self.loop_listeners: list[Callable[[LoopContext], None]] = []  # called at least a few times a second
        self.subscriptions: list[str] = []  # topic filters outside `edgeward/`
        self.limit_counter = LimitCounter()  # moved to the gateway's counters after each alert
        self._failed_listeners: set[object] = set()

    def dispatch_alert(self, alert: Alert) -> list[tuple[str, bytes]]:
        """Call the alert listeners, and return the topic and payload of each message to publish."""
        self._notify_listeners(self.alert_listeners, alert)
        return [encode_alert(alert) for encode_alert in self.alert_encoders]

    def dispatch_stats(self, stats: Stats) -> None:
        self._notify_listeners(self.stats_listeners, stats)

    def dispatch_loop_context(self, context: LoopContext) -> None:
        self._notify_listeners(self.loop_listeners, context)

    def _notify_listeners(self, listeners: Sequence[Callable[[EventT], None]], event: EventT) -> None:
        for listener in listeners:
            try:
                listener(event)
            except Exception as error:
                if listener not in self._failed_listeners:
                    self._failed_listeners.add(listener)
                    log.error("an output listener raised %r; the gateway continues", error)
