"""Makes the subscriptions and the catalogue match a description of them."""

import hmac
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from psycopg.types.json import Jsonb

from outbox_relay.admin.access import Access, Row, Session
from outbox_relay.admin.event_types import EventTypes
from outbox_relay.admin.records import Change
from outbox_relay.admin.subscriptions import Subscriptions
from outbox_relay.db.queries import load_queries
from outbox_relay.errors import InvalidInput, NeedsConsent, OutboxError
from outbox_relay.subscriptions.model import FIELDS, HIDDEN
from outbox_relay.subscriptions.reading import read_json, read_settings
from outbox_relay.subscriptions.sealing import map_secrets, open_row
from outbox_relay.subscriptions.signing import standard_form

_SQL = load_queries("applying")
_LISTS = ("event_types", "subscriptions")
_LEFT_ALONE = ("active", "secret", "starting_seq", "client_key_pem")  # if they are left out
_DEFAULTS = {name: field.default for name, field in FIELDS.items() if name not in _LEFT_ALONE}
_OF_A_TYPE = ("description", "schema", "example")
_WIDENING = {"event_types", "filter"}
_KEY_PARTS = {"client_cert_pem", "client_key_ref"}


def apply(
    access: Access, wanted: Mapping[str, Any], dry_run: bool, prune: bool, force: bool
) -> list[Change]:
    """A list that is left out is not pruned."""
    access.require_own_connection("apply")
    if unknown := [name for name in wanted if name not in _LISTS]:
        raise InvalidInput(f"{unknown[0]!r} is neither subscriptions nor event_types")
    types, subscriptions = (_entries(name, wanted.get(name)) for name in _LISTS)
    with access.session() as session, session.conn.transaction(force_rollback=dry_run):
        session.rows(_SQL["lock"])
        plan = _Plan(Access(access.settings, session.conn), session, force)
        unwanted_types = plan.publish(types)
        unwanted = plan.subscribe(subscriptions)
        if prune:
            plan.remove(unwanted if "subscriptions" in wanted else [])
            plan.unpublish(unwanted_types if "event_types" in wanted else [])
    if dry_run:
        for change in plan.changes:
            change.pop("secret", None)
    return plan.changes


class _Plan:
    """Carries out each change as it finds it, in the one transaction."""

    def __init__(self, within: Access, session: Session, force: bool) -> None:
        self._access, self._session, self._force = within, session, force
        self._subscriptions, self._types = Subscriptions(within), EventTypes(within)
        self._salt = os.urandom(16)
        self.changes: list[Change] = []

    def publish(self, entries: dict[str, Row]) -> list[str]:
        """Returns the names that an earlier run made, and that are no longer wanted."""
        stored, done = {row["name"]: row for row in self._session.rows(_SQL["event_types"])}, set()
        for where, entry in entries.items():
            with _at(where):
                name, given = entry["name"].strip(), {n: entry.get(n) for n in _OF_A_TYPE}
                if unknown := entry.keys() - {"name", *_OF_A_TYPE}:
                    raise InvalidInput(f"{min(unknown)}: no such field")
                if not isinstance(given["description"], str | None):
                    raise InvalidInput("description: must be text")
                if name in done:
                    raise InvalidInput("name: an earlier entry has it too")
                done.add(name)
                before = stored.get(name)
                if before and not before["provisional"] and _is_same_type(before, given):
                    continue
                after = self._types.publish(name, **given, replace=True)
                if not before:
                    self._session.rows(_SQL["mark_event_type"], name=name)
                fields = _differences(before or {}, after, _OF_A_TYPE)
                self._note("update" if before else "add", "event type", name, fields)
        return [name for name, row in stored.items() if row["applied"] and name not in done]

    def subscribe(self, entries: dict[str, Row]) -> list[Row]:
        """Returns the rows that an earlier run made, and that are no longer wanted."""
        wanted: dict[tuple[Any, ...], tuple[str, Row, Row]] = {}
        for where, entry in entries.items():
            with _at(where):
                for name in _WIDENING & {name for name, value in entry.items() if value is None}:
                    raise InvalidInput(f"{name} is empty; leave it out if you mean no restriction")
                given = _DEFAULTS | {
                    n: v for n, v in entry.items() if v is not None or n not in FIELDS
                }
                if "client_key_pem" in given:
                    del given["client_key_ciphertext"]
                tidy = self._comparable(read_settings(given))
                if _identity(tidy) in wanted:
                    raise InvalidInput("name: an earlier entry has it too")
                wanted[_identity(tidy)] = where, given, tidy
        found = self._session.rows(_SQL["subscriptions"], names=[name for name, *_ in wanted])
        stored = {_identity(row["row"]): row["row"] for row in found}
        others = [row for identity, row in stored.items() if identity not in wanted]
        for identity, (where, given, tidy) in wanted.items():
            with _at(where):
                if before := stored.get(identity) or _take_namesake(tidy, others):
                    self._update(before, given, tidy)
                else:
                    self._add(given, tidy)
        return [row for row in others if row["applied"]]

    def remove(self, rows: list[Row]) -> None:
        for row in rows:
            with _at(f"the subscription {row['name']!r}"):
                gone = self._subscriptions.remove(row["id"], force=self._force)
            lost = {
                "pending": gone["pending"] + gone["unrouted"],
                "dead_letters": gone["dead_letters"],
            }
            fields = {name: (count, 0) for name, count in lost.items() if count}
            self._note("remove", "subscription", row["name"] or row["id"], fields)

    def unpublish(self, names: list[str]) -> None:
        for name in names:
            with _at(f"the event type {name!r}"):
                self._types.unpublish(name, force=self._force)
            self._note("remove", "event type", name, {})

    def _add(self, given: Row, tidy: Row) -> None:
        added = self._subscriptions.add(**given)
        self._session.rows(_SQL["mark_subscription"], id=added["id"])
        fields = _differences(_DEFAULTS, tidy, given)
        shown = {name: (None, after) for name, (_, after) in fields.items() if name != "name"}
        self._note("add", "subscription", given["name"], shown, added, given)

    def _update(self, stored: Row, given: Row, tidy: Row) -> None:
        before = self._comparable(open_row(stored, self._access.keyring))
        fields = _differences(before, tidy, given)
        if not fields:
            return
        change = {name: given[name] for name in fields}
        if change.get("options"):
            options = read_settings(change)["options"]
            change["options"] = dict.fromkeys(stored["options"] or ()) | options
        if fields.keys() & _KEY_PARTS:  # a key that KMS has encrypted cannot be compared
            change |= {name: value for name, value in given.items() if name.startswith("client_")}
        updated = self._subscriptions.update(stored["id"], **change)
        self._note("update", "subscription", given["name"], fields, updated, given)

    def _comparable(self, row: Row) -> Row:
        """With digests in place of secrets, which Postgres must not see."""
        row = {name: value for name, value in row.items() if name in FIELDS}
        if row.get("secret") and str(row["signing"]).lower() == "hmac":
            row["secret"] = standard_form(row["secret"])
        row.pop("client_key_pem", None)
        row = map_secrets(
            row, lambda text: f"{HIDDEN}{hmac.digest(self._salt, text.encode(), 'sha256').hex()}"
        )
        for name in ("headers", "options"):
            row[name] = row[name] or None
        tidy: Row = self._session.row(_SQL["tidied"], row=Jsonb(row))["row"]
        return tidy

    def _note(
        self, action: Any, what: Any, name: str, fields: Row, result: Any = (), given: Any = ()
    ) -> None:
        shown = {field: (_hide(field, a), _hide(field, b)) for field, (a, b) in fields.items()}
        change = Change(action=action, what=what, name=name, fields=shown)
        if "secret" in result and "secret" not in given and result["kind"] == "webhook":
            change["secret"] = result["secret"]
        self.changes.append(change)


def _entries(name: str, entries: Any) -> dict[str, Row]:
    """By where each stands, in words."""
    if not isinstance(entries, list | tuple | None):
        raise InvalidInput(f"{name} must be a list, with a dash before each entry")
    found = {}
    for place, entry in enumerate(entries or (), 1):
        entry = {"name": entry} if isinstance(entry, str) and name == "event_types" else entry
        where = f"{name}, entry {place}"
        if not isinstance(entry, Mapping) or not isinstance(entry.get("name"), str):
            raise InvalidInput(f"{where}: name is required")
        where += f" ({entry['name']})"
        if name == "subscriptions" and not entry.get("url"):
            raise InvalidInput(f"{where}: url is required")
        found[where] = dict(entry)
    return found


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except NeedsConsent as error:
        raise NeedsConsent(f"{where}: {error.args[0]}", *error.args[1:]) from None
    except OutboxError as error:
        raise InvalidInput(f"{where}: {error}") from None


def _identity(row: Row) -> tuple[Any, ...]:
    return row["name"], row["tenant"], row["self_service"]


def _take_namesake(wanted: Row, others: list[Row]) -> Row | None:
    """The one whose tenant or owner the entry changes. Never a customer's, or another tenant's."""

    def may_be_it(row: Row) -> bool:
        has_two_tenants = len({row["tenant"], wanted["tenant"]} - {None, "*"}) == 2
        changes_hands = row["self_service"] or (
            wanted["self_service"] and row["tenant"] != wanted["tenant"]
        )
        return not has_two_tenants and (row["applied"] or not changes_hands)

    found = [row for row in others if row["name"] == wanted["name"] and may_be_it(row)]
    if len(found) != 1:
        return None
    others.remove(found[0])
    return found[0]


def _is_same_type(stored: Row, given: Row) -> bool:
    try:
        documents = {n: read_json(given[n]) for n in ("schema", "example") if given[n] is not None}
    except InvalidInput:
        return False
    return not _differences(stored, given | documents, _OF_A_TYPE)


def _differences(before: Mapping[str, Any], after: Mapping[str, Any], names: Any) -> Row:
    pairs = {name: (before.get(name), after.get(name)) for name in names}
    return {name: (a, b) for name, (a, b) in pairs.items() if _typed(a) != _typed(b)}


def _typed(value: Any) -> Any:
    """In Python, True equals 1."""
    if isinstance(value, dict):
        return {name: _typed(item) for name, item in value.items()}
    return [*map(_typed, value)] if isinstance(value, list) else (value, isinstance(value, bool))


def _hide(field: str, value: Any) -> Any:
    if value and field == "url":
        value = _without_path(value)
    elif value and field == "oauth2":
        value = value | {"token_url": _without_path(value["token_url"])}
    return map_secrets({field: value}, lambda _: HIDDEN)[field]


def _without_path(url: str) -> str:
    """Many endpoints keep a token there."""
    return re.sub(r"(?i)^(https?://[^/?#]*)[/?#].+", r"\1/…", url)
