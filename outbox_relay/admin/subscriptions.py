"""Operations on subscriptions. `subscription` is an id or a name."""

import builtins
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Unpack
from uuid import UUID, uuid4

from psycopg.types.json import Jsonb

from outbox_relay.admin.access import Access, Progress, Row, Session
from outbox_relay.admin.arguments import NO_CURSOR, Moment, naming, page_size
from outbox_relay.admin.deliveries import resend_given_up
from outbox_relay.admin.records import Subscription, TestResult
from outbox_relay.admin.subscription_search import Filters, read_subscriptions, selection
from outbox_relay.db.queries import load_queries, with_columns
from outbox_relay.errors import InvalidInput, NeedsConsent, NotFound
from outbox_relay.subscriptions.keeping import NOTHING_STORED, with_kept_values
from outbox_relay.subscriptions.keyring import is_sealed
from outbox_relay.subscriptions.model import ChangedSettings, NewSettings
from outbox_relay.subscriptions.reading import read_settings
from outbox_relay.subscriptions.sealing import (
    map_secrets,
    open_row,
    register_keys,
    secret_parts,
)
from outbox_relay.subscriptions.signing import new_secret, public_key, standard_form
from outbox_relay.values.labels import Label, label_text
from outbox_relay.values.times import parse_duration

_SQL = load_queries("subscriptions")
_GRACE = "24h"
_MOST_OLD_SECRETS = 10  # of a tenant's, since each costs every request a signature


class Subscriptions:
    def __init__(self, access: Access) -> None:
        self._access = access

    def add(self, url: str, **settings: Unpack[NewSettings]) -> Subscription:
        """The result has `secret`, which is never shown again."""
        row = self._read({"url": url, **settings}) | {"id": str(uuid4())}
        if row.get("secret") is None:
            row["secret"] = new_secret(_signing(row))
        with self._access.session() as session:
            _check_options(session, row)
            with self._writing(session):
                self._check_allowance(session, row)
                row = self._complete_new(session, row)
                sealed = self._seal(session, row, {**NOTHING_STORED, "id": row["id"]})
                added = session.row(with_columns(_SQL["insert"], sealed), row=Jsonb(sealed))
            return _result(session, added["number"], row["secret"])

    def list(
        self,
        search: str | None = None,
        *,
        cursor: int | None = None,
        before: int | None = None,
        limit: int | None = None,
        **filters: Unpack[Filters],
    ) -> builtins.list[Subscription]:
        """Oldest first. Pass a row's `cursor` as `cursor` for those after it, or as `before`."""
        page = {"after": cursor or -NO_CURSOR, "before": before}
        page["limit"] = None if limit is None else page_size(limit)
        with self._access.session() as session:
            return read_subscriptions(session, **selection(search, **filters), **page)

    def count(self, search: str | None = None, **filters: Unpack[Filters]) -> int:
        with self._access.session() as session:
            return int(session.search(_SQL["count"], **selection(search, **filters))[0]["count"])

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
        """Changes the given settings.

        For `grace`, a replaced client certificate stays a fallback. A change of `signing` makes a
        new secret, and the old one also signs for `grace`.
        """
        row = self._read(settings)
        if "secret" in row and row["secret"] is None:
            raise InvalidInput("secret cannot be cleared; rotate it")
        with naming("grace"):
            period = parse_duration(_GRACE if grace is None else grace)
        with self._access.session() as session:
            found = session.find_for_change(subscription, row.get("tenant"))
            if _may_mean_a_customers(found, row):
                raise InvalidInput(
                    f"the tenant {row['tenant']!r} has no subscription {str(subscription)!r}; "
                    "to change the tenant of yours along with other settings, give its id"
                )
            _check_options(session, {"url": found["url"]} | row)
            with self._writing(session):
                found = _lock(session, found)
                self._check_allowance(session, row)
                if _signing(found | row) != found["signing"]:
                    row.setdefault("secret", new_secret(_signing(row)))
                    self._retire_secret(session, found, period)
                elif "secret" in row:
                    if grace is not None and "client_cert_pem" not in row:
                        raise InvalidInput(
                            "a secret that is replaced has no grace; rotate it instead"
                        )
                    row["old_secrets"] = []
                if row.get("active") is False:  # now a pause, which `recover` does not undo
                    row |= {"auto_disabled_at": None, "auto_disabled_reason": None}
                if "active" in row and not session.is_for_tenant:
                    row["paused_with_all"] = False
                if (starting_seq := row.get("starting_seq")) is not None:
                    session.rows(_SQL["backfill_again"], **found, starting_seq=starting_seq)
                _write(session, found["number"], self._seal(session, row, found))
                if grace is not None:
                    session.rows(_SQL["set_certificate_grace"], **found, grace=period)
            return _result(session, found["number"], row.get("secret"))

    def pause(self, subscription: str | UUID) -> Subscription:
        """Events queue until it is resumed."""
        return self.update(self.show(subscription)["id"], active=False)

    def resume(self, subscription: str | UUID, *, skip_backlog: bool = False) -> Subscription:
        """Also closes the circuit, and makes waiting retries due; or else discards what waits."""
        found = self.show(subscription)
        if skip_backlog:
            self._access.require_own_connection("skip_backlog")
            with self._access.session() as session:
                given = session.row(_SQL["last_event"]) | {"number": found["cursor"]}
                skip_some = partial(session.row, _SQL["skip_backlog"], **given)
                while session.patiently(skip_some)["more"]:
                    pass
        return self.update(found["id"], active=True)

    def pause_all(self) -> int:
        """Returns how many were active."""
        return self._change_all("pause_all")

    def resume_all(self) -> int:
        """Only those that `pause_all` has paused. Returns how many."""
        return self._change_all("resume_all")

    def recover(
        self,
        subscription: str | UUID,
        *,
        since: Moment,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """After an outage: sends again what has failed or expired since then, and returns how many.

        It also makes waiting retries due, and resumes a subscription that was disabled.
        """
        with self._access.session() as session:
            found = session.find_subscription(subscription)
            count = resend_given_up(session, found["number"], since, dry_run, progress)
        if not dry_run:
            may_resume = found["auto_disabled_at"] and "active" not in found["operator_limits"]
            (self.resume if may_resume else self.retry)(found["id"])
        return count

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
        grace: str | timedelta = _GRACE,
        tenant: Label | None = None,
    ) -> Subscription:
        """The old secret also signs until `grace` ends. A grace of 0 revokes every old one."""
        with naming("grace"):
            period = parse_duration(grace)
        with self._access.session() as session:
            found = _find_for_change(session, subscription, tenant)
            with self._writing(session):
                found = _lock(session, found)
                secret = new_secret(found["signing"]) if secret is None else secret
                sealed = self._seal(session, {"secret": secret}, found)
                self._retire_secret(session, found, period)
                _write(session, found["number"], sealed)
            return _result(session, found["number"], secret)

    def test(self, subscription: str | UUID) -> TestResult:
        """Sends one signed `outbox.test` event from this process, and returns the answer."""
        from outbox_relay.admin.trial import load_for_test, send_test_request

        with self._access.session() as session:
            found = session.find_subscription(subscription)
            self._check_not_held(found)
            loaded = load_for_test(self._access, session, found["number"])
            self._access.spend_for_good(session, "tests")
        return send_test_request(loaded, self._access.settings)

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
            with self._writing(session):
                session.rows(_SQL["delete"], number=number)
            return row

    # A tenant's view overrides these.

    def _check_allowance(self, session: Session, row: Row) -> None:
        """Before a row is written."""

    def _complete_new(self, session: Session, row: Row) -> Row:
        return row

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
        return with_kept_values(change, found)

    @contextmanager
    def _writing(self, session: Session) -> Iterator[None]:
        with session.transaction():
            yield

    def _seal(self, session: Session, change: Row, found: Row) -> Row:
        row = self._complete_change(change, found)
        if (secret := row.get("secret")) is not None:
            standard_form(secret, signing := _signing(found | row))  # refuses a malformed one
            row["public_key"] = public_key(secret, signing)
        kept, owner = set(filter(is_sealed, secret_parts(found))), str(found["id"])
        sealed = map_secrets(
            row, lambda text: text if text in kept else self._access.keyring.seal(text, owner)
        )
        if sealed != row:
            register_keys(session.executor, self._access.keyring)
        return sealed

    def _retire_secret(self, session: Session, found: Row, grace: timedelta) -> None:
        keyring = self._access.keyring
        signing = _result(session, found["number"])["old_secrets_until"]
        if grace and session.is_for_tenant and len(signing) >= _MOST_OLD_SECRETS:
            raise InvalidInput("too many old secrets are still signing; rotate with no grace first")
        old = grace and keyring.seal(open_row(found, keyring)["secret"], str(found["id"]))
        session.rows(_SQL["retire_secret"], **found, old=old or None, grace=grace)

    def _change_all(self, query: str) -> int:
        self._access.require_all_tenants(query)
        with self._access.session() as session:
            return len(session.rows(_SQL[query]))


def _signing(row: Row) -> str:
    return str(row.get("signing") or "hmac").strip().lower()


def _may_mean_a_customers(found: Row, change: Row) -> bool:
    """`tenant` picks a customer's subscription, but is also a new value for an operator's."""
    others = [name for name, value in change.items() if name != "self_service" or not value]
    return not found["is_named"] and change.get("tenant") not in (None, "*") and len(others) > 1


def _check_options(session: Session, row: Row) -> None:
    if options := {name: v for name, v in (row.get("options") or {}).items() if v is not None}:
        from outbox_relay.destinations import KINDS

        if kind := KINDS.get(session.row(_SQL["kind"], url=row["url"])["kind"]):
            kind.check_options(options)


def _find_for_change(session: Session, reference: str | UUID, tenant: Label | None) -> Row:
    if tenant is None:
        return session.find_for_change(reference, None)
    owner = label_text("tenant", tenant)
    try:
        return session.as_tenant(owner).find_subscription(reference)
    except NotFound:
        if session.is_for_tenant:
            raise
        raise NotFound(
            f"the tenant {owner!r} manages no subscription {str(reference)!r}; "
            "for one of your own, leave the tenant out"
        ) from None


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
        row["secret"] = standard_form(secret, row["signing"])
    return row
