"""Several events in one request."""

import hashlib
from uuid import UUID

from outbox_relay.destinations.contract import Delivery
from outbox_relay.destinations.envelopes import Envelope


def size_in_batch(envelope: Envelope, delivery: Delivery) -> int:
    """With its closing brace and the comma or bracket that follows."""
    return len(envelope.head(delivery)) + len(delivery.payload) + 2


def batch_message(envelope: Envelope, batch: list[Delivery]) -> tuple[str, bytes]:
    body = b"[%b]" % b",".join(map(envelope.wrap, batch))
    return derived_id(",".join([delivery.id for delivery in batch])), body


def derived_id(parts: str) -> str:
    return str(UUID(bytes=hashlib.sha256(parts.encode()).digest()[:16]))
