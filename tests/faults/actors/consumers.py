"""The run's subscriptions: what each is owed, and how it has asked to be sent it."""

import base64
import math
import secrets
import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from outbox_relay import InvalidSignature, verify

TENANTS = (None, "acme", "globex")
PLACED, PAID, COUNTED = PUBLISHED = ("order.placed", "order.paid", "stock.counted")
UNPUBLISHED = "user.password_reset"
LARGE_BATCH = 300
HANDLERS = ("ledger", "batch", "session", "async-session", "django")  # see all_handlers.py


def new_secret():
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


@dataclass
class Terms:
    """How a subscription was set up for a time."""

    batch_size: int
    path: int = 0
    active: bool = True
    secret: str = field(default_factory=new_secret)
    replaced_at: float = math.inf

    def allow(self, path, size, body, headers):
        try:
            verify(body, headers, self.secret)
        except InvalidSignature:
            return False
        return self.active and path == self.path and size <= self.batch_size


class Consumer:
    """`types` of None is every type."""

    def __init__(self, name, tenant, types=None, self_service=False, batch_size=1):
        self.name, self.tenant, self.types, self.self_service = name, tenant, types, self_service
        self._history = [Terms(batch_size)]

    @property
    def terms(self):
        return self._history[-1]

    def terms_since(self, moment):
        """An event that is emitted after a change must never be sent on the earlier terms."""
        return [terms for terms in self._history if terms.replaced_at > moment]

    @contextmanager
    def changing(self, **changes):
        """Yields the new terms. Both they and the old ones hold until the block ends."""
        old = self.terms
        self._history.append(replace(old, **changes))
        yield self.terms
        old.replaced_at = time.monotonic()


def steady_webhooks():
    """The ones that the producers' steady traffic reaches."""
    return [
        Consumer("no-tenant", None),
        Consumer("all-tenants", "*", [PAID], batch_size=20),
        Consumer("acme", "acme", self_service=True),
        Consumer("acme-security", "acme", [UNPUBLISHED]),
        Consumer("globex", "globex", self_service=True, batch_size=5),
    ]
