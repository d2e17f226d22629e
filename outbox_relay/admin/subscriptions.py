"""Operations on subscriptions. `subscription` is an id or a name."""

import builtins
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Unpack
from uuid import UUID, uuid4

from psycopg.types.json import Jsonb

from outbox_relay.admin.access import Access, Row, Session, page_size
from outbox_relay.admin.records import Subscription, TestResult
from outbox_relay.db.queries import load_queries, with_columns
from outbox_relay.errors import InvalidInput, NeedsConsent
from outbox_relay.subscriptions.model import FIELDS, ChangedSettings, NewSettings
from outbox_relay.subscriptions.reading import read_settings
from outbox_relay.subscriptions.sealing import (
    map_secrets,
    open_row,
    register_keys,
    replace_credentials,
)
from outbox_relay.subscriptions.signing import new_secret, whsec_form
from outbox_relay.values.labels import Label, label_text
from outbox_relay.values.times import parse_duration

_SQL = load_queries("subscriptions")
_SHOWN = tuple(name for name, field in FIELDS.items() if field.is_shown)
_HIDDEN = "***"


def read_subscriptions(
    session: Session, settings: Sequence[str] = _SHOWN, **filters: Any
) -> list[Subscription]:
    """With their health, and without their secrets."""
    defaults = {"number": None, "search": None, "after": 0, "limit": None}
    rows = session.rows(with_columns(_SQL["list"], settings), **defaults | filters)
    return [row | {"url": _without_credentials(row["url"])} for row in rows]


class Subscriptions:
    def __init__(self, access: Access) -> None:
        self._access = access

    def add(self, url: str, **settings: Unpack[NewSettings]) -> Subscription:
        """The result has `secret`, which is never shown again."""
        row = self._read({"url": url, **settings}) | {"id": str(uuid4())}
        if row.get("secret") is None:
            row["secret"] = new_secret()
        with self._access.session() as session:
            _check_options(session, row)
            sealed = self._seal(session, row, row["id"])
            with self._writing(session):
                added = session.row(with_columns(_SQL["insert"], sealed), row=Jsonb(sealed))
            return _result(session, added["number"], row["secret"])

    def list(
        self, search: str | None = None, *, cursor: int | None = None, limit: int | None = None
    ) -> builtins.list[Subscription]:
        """Oldest first. For the next page, pass the last row's `cursor`."""
        with self._access.session() as session:
            limit = None if limit is None else page_size(limit)
            return read_subscriptions(
                session, search=search or None, after=cursor or 0, limit=limit
            )

    def show(self, subscription: str | UUID) -> Subscription:
        with self._access.session() as session:
            return _result(session, session.find_subscription(subscription)["number"])

    def update(
        self,
        subscription: str | UUID,
        /,
        *,
        grace: str | timedelta | None = None,
        **settings: Unpack[ChangedSettings],
    ) -> Subscription:
        """Changes the given settings. A replaced client certificate is a fallback for `grace`."""
        row = self._read(settings)
        if "secret" in row:
            if row["secret"] is None:
                raise InvalidInput("secret cannot be cleared; rotate it")
            if grace is not None and "client_cert_pem" not in row:
                raise InvalidInput("a secret that is replaced has no grace; rotate it instead")
            row["old_secrets"] = []
        fallback = None if grace is None else parse_duration(grace)
        with self._access.session() as session:
            found = session.find_for_change(subscription, row.get("tenant"))
            if row.get("url") == _without_credentials(found["url"]):
                del row["url"]  # as it was shown
            _check_options(session, {"url": found["url"]} | row)
            sealed = self._seal(session, row, found["id"])
            with self._writing(session):
                found = _lock(session, found)
                if (starting_seq := row.get("starting_seq")) is not None:
                    session.rows(_SQL["backfill_again"], **found, starting_seq=starting_seq)
                _write(session, found["number"], self._complete_change(sealed, found))
                if fallback is not None:
                    session.rows(_SQL["set_certificate_grace"], **found, grace=fallback)
            return _result(session, found["number"], row.get("secret"))

    def pause(self, subscription: str | UUID) -> Subscription:
        """Events queue until it is resumed."""
        return self.update(self.show(subscription)["id"], active=False)

    def resume(self, subscription: str | UUID) -> Subscription:
        """Also closes the circuit, and makes waiting retries due."""
        return self.update(self.show(subscription)["id"], active=True)

    def retry(self, subscription: str | UUID) -> Subscription:
        """Makes waiting retries, and the next probe of an open circuit, due now."""
        with self._access.session() as session:
            number = session.find_subscription(subscription)["number"]
            session.rows(_SQL["retry"], number=number)
            return _result(session, number)

    def rotate_secret(
        self,
        subscription: str | UUID,
        *,
        secret: str | None = None,
        grace: str | timedelta = "24h",
        tenant: Label | None = None,
    ) -> Subscription:
        """The old secret also signs until `grace` ends. A grace of 0 revokes every old one."""
        secret, period = new_secret() if secret is None else secret, parse_duration(grace)
        keyring = self._access.keyring
        with self._access.session() as session:
            found = _find_for_change(session, subscription, tenant)
            sealed = self._seal(session, {"secret": secret}, found["id"])
            with self._writing(session):
                found = _lock(session, found)
                old = period and keyring.seal(open_row(found, keyring)["secret"], str(found["id"]))
                session.rows(_SQL["retire_secret"], **found, old=old or None, grace=period)
                _write(session, found["number"], sealed)
            return _result(session, found["number"], secret)

    def test(self, subscription: str | UUID) -> TestResult:
        """Sends one signed `outbox.test` event from this process, and returns the answer."""
        from outbox_relay.admin.trial import send_test_request

        with self._access.session() as session:
            found = session.find_subscription(subscription)
            self._check_not_held(found)
            return send_test_request(self._access, session, found["number"])

    def remove(
        self, subscription: str | UUID, *, force: bool = False, tenant: Label | None = None
    ) -> Subscription:
        """Discards its queue and dead letters, so it wants `force` when there are any."""
        with self._access.session() as session:
            found = _find_for_change(session, subscription, tenant)
            self._check_not_held(found)
            row = _result(session, number := found["number"])
            pending = row["pending"] + session.row(_SQL["unrouted"], **row)["count"]
            if (pending or row["dead_letters"]) and not force:
                lost = f"{pending} pending deliveries and {row['dead_letters']} dead letters"
                raise NeedsConsent(f"this would discard {lost}", "force", "go ahead")
            session.rows(_SQL["delete"], number=number)
            return row

    # A tenant's view overrides these four.

    def _check_not_held(self, found: Row) -> None:
        """Before what would get round an operator's pause."""

    def _read(self, given: Mapping[str, Any]) -> Row:
        row = read_settings(given)
        if key_pem := row.pop("client_key_pem", None):
            from outbox_relay.destinations.webhook.client_keys import encrypt_private_key

            key_ref = row.get("client_key_ref") or ""
            row["client_key_ciphertext"] = encrypt_private_key(key_pem.encode(), key_ref)
        elif "client_key_ref" in row:
            row.setdefault("client_key_ciphertext", None)
        return row

    def _complete_change(self, change: Row, found: Row) -> Row:
        """Options are never shown again, and losing one could drop a password or turn TLS off."""
        if change.get("options") and found["options"]:
            return change | {"options": found["options"] | change["options"]}
        return change

    @contextmanager
    def _writing(self, session: Session) -> Iterator[None]:
        with session.transaction():
            yield

    def _seal(self, session: Session, row: Row, owner: object) -> Row:
        if row.get("secret") is not None:
            whsec_form(row["secret"])  # refuses a malformed one
        if (url := row.get("url")) and f"//{_HIDDEN}@" in url:
            raise InvalidInput("url has its credentials hidden; write them out, or leave them out")
        sealed = map_secrets(row, lambda text: self._access.keyring.seal(text, str(owner)))
        if sealed != row:
            register_keys(session.executor, self._access.keyring)
        return sealed


def _check_options(session: Session, row: Row) -> None:
    if row.get("options"):
        from outbox_relay.destinations import KINDS

        if kind := KINDS.get(session.row(_SQL["kind"], url=row["url"])["kind"]):
            kind.check_options(row["options"])


def _without_credentials(url: str) -> str:
    return replace_credentials(url, lambda _: _HIDDEN)


def _find_for_change(session: Session, reference: str | UUID, tenant: Label | None) -> Row:
    if tenant is None:
        return session.find_for_change(reference, None)
    return session.as_tenant(label_text("tenant", tenant)).find_subscription(reference)


def _lock(session: Session, found: Row) -> Row:
    """The subscription as it is now, if the caller may still see it."""
    session.rows(_SQL["lock"], **found)
    return session.find_subscription(found["id"])


def _write(session: Session, number: int, row: Row) -> None:
    if row:
        session.rows(with_columns(_SQL["update"], row), row=Jsonb(row), number=number)


def _result(session: Session, number: int, secret: str | None = None) -> Subscription:
    (row,) = read_subscriptions(session, number=number)
    if secret is not None:
        row["secret"] = whsec_form(secret)
    return row
