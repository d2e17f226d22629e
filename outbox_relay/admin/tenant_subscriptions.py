"""A tenant's operations on subscriptions. The queries confine it to its own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Unpack

from outbox_relay.admin.access import Row, Session
from outbox_relay.admin.records import Subscription
from outbox_relay.admin.subscription_search import EVERY_SUBSCRIPTION
from outbox_relay.admin.subscriptions import Subscriptions
from outbox_relay.db.queries import load_queries
from outbox_relay.errors import InvalidInput
from outbox_relay.subscriptions.keeping import NOTHING_STORED, origin
from outbox_relay.subscriptions.model import FIELDS, SELF_SERVICE_CEILING, NewSettings
from outbox_relay.subscriptions.reading import read_settings
from outbox_relay.values.times import parse_duration

_SQL, _OF_TENANTS = load_queries("subscriptions"), load_queries("tenants")
_LONGEST_TIMEOUT = timedelta(minutes=1)  # a request that hangs holds a slot that all tenants share
_MOST_ENTRIES, _MOST_TYPES, _MOST_CHARACTERS = 100, 1000, 65_536  # of one setting
# The secret stays, since requests are only signed with it.
_CREDENTIALS = [
    name
    for name, field in FIELDS.items()
    if field.setting.sealed in ("values", "client_secret") and name != "secret"
]


class TenantSubscriptions(Subscriptions):
    @property
    def _fixed(self) -> Any:
        return {"tenant": self._access.scope, "self_service": True}

    def add(self, url: str, **settings: Unpack[NewSettings]) -> Subscription:
        return super().add(url, **self._fixed | settings)

    def _read(self, given: Mapping[str, Any]) -> Row:
        row, fixed = read_settings(given), self._fixed
        for name in [name for name in row if not FIELDS[name].setting.for_tenants]:
            if row[name] != fixed.get(name):
                raise InvalidInput(f"a tenant cannot set {name}")
            if name not in fixed:
                del row[name]
        for name, value in row.items():
            _check_size(name, value)
        longest = max(_LONGEST_TIMEOUT, self._access.settings.total_timeout)
        if row.get("timeout") and parse_duration(row["timeout"]) > longest:
            seconds = longest.total_seconds()
            raise InvalidInput(f"a tenant cannot set a timeout over {seconds:g} seconds")
        return row

    def _check_not_held(self, found: Row) -> None:
        if "active" in found["operator_limits"]:
            raise InvalidInput("a tenant cannot test or remove what an operator has paused")

    def _complete_change(self, change: Row, found: Row) -> Row:
        """What an operator may have sealed must not follow a tenant to an address of its choice."""
        if found.get("client_key_ref") and change.keys() & {"url", "client_cert_pem"}:
            raise InvalidInput("a tenant cannot change where a client certificate is shown")
        if found.get("applied") and change.get("name", found["name"]) != found["name"]:
            raise InvalidInput("a tenant cannot change the name that an operator's file gives it")
        if _without_secret(change.get("oauth2")) != _without_secret(found["oauth2"]):
            found = found | {"oauth2": None}  # another scope or audience would be another token
        if found["url"] and change.get("url") and origin(change["url"]) != origin(found["url"]):
            change, found = dict.fromkeys(_CREDENTIALS) | change, {**found, **NOTHING_STORED}
        if found.get("paused_with_all") and change.get("active") is False:  # now its own pause
            limits = {n: most for n, most in found["operator_limits"].items() if n != "active"}
            change = change | {"paused_with_all": False, "operator_limits": limits}
        whole = super()._complete_change(change, found)
        _check_size("headers", whole.get("headers"))  # with those that it keeps
        return whole

    def _check_allowance(self, session: Session, row: Row) -> None:
        if row.get("starting_seq") is not None:
            session.spend("backfills")
            events = session.row(_OF_TENANTS["events_from"], starting_seq=row["starting_seq"])
            session.charge("backfills", events["count"])

    def _complete_new(self, session: Session, row: Row) -> Row:
        """It gets the operator's limits of the others, or adding it would be a way round them."""
        settings = self._access.settings
        session.rows(_OF_TENANTS["lock_endpoints"])
        most = settings.endpoints_per_tenant
        if session.row(_SQL["count"], **EVERY_SUBSCRIPTION)["count"] >= most:
            raise InvalidInput(f"a tenant cannot have more than {most} subscriptions")
        found = session.rows(_OF_TENANTS["take_over_limits"])
        limits = {limit["setting"]: limit["most"] for limit in found}
        if limits.get("max_in_flight", 0) > SELF_SERVICE_CEILING:
            del limits["max_in_flight"]  # that was a favour to one subscription
        usual = {
            "timeout": settings.total_timeout.total_seconds(),
            "max_attempts": settings.max_attempts,
        }
        inherited = {
            name: min(most, usual.get(name, most))
            for name, most in limits.items()
            if row.get(name) is None
        }
        pause = {"active": False} if "active" in limits else {}
        return row | inherited | pause | {"operator_limits": limits}

    @contextmanager
    def _writing(self, session: Session) -> Iterator[None]:
        """The table's triggers then hold it to the operator's pause and limits."""
        with super()._writing(session):
            session.rows(_SQL["act_for_tenant"])
            yield


def _check_size(name: str, value: Any) -> None:
    """A relay reads and unseals every setting, while other tenants' deliveries wait."""
    if name == "filter":  # the table limits it
        return
    most = _MOST_TYPES if name == "event_types" else _MOST_ENTRIES
    if isinstance(value, list | dict) and len(value) > most:
        raise InvalidInput(f"{name}: must have at most {most} entries")
    if len(str(value)) > _MOST_CHARACTERS:
        raise InvalidInput(f"{name}: must be at most {_MOST_CHARACTERS} characters")


def _without_secret(client: Row | None) -> Row:
    return {**(client or {}), "client_secret": None}
