"""Signed HTTP requests."""

import asyncio
import time
from collections.abc import Awaitable, Mapping
from functools import partial

from yarl import URL

from outbox_relay.destinations.webhook.chunks import split_into_chunks
from outbox_relay.destinations.webhook.envelopes import ENVELOPES, batch_message
from outbox_relay.destinations.webhook.headers import HeaderWriter, add_trace
from outbox_relay.destinations.webhook.tls import TlsIdentity, load_identities
from outbox_relay.destinations.webhook.transport import Target, Transport
from outbox_relay.errors import InvalidInput
from outbox_relay.records import Answer, Delivery, Message, Subscription, Trace

_SMALL = 2048  # bytes; a prepared body is a second copy of the payload
_FRESH_SECONDS = 1  # the grain of webhook-timestamp


class WebhookDestination:
    runs_user_code = False

    def __init__(
        self, subscription: Subscription, transport: Transport, identities: list[TlsIdentity]
    ) -> None:
        url = parse_url(subscription.url)
        self.host = f"{url.raw_host}:{url.port}"
        self._subscription = subscription
        self._wrap = ENVELOPES[subscription.envelope]
        self._headers = HeaderWriter(subscription, url)
        self._post = transport.post
        target = partial(
            Target,
            url=url.with_user(None).with_fragment(None),
            timeout=subscription.timeout,
            pins=subscription.pinned_cert_sha256,
        )
        self._target, *self._fallbacks = (target(tls=identity) for identity in identities)

    def prepare(self, deliveries: list[Delivery]) -> None:
        """Signing a whole claim in one loop takes half as long as doing it between requests."""
        if self._subscription.batch_size == 1:
            now = time.time()
            for delivery in deliveries:
                if delivery.size <= _SMALL:
                    delivery.message = self._sign([delivery], now)

    def send(self, batch: list[Delivery], trace: Trace | None) -> Awaitable[Answer]:
        first, now = batch[0], time.time()
        message, first.message = first.message, None
        if not message or now - message.signed_at > _FRESH_SECONDS:
            message = self._sign(batch, now)
        if trace:
            add_trace(message.headers, trace)
        if self._fallbacks or first.chunks:
            return self._post_and_follow_up(first, message.headers, message.body)
        return self._post(self._target, message.headers, message.body)

    def _sign(self, batch: list[Delivery], now: float) -> Message:
        first = batch[0]
        if self._subscription.batch_size > 1:
            message_id, body = batch_message(batch)
        elif first.chunks:
            message_id, body = first.chunks[first.chunks_sent]
        else:
            message_id, body = first.id, self._wrap(first)
            if len(body) > first.size_cap and self._subscription.envelope == "event":
                first.chunks = split_into_chunks(first)
                message_id, body = first.chunks[first.chunks_sent]
        return Message(now, self._headers.write(message_id, body, batch, now), body)

    async def _post_and_follow_up(
        self, first: Delivery, headers: Mapping[str, str], body: bytes
    ) -> Answer:
        answer = await self._post(self._target, headers, body)
        for fallback in self._fallbacks:
            if answer.tls_reason == "handshake_failure" and time.time() < fallback.tls.until:
                answer = await self._post(fallback, headers, body)

        if first.chunks and not answer.error_code and first.chunks_sent + 1 < len(first.chunks):
            return Answer(status=answer.status, more_chunks=True)
        return answer


async def open_webhook(subscription: Subscription, transport: Transport) -> WebhookDestination:
    identities = [TlsIdentity()]
    if subscription.clients or subscription.ca_pem or subscription.pinned_cert_sha256:
        identities = await asyncio.to_thread(load_identities, subscription)
    return WebhookDestination(subscription, transport, identities)


def parse_url(text: str) -> URL:
    """Keeps the path and query as they were written, since some receivers sign or route by them."""
    try:
        tidy = URL(text)
    except ValueError:
        raise InvalidInput("the host of url is not a valid name or address") from None
    if not text.isascii():
        return tidy
    written = URL(text, encoded=True)
    return URL(f"{tidy.scheme}://{tidy.raw_authority}{written.raw_path_qs}", encoded=True)
