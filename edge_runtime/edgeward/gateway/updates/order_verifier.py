"""Accept only the orders that a trusted key recently signed for this site, and each of them only once.

An order quotes a random challenge from the gateway's stats. A challenge expires after a few minutes and when
the process exits, so replay protection depends on neither the date nor the disk.
"""

import secrets
from collections import deque

from edgeward.base.errors import InputError
from edgeward.base.versioned_json import decode_versioned_json
from edgeward.config.settings import Settings
from edgeward.schemas.orders import ORDER_FORMAT_VERSION, Order, SignedOrder

CHALLENGE_ROTATION_SECONDS = 150.0  # a challenge stays valid for one more period after it is replaced


class OrderVerifier:
    """Issues challenges, and verifies orders against `settings.trusted_keys`."""

    def __init__(self, settings: Settings) -> None:
        self._site, self._trust_store = settings.site, None
        if settings.trusted_keys:
            from edgeward.gateway.updates.keys import TrustStore  # lazy: `cryptography` takes memory

            self._trust_store = TrustStore(settings.trusted_keys)
        # Each valid challenge, with the ids of the orders that have quoted it.
        self._challenges: deque[tuple[str, set[str]]] = deque(maxlen=2)
        self._rotate_at = 0.0

    def issue_challenge(self, now: float) -> str | None:
        """Return the current challenge, rotating it when due, or None if no key is trusted."""
        if self._trust_store is None:
            return None
        if now >= self._rotate_at:
            self._challenges.append((secrets.token_hex(16), set()))
            self._rotate_at = now + CHALLENGE_ROTATION_SECONDS
        return self._challenges[-1][0]

    def verify_order(self, signed_order: SignedOrder) -> tuple[Order, str]:
        """Return the order and the path of the key that signed it, or raise InputError.

        The order is parsed only after its signature is verified.
        """
        if self._trust_store is None:
            raise InputError(
                "remote orders are off, as the gateway trusts no key. Start it with --trust KEY.pub."
            )
        if not signed_order.signature:
            raise InputError("the order is not signed")
        key_path = self._trust_store.find_signing_key(signed_order.order, signed_order.signature)
        if key_path is None:
            raise InputError("the order was changed, or signed with a key that the gateway does not trust")
        order = decode_versioned_json(signed_order.order, Order, ORDER_FORMAT_VERSION, "the order")
        if order.site != self._site:
            raise InputError(f"the order is for the site {order.site!r}")
        used_order_ids = dict(self._challenges).get(order.challenge)
        if used_order_ids is None or order.id in used_order_ids or order.id != signed_order.id:
            raise InputError("the order is a replay, or older than the gateway's last start. Give it again.")
        used_order_ids.add(order.id)
        return order, key_path
