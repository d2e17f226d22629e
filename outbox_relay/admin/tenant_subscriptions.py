"""A tenant's operations on subscriptions. The queries confine it to its own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Unpack

from yarl import URL

from outbox_relay.admin.access import Row, Session
from outbox_relay.admin.records import Subscription
from outbox_relay.admin.subscriptions import Subscriptions
from outbox_relay.db.queries import load_queries
from outbox_relay.errors import InvalidInput
from outbox_relay.subscriptions.model import FIELDS, NewSettings
from outbox_relay.subscriptions.reading import read_settings
from outbox_relay.values.times import parse_duration

_LONGEST_TIMEOUT = timedelta(minutes=1)  # a request that hangs holds a slot that all tenants share
# The secret stays, since requests are only signed with it.
_SENT_AS_THEY_ARE = [
    name for name, field in FIELDS.items() if field.setting.sealed == "values" and name != "secret"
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
        if found["client_key_ref"] and change.keys() & {"url", "client_cert_pem"}:
            raise InvalidInput("a tenant cannot change where a client certificate is shown")
        if change.get("url") and _origin(change["url"]) != _origin(found["url"]):
            return dict.fromkeys(_SENT_AS_THEY_ARE) | change
        return change

    @contextmanager
    def _writing(self, session: Session) -> Iterator[None]:
        """The table's triggers then hold it to the operator's pause and limits."""
        with super()._writing(session):
            session.rows(load_queries("subscriptions")["act_for_tenant"])
            yield


def _origin(url: str) -> object:
    try:
        parsed = URL(url.strip())
        return parsed.scheme, parsed.raw_host, parsed.port
    except ValueError:
        return url
