"""Operations on subscriptions. `subscription` is an id or a name."""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from uuid import UUID, uuid4

from psycopg import sql
from psycopg.types.json import Jsonb
from yarl import URL

from outbox_relay.admin.access import Access, Row, Session, page_size
from outbox_relay.admin.fields import read_fields
from outbox_relay.errors import InvalidInput
from outbox_relay.queries import load_queries
from outbox_relay.sealing import map_secrets, open_row, register_keys, replace_credentials
from outbox_relay.signing import new_secret, whsec_form
from outbox_relay.times import parse_duration

_SQL = load_queries("subscriptions")
_HIDDEN = "***"
_KEY_FIELDS = ("client_key_ref", "client_key_ciphertext", "client_key_pem")
_IDENTITY_FIELDS = {"url", "client_cert_pem"}
_TENANT_TIMEOUT = timedelta(minutes=1)  # a request that hangs holds a slot that all tenants share


def read_subscriptions(session: Session, **filters: Any) -> list[Row]:
    """With their health, and without their secrets."""
    defaults = {"number": None, "search": None, "after": 0, "limit": None}
    rows = session.rows(_SQL["list"], **defaults | filters)
    return [row | {"url": replace_credentials(row["url"], lambda _: _HIDDEN)} for row in rows]


class Subscriptions:
    def __init__(self, access: Access) -> None:
        self._access = access

    def add(self, url: str, **fields: Any) -> Row:
        """Takes the table's columns. The result has `secret`, which is never shown again."""
        row = self._read(fields | {"url": url})
        row["id"] = str(uuid4())
        if row.get("secret") is None:
            row["secret"] = new_secret()
        if self._access.scope is not None:
            row |= {"tenant": self._access.scope, "self_service": True}
        with self._access.session() as session:
            sealed = self._seal(session, row, row["id"])
            with self._writing(session):
                number = session.row(_compose("insert", sealed), row=Jsonb(sealed))["number"]
            return _result(session, number, row["secret"])

    def list(
        self, search: str | None = None, *, cursor: int | None = None, limit: int | None = None
    ) -> builtins.list[Row]:
        """Oldest first. For the next page, pass the last row's `cursor`."""
        with self._access.session() as session:
            limit = None if limit is None else page_size(limit)
            return read_subscriptions(
                session, search=search or None, after=cursor or 0, limit=limit
            )

    def show(self, subscription: str | UUID) -> Row:
        with self._access.session() as session:
            return _result(session, session.find_subscription(subscription)["number"])

    def update(
        self, subscription: str | UUID, /, *, grace: str | timedelta | None = None, **fields: Any
    ) -> Row:
        """Changes the given columns. A replaced client certificate stays a fallback for `grace`."""
        row = self._read(fields)
        if "secret" in row and row["secret"] is None:
            raise InvalidInput("secret cannot be cleared; rotate it")
        if "secret" in row:
            if grace is not None and "client_cert_pem" not in row:
                raise InvalidInput("a secret that is replaced has no grace; rotate it instead")
            row["old_secrets"] = []
        fallback = None if grace is None else parse_duration(grace)
        with self._access.session() as session:
            found = session.find_subscription(subscription)
            if row.get("url") == replace_credentials(found["url"], lambda _: _HIDDEN):
                del row["url"]  # as it was shown
            sealed = self._seal(session, row, found["id"])
            with self._writing(session):
                found = _lock(session, found)
                if self._access.scope is not None:
                    sealed = _without_borrowed_secrets(sealed, found)
                if (starting_seq := row.get("starting_seq")) is not None:
                    session.rows(_SQL["backfill_again"], **found, starting_seq=starting_seq)
                if sealed:
                    _write(session, found["number"], sealed)
                if fallback is not None:
                    session.rows(_SQL["set_certificate_grace"], **found, grace=fallback)
            return _result(session, found["number"], row.get("secret"))

    def pause(self, subscription: str | UUID) -> Row:
        return self.update(subscription, active=False)

    def resume(self, subscription: str | UUID) -> Row:
        """Also closes the circuit, and makes waiting retries due."""
        return self.update(subscription, active=True)

    def retry(self, subscription: str | UUID) -> Row:
        """Makes waiting retries, and the next probe of an open circuit, due now."""
        with self._access.session() as session:
            number = session.find_subscription(subscription)["number"]
            session.rows(_SQL["retry"], number=number)
            return _result(session, number)

    def rotate_secret(
        self, subscription: str | UUID, *, secret: str | None = None, grace: str | timedelta = "24h"
    ) -> Row:
        """The old secret also signs until `grace` ends. A grace of 0 revokes every old one."""
        secret, period = new_secret() if secret is None else secret, parse_duration(grace)
        keyring = self._access.keyring
        with self._access.session() as session:
            found = session.find_subscription(subscription)
            sealed = self._seal(session, {"secret": secret}, found["id"])
            with self._writing(session):
                found = _lock(session, found)
                old = period and keyring.seal(open_row(found, keyring)["secret"], str(found["id"]))
                session.rows(_SQL["retire_secret"], **found, old=old or None, grace=period)
                _write(session, found["number"], sealed)
            return _result(session, found["number"], secret)

    def test(self, subscription: str | UUID) -> Row:
        """Sends one signed `outbox.test` event from this process, and returns the answer."""
        from outbox_relay.admin.trial import send_test_request

        with self._access.session() as session:
            number = session.find_subscription(subscription)["number"]
            return send_test_request(self._access, session, number)

    def remove(self, subscription: str | UUID, *, force: bool = False) -> Row:
        """Discards its queue and dead letters, so it wants `force` when there are any."""
        with self._access.session() as session:
            number = session.find_subscription(subscription)["number"]
            row = _result(session, number)
            pending = row["pending"] + session.row(_SQL["unrouted"], **row)["count"]
            if (pending or row["dead_letters"]) and not force:
                raise InvalidInput(
                    f"this would discard {pending} pending deliveries and "
                    f"{row['dead_letters']} dead letters; use --force to go ahead"
                )
            session.rows(_SQL["delete"], number=number)
            return row

    @contextmanager
    def _writing(self, session: Session) -> Iterator[None]:
        """A transaction in which the table's triggers know whether a tenant is writing."""
        with session.conn.transaction():
            if self._access.scope is not None:
                session.rows(_SQL["act_for_tenant"])
            yield

    def _read(self, given: Row) -> Row:
        row, scope = read_fields(given), self._access.scope
        if scope is not None:
            if row.get("tenant", scope) != scope:
                raise InvalidInput("a tenant cannot subscribe to other tenants' events")
            if (row.get("url") or "").strip().lower().startswith("handler"):
                raise InvalidInput("a tenant cannot subscribe a handler")
            if "self_service" in row:
                raise InvalidInput("a tenant cannot set self_service")
            if any(row.get(name) for name in _KEY_FIELDS):
                raise InvalidInput("a tenant cannot set a key reference")
            longest = max(_TENANT_TIMEOUT, self._access.settings.total_timeout)
            if row.get("timeout") and parse_duration(row["timeout"]) > longest:
                raise InvalidInput(
                    f"a tenant cannot set a timeout over {longest.total_seconds():g} seconds"
                )
        if key_pem := row.pop("client_key_pem", None):
            from outbox_relay.destinations.webhook.client_keys import encrypt_private_key

            key_ref = row.get("client_key_ref") or ""
            if not key_ref.startswith("kms://"):
                raise InvalidInput("a private key is stored only under a kms:// client_key_ref")
            row["client_key_ciphertext"] = encrypt_private_key(key_pem.encode(), key_ref)
        elif "client_key_ref" in row:
            row.setdefault("client_key_ciphertext", None)
        return row

    def _seal(self, session: Session, row: Row, owner: object) -> Row:
        if row.get("secret") is not None:
            whsec_form(row["secret"])  # refuses a malformed one
        if (url := row.get("url")) and f"//{_HIDDEN}@" in url:
            raise InvalidInput("url has its credentials hidden; write them out, or leave them out")
        sealed = map_secrets(row, lambda text: self._access.keyring.seal(text, str(owner)))
        if sealed != row:
            register_keys(session.conn, self._access.keyring)
        return sealed


def _lock(session: Session, found: Row) -> Row:
    """The subscription as it is now, if the caller may still see it."""
    session.rows(_SQL["lock"], **found)
    return session.find_subscription(found["id"])


def _without_borrowed_secrets(change: Row, found: Row) -> Row:
    """A tenant must not have what an operator sealed sent to an address of its own choice."""
    if found["client_key_ref"] and change.keys() & _IDENTITY_FIELDS:
        raise InvalidInput("a tenant cannot change where a client certificate is shown")
    if change.get("url") and _origin(change["url"]) != _origin(found["url"]):
        return {"headers": None} | change
    return change


def _origin(url: str) -> object:
    try:
        parsed = URL(url.strip())
        return parsed.scheme, parsed.raw_host, parsed.port
    except ValueError:
        return url


def _compose(name: str, row: Row) -> sql.Composed:
    return sql.SQL(_SQL[name]).format(columns=sql.SQL(", ").join(map(sql.Identifier, row)))


def _write(session: Session, number: int, row: Row) -> None:
    session.rows(_compose("update", row), row=Jsonb(row), number=number)


def _result(session: Session, number: int, secret: str | None = None) -> Row:
    (row,) = read_subscriptions(session, number=number)
    return row if secret is None else row | {"secret": whsec_form(secret)}
