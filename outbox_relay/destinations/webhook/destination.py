"""One subscription's requests: their bodies, signatures, chunks and fallbacks."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Iterable, MutableMapping
from functools import partial

from aiohttp import hdrs
from msgspec import Struct
from msgspec.structs import replace

from outbox_relay.db.rows import Trace
from outbox_relay.destinations.contract import Delivery, Destination, Result
from outbox_relay.destinations.envelopes import envelope_of, untransformable
from outbox_relay.destinations.webhook.addresses import parse_url
from outbox_relay.destinations.webhook.batches import batch_message, size_in_batch
from outbox_relay.destinations.webhook.chunks import split_into_chunks
from outbox_relay.destinations.webhook.failures import is_client_error
from outbox_relay.destinations.webhook.headers import HeaderWriter, add_trace
from outbox_relay.destinations.webhook.oauth2 import Token, Tokens
from outbox_relay.destinations.webhook.tls import TlsIdentity, for_another_server
from outbox_relay.destinations.webhook.transport import Target, Transport
from outbox_relay.subscriptions.keeping import origin
from outbox_relay.subscriptions.loading import Subscription
from outbox_relay.subscriptions.transforms import TransformFailed

_SMALL = 2048  # bytes; a prepared body is a second copy of the payload
_FRESH_SECONDS = 1  # the grain of webhook-timestamp


class _Message(Struct, gc=False):
    """A signed request. It is kept in `Delivery.prepared`."""

    signed_at: float
    headers: MutableMapping[str, str]
    body: bytes
    chunks: list[tuple[str, bytes]] | None  # all of the delivery's ids and bodies


class WebhookDestination(Destination):
    def __init__(
        self, subscription: Subscription, transport: Transport, identities: list[TlsIdentity]
    ) -> None:
        settings = subscription.settings
        self._url = url = parse_url(settings["url"])
        self.host = f"{url.raw_host}:{url.port}"
        self._envelope = envelope = envelope_of(subscription)
        self._wrap, self._is_chunked = envelope.wrap, settings["envelope"] == "event"
        self._is_batched = settings["batch_size"] > 1
        self._retries_client_errors = settings["retry_client_errors"]
        self._headers = HeaderWriter(subscription, url, envelope)
        self._post = transport.post
        target = partial(
            Target,
            url=url.with_user(None).with_fragment(None),
            timeout=subscription.timeout,
            pins=tuple(settings["pinned_cert_sha256"] or ()) or None,
            is_customers=settings["self_service"],
            secret_headers=self._headers.secret_names,
        )
        self._target, *self._fallbacks = (target(tls=identity) for identity in identities)
        self._tokens = None
        if client := settings["oauth2"]:
            server = _token_server(subscription, client["token_url"], self._target)
            self._tokens = Tokens(client, partial(self._post, server))

    def prepare(self, deliveries: list[Delivery]) -> None:
        """Signing a whole claim in one loop takes half as long as doing it between requests."""
        if not self._is_batched:
            now = time.time()
            for delivery in deliveries:
                if delivery.size <= _SMALL:
                    delivery.prepared = self._sign([delivery], now)

    def fit(self, deliveries: Iterable[Delivery]) -> int:
        count, size = 0, 1  # the opening bracket
        for delivery in deliveries:
            if not count:
                cap = delivery.size_cap
            if (size := size + size_in_batch(self._envelope, delivery)) > cap:
                break
            count += 1
        return max(count, 1)

    def may_crash(self, delivery: Delivery) -> bool:
        return delivery.size > delivery.size_cap  # splitting it takes many times its size

    def send(self, batch: list[Delivery], trace: Trace | None) -> Awaitable[Result]:
        if self._tokens:
            return self._send_with_token(self._tokens, batch, trace)
        return self._send(batch, trace, None)

    async def _send_with_token(
        self, tokens: Tokens, batch: list[Delivery], trace: Trace | None
    ) -> Result:
        token = tokens.at_hand() or await tokens.get()
        if isinstance(token, Result):
            return token
        result = await self._send(batch, trace, token)
        if result.status == 401 and (other := await tokens.replace(token)):
            if isinstance(other, Result):
                return other
            token, result = other, await self._send(batch, trace, other)
        if result.status and result.status != 401:
            token.doubted_until = 0
        return result

    def _send(
        self, batch: list[Delivery], trace: Trace | None, token: Token | None
    ) -> Awaitable[Result]:
        first, now = batch[0], time.time()
        message: _Message | None = first.prepared
        if not message or message.chunks or now - message.signed_at > _FRESH_SECONDS:
            try:
                message = first.prepared = self._sign(batch, now)
            except TransformFailed as error:
                return asyncio.sleep(0, untransformable(error))
        if token:
            message.headers[hdrs.AUTHORIZATION] = token.header
        if trace:
            add_trace(message.headers, trace)
        if message.chunks or self._fallbacks or not self._retries_client_errors:
            return self._post_and_follow_up(first, message, len(batch))
        return self._post(self._target, message.headers, message.body)

    def span_attributes(self, first: Delivery, result: Result | None) -> dict[str, str | int]:
        # No url.full: many endpoints keep a token in the path.
        attributes: dict[str, str | int] = {
            "http.request.method": "POST",
            "server.address": self._url.raw_host or "",
            "server.port": self._url.port or 0,
        }
        if first.attempts:
            attributes["http.request.resend_count"] = first.attempts
        if first.prepared and len(first.prepared.chunks or ()) > 1:
            attributes["outbox.chunk.index"] = first.chunks_sent
        if result and result.status:
            attributes["http.response.status_code"] = result.status
            if result.error_code:
                attributes["error.type"] = str(result.status)
        return attributes

    def _sign(self, batch: list[Delivery], now: float) -> _Message:
        first = batch[0]
        chunks = first.prepared and first.prepared.chunks
        if self._is_batched:
            message_id, body = batch_message(self._envelope, batch)
        elif not chunks:
            message_id, body = first.id, self._wrap(first)
            if self._is_chunked and len(body) > first.size_cap:
                chunks = split_into_chunks(first)
        if chunks:
            message_id, body = chunks[first.chunks_sent]
        return _Message(now, self._headers.write(message_id, body, batch, now), body, chunks)

    async def _post_and_follow_up(self, first: Delivery, message: _Message, events: int) -> Result:
        result = await self._post(self._target, message.headers, message.body)
        for fallback in self._fallbacks:
            if result.tls_reason == "handshake_failure" and time.time() < fallback.tls.until:
                result = await self._post(fallback, message.headers, message.body)

        if result.verdict == "done" and first.chunks_sent + 1 < len(message.chunks or ()):
            return replace(result, verdict="more")
        if not self._retries_client_errors and events == 1 and is_client_error(result):
            return replace(result, verdict="rejected")
        return result


def _token_server(subscription: Subscription, token_url: str, endpoint: Target) -> Target:
    url = parse_url(token_url).with_fragment(None)
    target = dataclasses.replace(endpoint, url=url, keeps_answer=True)
    if origin(token_url) == origin(subscription.settings["url"]):
        return target
    return dataclasses.replace(target, tls=for_another_server(subscription), pins=None)
