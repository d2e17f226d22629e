"""Request headers, signatures included."""

import base64
import hmac
import time
from collections.abc import MutableMapping
from urllib.parse import unquote_to_bytes

from aiohttp import hdrs
from multidict import CIMultiDict, istr
from yarl import URL

from outbox_relay.db.rows import Trace
from outbox_relay.destinations.contract import Delivery
from outbox_relay.destinations.envelopes import Envelope
from outbox_relay.subscriptions.loading import Subscription
from outbox_relay.subscriptions.signing import signer
from outbox_relay.version import VERSION

# An istr is folded to lower case once, rather than at each of aiohttp's many lookups.
_TRACEPARENT, _TRACESTATE = istr("traceparent"), istr("tracestate")
_ID, _TIMESTAMP, _SIGNATURE, _ATTEMPT = (
    istr(f"webhook-{name}") for name in ("id", "timestamp", "signature", "attempt")
)


class HeaderWriter:
    def __init__(self, subscription: Subscription, url: URL, envelope: Envelope) -> None:
        settings = subscription.settings
        self._secret, self._old_secrets = settings["secret"], subscription.old_secrets[::-1]
        self._sign = signer(self._secret, settings["signing"])
        self._old_signers = [
            signer(old["secret"], old.get("signing", "hmac")) for old in self._old_secrets
        ]
        self._body_style, is_batched = settings["body_signature"], settings["batch_size"] > 1
        self._prefix = settings["header_prefix"] or (self._body_style and "X-Webhook")
        self._fixed: CIMultiDict[str] = CIMultiDict(
            {
                hdrs.CONTENT_TYPE: envelope.batch_content_type
                if is_batched
                else envelope.content_type,
                hdrs.USER_AGENT: f"outbox-relay/{VERSION}",
                hdrs.ACCEPT_ENCODING: "identity",  # the start of a failed answer is kept, to read
            }
        )
        if login := basic_login(url):
            self._fixed[hdrs.AUTHORIZATION] = login
        self._fixed.update(settings["headers"] or {})
        self.secret_names = (hdrs.AUTHORIZATION, *(settings["headers"] or ()))

    def write(
        self, message_id: str, body: bytes, batch: list[Delivery], now: float
    ) -> CIMultiDict[str]:
        timestamp = str(int(now))
        signature = self._sign(message_id, timestamp, body)
        oldest_secret = self._secret
        if self._old_secrets:
            for old, sign in zip(self._old_secrets, self._old_signers, strict=True):
                if now < old["until"]:
                    signature += " " + sign(message_id, timestamp, body)
                    if old.get("signing") != "ed25519":
                        oldest_secret = old["secret"]

        headers = self._fixed.copy()
        headers[_ID] = message_id
        headers[_TIMESTAMP] = timestamp
        headers[_SIGNATURE] = signature
        headers[_ATTEMPT] = attempt = str(batch[0].attempts + 1)
        if prefix := self._prefix:
            headers[f"{prefix}-Delivery-Id"] = message_id
            headers[f"{prefix}-Timestamp"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))
            headers[f"{prefix}-Attempt"] = attempt
            if all(delivery.type == batch[0].type for delivery in batch):
                headers[f"{prefix}-Event"] = batch[0].type
        if style := self._body_style:
            # There is room for one signature, so it keeps the secret that receivers surely have.
            digest = hmac.digest(oldest_secret.encode(), body, "sha256").hex()
            headers[f"{prefix}-Signature"] = digest if style == "hex" else f"sha256={digest}"
        return headers


def basic_login(url: URL) -> str | None:
    if not (url.raw_user or url.raw_password):
        return None
    login = unquote_to_bytes(f"{url.raw_user or ''}:{url.raw_password or ''}")
    return f"Basic {base64.b64encode(login).decode()}"


def add_trace(headers: MutableMapping[str, str], trace: Trace) -> None:
    headers[_TRACEPARENT] = trace.traceparent
    if trace.tracestate:
        headers[_TRACESTATE] = trace.tracestate
