"""Send a signed order to many sites concurrently, and track each to its final result."""

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

import msgspec

from edgeward.base.errors import InputError
from edgeward.base.versioned_json import DECODE_ERRORS
from edgeward.config.settings import Settings
from edgeward.gateway.updates.keys import OrderSigner
from edgeward.mqtt.connection import BrokerConnection
from edgeward.mqtt.message import MqttMessage
from edgeward.schemas.orders import (
    CHUNK_BYTES,
    MAX_BUNDLE_BYTES,
    InstallAction,
    Order,
    OrderAction,
    OrderResult,
    SignedOrder,
)
from edgeward.schemas.topics import STATUS_OFFLINE, STATUS_ONLINE, SiteTopics

CONNECT_TIMEOUT_SECONDS = 8.0
DISCOVERY_SECONDS = 2.0  # the wait for each site's retained status and stats
RESULT_TIMEOUT_SECONDS = 90.0
RESEND_SECONDS = 5.0
MAX_IN_FLIGHT_CHUNKS = 4  # for each site
MAX_CONCURRENT_SITES = 16


class _StatsChallenge(msgspec.Struct):
    """The one field of a gateway's stats message that an order needs."""

    challenge: str | None


def create_install_action(bundle: bytes, shadow_seconds: float = 0) -> InstallAction:
    """Return the action that installs `bundle`. Raise InputError if it exceeds MAX_BUNDLE_BYTES."""
    if len(bundle) > MAX_BUNDLE_BYTES:
        raise InputError(f"the bundle is over the limit of {MAX_BUNDLE_BYTES:,} bytes for a deployment")
    return InstallAction(hashlib.sha256(bundle).hexdigest(), len(bundle), shadow_seconds)


def sign_order(action: OrderAction, site: str, challenge: str, signer: OrderSigner) -> SignedOrder:
    """Return `action` as a signed order, with a random id, for the gateway that issued `challenge`."""
    order = Order(id=secrets.token_hex(8), site=site, challenge=challenge, action=action)
    content = msgspec.json.encode(order)
    return SignedOrder(order.id, content, signer.sign_content(content))


class _SiteDelivery:
    """The state of one order's delivery to one site."""

    def __init__(self, site: str, connection: BrokerConnection, bundle: bytes) -> None:
        self.result: OrderResult | None = None
        self._topics, self._connection, self._bundle = SiteTopics(site), connection, bundle
        self._status = b""
        self._challenge: str | None = None
        self._order_id, self._next_chunk_index = "", 0
        self._last_result_at = self._last_progress_at = 0.0

    @property
    def is_discovered(self) -> bool:
        """Whether the site's retained messages have given everything that `send_order` needs."""
        return self._status == STATUS_OFFLINE or (bool(self._status) and self._challenge is not None)

    @property
    def is_in_progress(self) -> bool:
        return self.result is not None and not self.result.is_final

    def send_order(self, action: OrderAction, signer: OrderSigner) -> None:
        """Sign and publish `action`, or set a failed `result` if the gateway is not online."""
        if self._status != STATUS_ONLINE or self._challenge is None:
            state = "offline" if self._status == STATUS_OFFLINE else "not known to this broker. Check --site."
            self.result = OrderResult("", "failed", [f"its gateway is {state}"])
            return
        signed_order = sign_order(action, self._topics.site, self._challenge, signer)
        self._order_id, self._last_result_at = signed_order.id, time.monotonic()
        self.result = OrderResult(signed_order.id, "receiving")
        self._connection.publish_message(
            self._topics.orders, msgspec.json.encode(signed_order), queue_if_offline=True
        )

    def process_message(self, message: MqttMessage) -> None:
        """Process a message on the site's status, stats or results topic."""
        with suppress(*DECODE_ERRORS):  # a malformed message is not from a gateway
            if message.topic == self._topics.status:
                self._status = message.payload
            elif message.topic == self._topics.stats:
                self._challenge = msgspec.json.decode(message.payload, type=_StatsChallenge).challenge or ""
            else:
                self._process_result(msgspec.json.decode(message.payload, type=OrderResult))

    def check_timeout(self) -> None:
        """Set a failed `result` if the gateway has published none for RESULT_TIMEOUT_SECONDS."""
        if self.is_in_progress and time.monotonic() - self._last_result_at > RESULT_TIMEOUT_SECONDS:
            cause = self._connection.error_message or "its stats say which bundle is in use"
            self.result = OrderResult(self._order_id, "failed", [f"its gateway stopped answering: {cause}"])

    def _process_result(self, result: OrderResult) -> None:
        if result.id == self._order_id and self.is_in_progress:
            self._last_result_at = time.monotonic()
            if result != self.result:
                self._last_progress_at = self._last_result_at
            self.result = result
            if result.state == "receiving" and isinstance(result.detail, int):
                self._send_chunks(result.detail)

    def _send_chunks(self, requested_index: int) -> None:
        is_stalled = self._last_result_at - self._last_progress_at > RESEND_SECONDS
        if is_stalled and not self._connection.pending_publishes:
            self._next_chunk_index, self._last_progress_at = requested_index, self._last_result_at
        first_index = max(self._next_chunk_index, requested_index)
        for index in range(first_index, requested_index + MAX_IN_FLIGHT_CHUNKS):
            if chunk := self._bundle[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]:
                topic = self._topics.get_chunk_topic(self._order_id, str(index))
                self._connection.publish_message(topic, chunk)
                self._next_chunk_index = index + 1


def dispatch_order(
    action: OrderAction,
    sites: Sequence[str] | None,
    settings: Settings,
    signer: OrderSigner,
    bundle: bytes = b"",
    on_change: Callable[[str, OrderResult], None] | None = None,
) -> dict[str, OrderResult]:
    """Send `action` to `sites`, and return each site's final result.

    If `sites` is None, send it to every site that has retained messages on the broker. `bundle` is the
    content for an install action. `on_change` receives a site and its result whenever the state changes.
    """
    site_topics = [SiteTopics(site) for site in sites or ["+"]]
    subscriptions = [name for topics in site_topics for name in (topics.status, topics.stats, topics.results)]
    client_id = f"edgeward-operator-{secrets.token_hex(6)}"
    with closing(BrokerConnection(settings, client_id, subscriptions)) as connection:
        connection.wait_until_connected(CONNECT_TIMEOUT_SECONDS)
        deliveries = _discover_sites(connection, sites, bundle)
        queued, reported_states = list(deliveries.values()), dict[str, str]()
        while (active_count := sum(delivery.is_in_progress for delivery in deliveries.values())) or queued:
            if queued and active_count < MAX_CONCURRENT_SITES:
                queued.pop(0).send_order(action, signer)
            for message in connection.poll_messages(0.05):
                if delivery := deliveries.get(_parse_site(message.topic)):
                    delivery.process_message(message)
            for site, delivery in deliveries.items():
                delivery.check_timeout()
                if on_change and delivery.result and reported_states.get(site) != delivery.result.state:
                    reported_states[site] = delivery.result.state
                    on_change(site, delivery.result)
    return {site: delivery.result for site, delivery in sorted(deliveries.items()) if delivery.result}


def _discover_sites(
    connection: BrokerConnection, sites: Sequence[str] | None, bundle: bytes
) -> dict[str, _SiteDelivery]:
    """Read retained messages until all `sites` are discovered, for at most DISCOVERY_SECONDS."""
    deliveries = {site: _SiteDelivery(site, connection, bundle) for site in sites or ()}
    deadline = time.monotonic() + DISCOVERY_SECONDS
    while time.monotonic() < deadline:
        if sites and all(delivery.is_discovered for delivery in deliveries.values()):
            break
        for message in connection.poll_messages(0.05):
            site = _parse_site(message.topic)
            deliveries.setdefault(site, _SiteDelivery(site, connection, bundle)).process_message(message)
    return deliveries


def _parse_site(topic: str) -> str:
    return topic.split("/")[1]
