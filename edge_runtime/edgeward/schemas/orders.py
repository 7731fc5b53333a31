"""Define signed orders and their results. docs/mqtt.md is the contract."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from edgeward.schemas.commands import Command

ORDER_FORMAT_VERSION = 1
CHUNK_BYTES = 65_536  # hosted brokers limit a message to 128 kB
MAX_ORDER_BYTES = 16_000
MAX_BUNDLE_BYTES = 64_000_000  # compressed
MAX_SHADOW_SECONDS = 7 * 86_400

OrderId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]


class InstallAction(msgspec.Struct, frozen=True, tag="install", forbid_unknown_fields=True):
    """Install the bundle that follows in chunks. The signature covers `sha256`, and so every chunk.

    With a non-zero `shadow_seconds`, the bundle is compared in a shadow run and is not activated.
    """

    sha256: str
    size: Annotated[int, Meta(gt=0, le=MAX_BUNDLE_BYTES)]
    shadow_seconds: Annotated[float, Meta(ge=0, le=MAX_SHADOW_SECONDS)] = 0


class RollbackAction(msgspec.Struct, frozen=True, tag="rollback"):
    """Return to the bundle that was active before the last deployment."""


OrderAction = InstallAction | RollbackAction | Command


class Order(msgspec.Struct, frozen=True, kw_only=True):
    """An action for one site, valid only while the gateway accepts `challenge`."""

    format: int = ORDER_FORMAT_VERSION
    id: OrderId
    site: str
    challenge: str
    action: OrderAction


class SignedOrder(msgspec.Struct, frozen=True):
    """The payload of the `orders` topic."""

    id: OrderId  # repeated outside the signature, so that a refusal can name the order
    order: bytes = b""  # an Order as JSON
    signature: bytes = b""


class OrderResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """The payload of the `results` topic. While `receiving`, `detail` is the next expected chunk index."""

    id: str
    state: Literal["receiving", "testing", "shadowing", "done", "refused", "failed"]
    lines: list[str] = []
    detail: Any = None

    @property
    def is_final(self) -> bool:
        return self.state in ("done", "refused", "failed")
