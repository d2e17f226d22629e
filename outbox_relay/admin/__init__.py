"""What operators do. The commands, the console and its API are thin fronts on `Admin`."""

import copy
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self, TypeVar

from outbox_relay.admin import applying, maintenance, passes, status
from outbox_relay.admin.access import Access, Progress
from outbox_relay.admin.arguments import naming
from outbox_relay.admin.dead_letters import DeadLetters
from outbox_relay.admin.deliveries import Deliveries
from outbox_relay.admin.event_types import EventTypes
from outbox_relay.admin.events import Events
from outbox_relay.admin.records import Change, Finding, HistoryStep, Status
from outbox_relay.admin.subscriptions import Subscriptions
from outbox_relay.admin.tenant_subscriptions import TenantSubscriptions
from outbox_relay.errors import InvalidInput
from outbox_relay.settings import Settings, resolve_settings
from outbox_relay.values.labels import Label
from outbox_relay.values.times import parse_duration

_ALL: Any = object()  # so that a `tenant` that is None by mistake never means everyone


class Admin:
    """Takes `Settings`, or their fields as keywords. With `tenant`, sees only that tenant.

    Each call blocks, and uses a connection of its own, so one `Admin` serves many threads.
    With `connection`, calls run in the transaction that is open on that, and follow its commit.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        tenant: Label = _ALL,
        connection: object = None,
        **overrides: Any,
    ) -> None:
        if connection is not None and settings is None:
            overrides.setdefault("database_url", "")  # it is never used
        self.settings = resolve_settings(settings, overrides)
        access = self._new_access(connection)
        self._work_through(access if tenant is _ALL else access.narrowed_to(tenant))

    def _new_access(self, connection: object) -> Access:
        return Access(self.settings, connection)

    def _work_through(self, access: Access) -> None:
        self._access = access
        self.subscriptions = (TenantSubscriptions if access.scope else Subscriptions)(access)
        self.events = Events(access)
        self.event_types = EventTypes(access)
        self.deliveries = Deliveries(access)
        self.dead_letters = DeadLetters(access)

    def for_tenant(self, tenant: Label) -> Self:
        """The same, but seeing only that tenant."""
        return with_access(self, self._access.narrowed_to(tenant))

    def status(self, *, limit: int | None = None) -> Status:
        """Backlog, rates, relays, and the health of the `limit` worst subscriptions, or of all."""
        return status.read_status(self._access, limit)

    def portal_token(self, ttl: str | timedelta = "1h") -> str:
        """Signs this tenant in at the portal's `/#token=…`, and is a bearer token for its API."""
        self._access.require_one_tenant("portal_token")
        with naming("ttl"):
            if not (life := parse_duration(ttl)):
                raise InvalidInput("must be longer than 0")
        return passes.Passes(self._access, passes.PORTAL_TOKEN).issue(life) or ""

    def revoke_portal_tokens(self) -> int:
        """Ends this tenant's tokens and their sessions, and returns how many there were of both."""
        self._access.require_one_tenant("revoke_portal_tokens")
        return passes.revoke_all(self._access)

    def apply(
        self,
        wanted: Mapping[str, Any],
        *,
        dry_run: bool = False,
        prune: bool = False,
        force: bool = False,
    ) -> list[Change]:
        """Makes the database match the lists `subscriptions` and `event_types`. All or nothing."""
        return applying.apply(self._access, wanted, dry_run, prune, force)

    def sanitize(self) -> int:
        """For a restored copy: drops queues, secrets and keys. Returns how many it has paused."""
        return maintenance.sanitize(self._access)

    def history(self, span: str | timedelta = "1h") -> list[HistoryStep]:
        """Deliveries, failures and latency over the last `span`, in sixty steps."""
        return status.read_history(self._access, parse_duration(span))

    def doctor(self, long_transaction: str | timedelta = "5m") -> list[Finding]:
        """One finding a check: `check`, `ok`, `detail` and `mend`."""
        from outbox_relay.admin.doctor import examine

        return examine(self._access, parse_duration(long_transaction))

    def migrate(self, *, inbox_only: bool = False) -> int:
        """Brings the schema up to date, and returns the version that it found."""
        return maintenance.migrate(self._access, inbox_only)

    def prune(
        self, older_than: str | timedelta | None = None, *, progress: Progress | None = None
    ) -> int:
        """Deletes the events that finished longer ago than this, or than the retention time."""
        age = self.settings.retention if older_than is None else parse_duration(older_than)
        return maintenance.prune(self._access, age, progress)

    def prune_inbox(self, older_than: str | timedelta, *, progress: Progress | None = None) -> int:
        return maintenance.prune_inbox(self._access, parse_duration(older_than), progress)

    def rekey(self, *, progress: Progress | None = None) -> int:
        """Seals every secret with the newest key. Returns how many subscriptions there were."""
        return maintenance.rekey(self._access, progress)


AnyAdmin = TypeVar("AnyAdmin", bound=Admin)


def access_of(admin: Admin) -> Access:
    """For this package's own fronts, like `with_access`."""
    return admin._access


def with_access(admin: AnyAdmin, access: Access) -> AnyAdmin:
    other = copy.copy(admin)
    other._work_through(access)
    return other
