"""Several events in one request."""

import hashlib
from uuid import UUID

from outbox_relay.destinations.contract import Delivery
from outbox_relay.destinations.envelopes import standard, standard_head


def size_in_batch(delivery: Delivery) -> int:
    """With its closing brace and the comma or bracket that follows."""
    return len(standard_head(delivery)) + len(delivery.payload) + 2


def batch_message(batch: list[Delivery]) -> tuple[str, bytes]:
    body = b"[%b]" % b",".join([standard(delivery) for delivery in batch])
    return derived_id(",".join([delivery.id for delivery in batch])), body


def derived_id(parts: str) -> str:
    return str(UUID(bytes=hashlib.sha256(parts.encode()).digest()[:16]))
