"""Where deliveries go. A subscription's URL scheme chooses the kind."""

from collections.abc import Awaitable, Mapping
from typing import Protocol

from outbox_relay.destinations.handler import Borrow, Handler, HandlerDestination
from outbox_relay.destinations.webhook import open_webhook
from outbox_relay.destinations.webhook.transport import Transport
from outbox_relay.keyring import CannotOpen
from outbox_relay.records import Answer, Delivery, Subscription, Trace
from outbox_relay.settings import Settings


class Destination(Protocol):
    """One subscription's way out."""

    host: str  # destinations with the same host share its slots
    runs_user_code: bool  # which can kill the process

    def prepare(self, deliveries: list[Delivery]) -> None:
        """Does what it can ahead of `send`, for deliveries that have just been claimed."""

    def send(self, batch: list[Delivery], trace: Trace | None) -> Awaitable[Answer]:
        """Makes one request, within the subscription's time-out. A failure is an `Answer`."""


class Destinations:
    def __init__(self, settings: Settings, handlers: Mapping[str, Handler], borrow: Borrow) -> None:
        self._transport, self._handlers, self._borrow = Transport(settings), handlers, borrow

    async def open(self, subscription: Subscription) -> Destination:
        scheme, _, name = subscription.url.partition(":")
        if scheme != "handler":
            return await open_webhook(subscription, self._transport)
        if name not in self._handlers:
            raise CannotOpen(f"this relay has no handler named {name}")
        return HandlerDestination(subscription, self._handlers[name], self._borrow)

    async def aclose(self) -> None:
        await self._transport.aclose()
