"""What operators do. The commands, the console and its API are thin fronts on `Admin`."""

from datetime import timedelta
from typing import Any

from outbox_relay.admin import maintenance, status
from outbox_relay.admin.access import Access, Progress
from outbox_relay.admin.dead_letters import DeadLetters
from outbox_relay.admin.event_types import EventTypes
from outbox_relay.admin.events import Events
from outbox_relay.admin.records import Finding, HistoryStep, Status
from outbox_relay.admin.subscriptions import Subscriptions
from outbox_relay.admin.tenant_subscriptions import TenantSubscriptions
from outbox_relay.settings import Settings, resolve_settings
from outbox_relay.values.labels import Label
from outbox_relay.values.times import parse_duration

_ALL: Any = object()  # so that a `tenant` that is None by mistake never means everyone


class Admin:
    """Takes `Settings`, or their fields as keywords. With `tenant`, sees only that tenant.

    Each call blocks, and uses a connection of its own, so one `Admin` serves many threads.
    With `connection`, calls run in the transaction that is open on that, and follow its commit.
    """

    _access_kind = Access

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
        self._access = self._access_kind(self.settings, connection)
        if tenant is not _ALL:
            self._access.narrow_to(tenant)
        self.subscriptions = (Subscriptions if tenant is _ALL else TenantSubscriptions)(
            self._access
        )
        self.events = Events(self._access)
        self.event_types = EventTypes(self._access)
        self.dead_letters = DeadLetters(self._access)

    def status(self) -> Status:
        """Backlog, rates, relays, and each subscription's health, worst first."""
        return status.read_status(self._access)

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
