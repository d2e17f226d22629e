"""Where deliveries go. A subscription's URL scheme chooses the kind."""

from typing import Protocol

from outbox_relay.records import Answer, Delivery, Trace


class Destination(Protocol):
    """One subscription's way out."""

    host: str  # destinations with the same host share its slots

    async def send(self, batch: list[Delivery], trace: Trace | None) -> Answer:
        """Makes one request, within the subscription's time-out. A failure is an `Answer`."""
