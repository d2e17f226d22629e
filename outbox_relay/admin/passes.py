"""Portal tokens, and browsers' sessions.

A pass is sealed, so that a false one is refused without a query. Postgres holds only its digest,
so that every process sees it end, and no dump reveals it.
"""

import hashlib
from datetime import timedelta

from outbox_relay.admin.access import Access
from outbox_relay.db.queries import load_queries
from outbox_relay.subscriptions.keyring import CannotOpen, is_sealed

_SQL = load_queries("passes")
_SEALED_PREFIX, _PREFIX = "sealed.v1.", "obx_"
PORTAL_TOKEN = "portal token"


class Passes:
    """Those of one purpose. No other purpose's is taken for one of them."""

    def __init__(self, access: Access, purpose: str) -> None:
        self._access, self._purpose = access, purpose

    def issue(self, ttl: timedelta | None = None, *, parent: str | None = None) -> str | None:
        """Good for `ttl`, or for as long as `parent`. None if that has ended."""
        sealed = self._access.keyring.seal(self._access.scope or "", self._purpose)
        text = _PREFIX + sealed.removeprefix(_SEALED_PREFIX)
        with self._access.session() as session:
            terms = {"ttl": ttl, "parent": parent and digest(parent)}
            return text if session.rows(_SQL["issue"], digest=digest(text), **terms) else None

    def holder(self, text: str) -> str | None:
        """The tenant that it was issued to, or "" for none. It may have ended since."""
        sealed = _SEALED_PREFIX + text.removeprefix(_PREFIX)
        try:
            return self._access.keyring.open(sealed, self._purpose) if is_sealed(sealed) else None
        except CannotOpen:
            return None

    def stands(self, text: str) -> bool:
        with self._access.session() as session:
            return bool(session.rows(_SQL["check"], digest=digest(text)))

    def end(self, text: str) -> None:
        with self._access.session() as session:
            session.rows(_SQL["end"], digest=digest(text))


def revoke_all(access: Access) -> int:
    """A session that was being opened meanwhile shows only to the next statement."""
    total = 0
    with access.session() as session:
        while revoked := len(session.rows(_SQL["revoke"])):
            total += revoked
    return total


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
