"""Signed HTTP requests."""

import asyncio
import time
from collections.abc import Iterator

from outbox_relay.destinations.contract import (
    Delivery,
    Destination,
    Kind,
    Preview,
    Problem,
    Resources,
)
from outbox_relay.destinations.envelopes import envelope_of
from outbox_relay.destinations.webhook import checks
from outbox_relay.destinations.webhook.addresses import parse_url
from outbox_relay.destinations.webhook.batches import batch_message
from outbox_relay.destinations.webhook.destination import WebhookDestination
from outbox_relay.destinations.webhook.headers import HeaderWriter
from outbox_relay.destinations.webhook.tls import TlsIdentity, has_own_tls, load_identities
from outbox_relay.destinations.webhook.transport import Transport
from outbox_relay.settings import Settings
from outbox_relay.subscriptions.loading import Subscription
from outbox_relay.subscriptions.model import HIDDEN


class Webhooks(Kind):
    checks = ("secrets", "addresses", "certificates", "proxy")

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
    def preview(cls, subscription: Subscription, delivery: Delivery) -> Preview | None:
        settings, envelope = subscription.settings, envelope_of(subscription)
        message_id, body = delivery.id, envelope.wrap(delivery)
        if settings["batch_size"] > 1:
            message_id, body = batch_message(envelope, [delivery])
        url = parse_url(settings["url"])
        writer = HeaderWriter(subscription, url, envelope)
        headers = writer.write(message_id, body, [delivery], time.time())
        for name in list(headers):
            if name.lower().endswith(("-signature", "-timestamp", "authorization")):
                headers[name] = HIDDEN
        if settings["oauth2"]:
            headers["Authorization"] = f"Bearer {HIDDEN}"
        return Preview(settings["url"], headers, body)

    @classmethod
    def examine(cls, settings: Settings, subscriptions: list[Subscription]) -> Iterator[Problem]:
        yield from checks.client_keys(subscriptions)
        if not (settings.proxy_url and settings.proxy_guards):
            yield from checks.addresses(settings, subscriptions)
        yield from checks.proxy(settings)
        yield from checks.certificates(subscriptions)
