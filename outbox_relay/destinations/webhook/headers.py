"""Request headers, signatures included."""

import base64
import hmac
import time
from urllib.parse import unquote_to_bytes

from multidict import CIMultiDict
from yarl import URL

from outbox_relay.records import Delivery, Subscription, Trace
from outbox_relay.signing import sign, signer
from outbox_relay.version import VERSION


class HeaderWriter:
    def __init__(self, subscription: Subscription, url: URL) -> None:
        self._subscription = subscription
        self._key = signer(subscription.secret)
        self._prefix = subscription.header_prefix or (subscription.body_signature and "X-Webhook")
        self._fixed = CIMultiDict(
            {
                "Content-Type": "application/json",
                "User-Agent": f"outbox-relay/{VERSION}",
                "Accept-Encoding": "identity",  # the start of a failed answer is kept, to be read
            }
        )
        if url.raw_user or url.raw_password:
            login = unquote_to_bytes(f"{url.raw_user or ''}:{url.raw_password or ''}")
            self._fixed["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        self._fixed.update(subscription.headers or {})

    def write(
        self, message_id: str, body: bytes, batch: list[Delivery], trace: Trace | None
    ) -> CIMultiDict[str]:
        now = time.time()
        timestamp = str(int(now))
        signature = sign(self._key, message_id, timestamp, body)
        oldest_secret = self._subscription.secret
        for old in reversed(self._subscription.old_secrets):
            if now < old.until:
                signature += " " + sign(signer(old.secret), message_id, timestamp, body)
                oldest_secret = old.secret

        headers = self._fixed.copy()
        headers["webhook-id"] = message_id
        headers["webhook-timestamp"] = timestamp
        headers["webhook-signature"] = signature
        headers["webhook-attempt"] = attempt = str(batch[0].attempts + 1)
        if trace:
            headers["traceparent"] = trace.traceparent
            if trace.tracestate:
                headers["tracestate"] = trace.tracestate
        if prefix := self._prefix:
            headers[f"{prefix}-Delivery-Id"] = message_id
            headers[f"{prefix}-Timestamp"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))
            headers[f"{prefix}-Attempt"] = attempt
            if all(delivery.type == batch[0].type for delivery in batch):
                headers[f"{prefix}-Event"] = batch[0].type
        if style := self._subscription.body_signature:
            # There is room for one signature, so it keeps the secret that receivers surely have.
            digest = hmac.digest(oldest_secret.encode(), body, "sha256").hex()
            headers[f"{prefix}-Signature"] = digest if style == "hex" else f"sha256={digest}"
        return headers
