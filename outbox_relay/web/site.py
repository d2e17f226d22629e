"""What one console or portal holds, and where a request stands in it."""

import copy
from collections import deque
from typing import Annotated

from anyio import CapacityLimiter, to_thread
from fastapi import Depends, Request

from outbox_relay.admin import Admin, access_of, with_access
from outbox_relay.admin.passes import PORTAL_TOKEN, Passes, digest
from outbox_relay.admin.records import TestResult
from outbox_relay.web.connections import Connections
from outbox_relay.web.fairness import Turns


class Site:
    """Without an admin token it is a portal."""

    def __init__(self, admin: Admin, admin_token: str | None) -> None:
        self.settings, self.admin_token = admin.settings, admin_token
        self.is_portal = admin_token is None
        self.cookie = "outbox_portal" if self.is_portal else "outbox_session"
        self.turns, connections = Turns(), Connections()
        self.ended: deque[str] = deque(maxlen=1000)  # passes, which then cost their tenant nothing
        self._test_threads = CapacityLimiter(500)
        self.keyring = access_of(admin).keyring  # fails now if there is no key
        self.reading, writing = (copy.copy(access_of(admin)) for _ in range(2))
        self.reading.connect, writing.connect = connections.to_read, connections.to_write
        self._reader, self._writer = with_access(admin, self.reading), with_access(admin, writing)

    def admin(self, tenant: str, writes: bool) -> Admin:
        admin = self._writer if writes else self._reader
        return admin.for_tenant(tenant) if self.is_portal else admin

    async def test(self, admin: Admin, subscription: str) -> TestResult:
        """Not on the usual few threads, since an endpoint may hang."""
        send = admin.subscriptions.test
        return await to_thread.run_sync(send, subscription, limiter=self._test_threads)

    @property
    def portal_tokens(self) -> Passes:
        return Passes(self.reading, PORTAL_TOKEN)

    def sessions(self, tenant: str = "") -> Passes:
        """A console's end when its token changes."""
        purpose = f"console {digest(self.admin_token)}" if self.admin_token else "portal session"
        return Passes(self.reading.narrowed_to(tenant) if tenant else self.reading, purpose)


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def own_path(request: Request) -> str:
    """Without the prefix under which the application is mounted."""
    path: str = request.scope["path"]
    prefix = request.scope.get("root_path", "")
    return path.removeprefix(prefix) if path.startswith(f"{prefix}/") else path


def way_to_root(request: Request) -> str:
    """Every link is relative, so that it works under a prefix that only a proxy knows."""
    escaped_slashes = (request.scope.get("raw_path") or b"").lower().count(b"%2f")
    return "../" * (own_path(request).count("/") - escaped_slashes - 1) or "./"


async def _admin(request: Request) -> Admin:
    """The only one that routes have, so none of the portal's can see past its tenant."""
    return site_of(request).admin(request.state.tenant, writes=request.method != "GET")


TheAdmin = Annotated[Admin, Depends(_admin)]
