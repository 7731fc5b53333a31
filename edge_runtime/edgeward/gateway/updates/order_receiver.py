"""Receive signed orders from the broker, execute them, and publish their results."""

import logging
import time
from collections.abc import Callable
from functools import partial

import msgspec

from edgeward.base.errors import InputError, sanitize_text
from edgeward.base.versioned_json import DECODE_ERRORS
from edgeward.config.settings import Settings
from edgeward.gateway.updates.installation import BundleInstallation
from edgeward.gateway.updates.order_verifier import OrderVerifier
from edgeward.gateway.updates.updater import BundleUpdater
from edgeward.mqtt.connection import BrokerConnection
from edgeward.mqtt.message import MqttMessage
from edgeward.schemas.orders import (
    MAX_ORDER_BYTES,
    InstallAction,
    Order,
    OrderResult,
    RollbackAction,
    SignedOrder,
)
from edgeward.schemas.topics import SiteTopics

log = logging.getLogger(__name__)

PROGRESS_INTERVAL_SECONDS = 2.0  # an unchanged state is republished, so that a lost message stalls nothing
MAX_REFUSALS_PER_MINUTE = 30  # further orders are dropped, so that signature checks cannot starve detection
_UNKNOWN_ORDER_ID = "0" * 16
_SUPERSEDED_REASON = "a later order superseded it"


class OrderReceiver:
    """Handles the site's `orders` and `chunks` topics. At most one installation is in progress."""

    def __init__(self, settings: Settings, connection: BrokerConnection, updater: BundleUpdater) -> None:
        self._verifier, self._topics = OrderVerifier(settings), SiteTopics(settings.site)
        self._connection, self._updater = connection, updater
        self._flow_topic_prefix = self._topics.get_flow_topic("")
        self._installation: BundleInstallation | None = None
        self._progress_due_at = 0.0
        self._refusal_count, self._refusal_reset_at = 0, 0.0

    def issue_challenge(self, now: float) -> str | None:
        """Return the challenge to publish in the stats, or None if no key is trusted."""
        return self._verifier.issue_challenge(now)

    def route_messages(self, messages: list[MqttMessage]) -> list[MqttMessage]:
        """Process the orders and chunks in `messages`, and return the telemetry messages."""
        telemetry = [message for message in messages if message.topic.startswith(self._flow_topic_prefix)]
        if len(telemetry) < len(messages):
            for message in messages:
                self._process_message(message, time.monotonic())
        return telemetry

    def advance_installation(self, now: float) -> None:
        """Advance the installation in progress, if any. Call this in each iteration of the main loop."""
        if installation := self._installation:
            self._run_step(installation, partial(installation.advance_state, now), now)

    def abort_installation(self, reason: str) -> None:
        """Stop the installation in progress, if any, and publish its failure with `reason`."""
        if installation := self._installation:
            self._installation = None
            installation.close()
            self._publish_result(OrderResult(installation.result.id, "failed", [reason]))

    def _process_message(self, message: MqttMessage, now: float) -> None:
        if message.topic == self._topics.orders:
            if now > self._refusal_reset_at:
                self._refusal_count, self._refusal_reset_at = 0, now + 60
            if self._refusal_count < MAX_REFUSALS_PER_MINUTE:
                self._publish_result(self._process_order(message.payload, now))
            else:
                self._updater.durable.counters.limit_counter.record_overflow("refused_orders")
        elif installation := self._installation:
            index = message.topic.rpartition("/")[2]
            if message.topic == self._topics.get_chunk_topic(installation.result.id, index):
                step = partial(installation.receive_chunk, index, message.payload, now)
                self._run_step(installation, step, now)

    def _process_order(self, payload: bytes, now: float) -> OrderResult:
        """Verify and execute the signed order in `payload`, and return its first result."""
        order_id = _UNKNOWN_ORDER_ID
        try:
            if len(payload) > MAX_ORDER_BYTES:
                raise InputError(f"the order is over the limit of {MAX_ORDER_BYTES:,} bytes")
            signed_order = msgspec.json.decode(payload, type=SignedOrder)
            order_id = signed_order.id
            order, key_path = self._verifier.verify_order(signed_order)
        except (InputError, *DECODE_ERRORS) as error:
            self._refusal_count += 1
            reason = error if isinstance(error, InputError) else f"not a signed order ({error})"
            return OrderResult(order_id, "refused", [sanitize_text(reason)])
        log.info("order %s, signed with %s: %s", order.id, key_path, sanitize_text(order.action))
        try:
            return self._execute_order(order, now)
        except (InputError, OSError) as error:
            return OrderResult(order.id, "failed", [sanitize_text(error)])

    def _execute_order(self, order: Order, now: float) -> OrderResult:
        if isinstance(order.action, InstallAction):
            self.abort_installation(_SUPERSEDED_REASON)
            self._installation = BundleInstallation(order.id, order.action, self._updater, now)
            return self._installation.result
        if isinstance(order.action, RollbackAction):
            self.abort_installation(_SUPERSEDED_REASON)
            self._updater.roll_back_bundle("requested by the operator")
            model = self._updater.durable.pipeline.model_info
            return OrderResult(order.id, "done", [f"back on {model['name']} {model['version']}"], model)
        reply = self._updater.apply_command(order.action)
        return OrderResult(order.id, "done", reply.lines, reply.result)

    def _run_step(self, installation: BundleInstallation, step: Callable[[], None], now: float) -> None:
        """Run `step` of `installation`, and publish the result if it has changed or is due again."""
        previous_result = installation.result
        try:
            step()
        except (InputError, OSError) as error:
            self.abort_installation(sanitize_text(error))
            return
        if installation.result.is_final:
            self._installation = None
            installation.close()
        if installation.result != previous_result or now >= self._progress_due_at:
            self._progress_due_at = now + PROGRESS_INTERVAL_SECONDS
            self._publish_result(installation.result)

    def _publish_result(self, result: OrderResult) -> None:
        if result.state in ("refused", "failed"):
            log.warning("order %s %s: %s", result.id, result.state, *result.lines)
        elif result.state == "done":
            log.info("order %s done: %s", result.id, sanitize_text(next(iter(result.lines), "")))
        self._connection.publish_message(
            self._topics.results, msgspec.json.encode(result), queue_if_offline=result.is_final
        )
