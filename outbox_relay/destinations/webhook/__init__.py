"""Signed HTTP requests."""

import asyncio
from collections.abc import Iterator

from outbox_relay.destinations.contract import Destination, Kind, Problem, Resources
from outbox_relay.destinations.webhook import checks
from outbox_relay.destinations.webhook.destination import WebhookDestination
from outbox_relay.destinations.webhook.tls import TlsIdentity, has_own_tls, load_identities
from outbox_relay.destinations.webhook.transport import Transport
from outbox_relay.settings import Settings
from outbox_relay.subscriptions.loading import Subscription


class Webhooks(Kind):
    checks = ("secrets", "addresses", "certificates")

    def __init__(self, resources: Resources) -> None:
        self._transport = Transport(resources.settings, resources.sockets)

    @property
    def abilities(self) -> list[str]:
        return ["webhook"]

    async def open(self, subscription: Subscription) -> Destination:
        identities = [TlsIdentity()]
        if has_own_tls(subscription):
            identities = await asyncio.to_thread(load_identities, subscription)
        return WebhookDestination(subscription, self._transport, identities)

    async def aclose(self) -> None:
        await self._transport.aclose()

    @classmethod
    def examine(cls, settings: Settings, subscriptions: list[Subscription]) -> Iterator[Problem]:
        yield from checks.client_keys(subscriptions)
        yield from checks.addresses(settings, subscriptions)
        yield from checks.certificates(subscriptions)
