"""Seals and opens the secret parts of a subscription, which its fields mark."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from outbox_relay.db.executor import Executor
from outbox_relay.db.queries import load_queries, with_columns
from outbox_relay.errors import InvalidInput, OutboxError
from outbox_relay.subscriptions.keyring import CannotOpen, Keyring
from outbox_relay.subscriptions.model import FIELDS
from outbox_relay.subscriptions.signing import public_key, secret_key
from outbox_relay.values.jsonable import from_json, to_json

_SQL = load_queries("sealing")
_SEALED = {name: field.setting.sealed for name, field in FIELDS.items() if field.setting.sealed}
_NOT_TEXT = "\0"  # which no stored text can hold
_COLUMNS = [*_SEALED, "old_secrets", "public_key"]


def secret_parts(row: Mapping[str, Any]) -> list[str]:
    parts: list[str] = []

    def note(text: str) -> str:
        parts.append(text)
        return text

    map_secrets(row, note)
    return parts


def replace_credentials(url: str, change: Callable[[str], str]) -> str:
    parts = re.fullmatch(r"(\s*[A-Za-z]+://)([^/?#]+)(@.*)", url, re.DOTALL)
    return parts[1] + change(parts[2]) + parts[3] if parts else url


def map_secrets(row: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """A copy of the columns with `change` applied to every secret part among them."""
    changed = dict(row)
    for name, part in _SEALED.items():
        if not (value := row.get(name)):
            continue
        if part == "credentials":
            changed[name] = replace_credentials(value, change)
        elif part == "JSON values":
            changed[name] = {key: _change_json(item, change) for key, item in value.items()}
        elif part == "client_secret":
            changed[name] = {k: change(v) if k == part else v for k, v in value.items()}
        elif isinstance(value, dict):
            changed[name] = {key: change(text) for key, text in value.items()}
        else:
            changed[name] = change(value)
    if row.get("old_secrets"):
        changed["old_secrets"] = [
            old | {"secret": change(old["secret"])} for old in row["old_secrets"]
        ]
    return changed


def _change_json(value: Any, change: Callable[[str], str]) -> Any:
    """What is not text is marked while it is sealed, so that it comes back as it was."""
    text = change(value if isinstance(value, str) else _NOT_TEXT + to_json(value))
    return from_json(text.removeprefix(_NOT_TEXT)) if text.startswith(_NOT_TEXT) else text


def open_row(row: Mapping[str, Any], keyring: Keyring) -> dict[str, Any]:
    opened = map_secrets(row, lambda value: keyring.open(value, str(row["id"])))
    if row["secret_is_text"]:
        opened["secret"] = secret_key(opened["secret"]).decode()
    return opened


def _sealed_columns(row: Mapping[str, Any], keyring: Keyring) -> dict[str, Any]:
    opened = open_row(row, keyring)
    sealed = map_secrets(opened, lambda text: keyring.seal(text, str(row["id"])))
    with suppress(InvalidInput):  # such a key is reported when it is used
        sealed["public_key"] = public_key(opened["secret"], row["signing"])
    return {name: sealed[name] for name in _COLUMNS}


def reseal(conn: psycopg.Connection[Any], row: Mapping[str, Any], keyring: Keyring) -> bool:
    """Seals a row with the newest key. False if it has changed or is locked."""
    query = with_columns(_SQL["store"], _COLUMNS)
    return conn.execute(query, {**row, "row": Jsonb(_sealed_columns(row, keyring))}).rowcount == 1


def read_secrets(conn: psycopg.Connection[Any]) -> list[dict[str, Any]]:
    query = with_columns(_SQL["all_rows"], _COLUMNS)
    return conn.cursor(row_factory=dict_row).execute(query).fetchall()


def seal_plain_slice(
    conn: psycopg.Connection[Any], keyring: Keyring, after: int
) -> tuple[int | None, int]:
    """Seals some of what plain SQL has written, from the subscription numbered `after` on.

    Returns where to go on, or None at the end; and how many rows the table refused.
    """
    query = with_columns(_SQL["plain_rows"], _COLUMNS)
    rows, changes = conn.cursor(row_factory=dict_row).execute(query, [after]).fetchall(), []
    if not rows:
        return None, 0
    for row in rows:
        with suppress(CannotOpen, LookupError, TypeError):  # reported when it is next used
            sealed = _sealed_columns(row, keyring)
            changes.append({"id": str(row["id"]), "version": row["version"], "sealed": sealed})
    ((refused,),) = conn.execute(_SQL["store_sealed"], [Jsonb(changes)])
    return rows[-1]["number"], refused


def register_keys(executor: Executor, keyring: Keyring) -> None:
    """Refuses keys that have nothing in common with the database's."""
    if keyring.fingerprints[0] in _known_keys(executor):
        return  # with no lock, which an application's transaction would keep
    with executor.transaction():
        executor.rows(_SQL["lock_keys"])
        known = _known_keys(executor)
        if known and known.isdisjoint(keyring.fingerprints):
            raise OutboxError(
                "OUTBOX_ENCRYPTION_KEY has none of the keys that this database's secrets are "
                f"sealed with (fingerprints: {', '.join(sorted(known))})"
            )
        executor.rows(_SQL["add_key"], fingerprint=keyring.fingerprints[0])


def _known_keys(executor: Executor) -> set[str]:
    return {row["fingerprint"] for row in executor.rows(_SQL["known_keys"])}
