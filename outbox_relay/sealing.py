"""Which parts of a subscription are secret: its secrets, header values and URL credentials."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec
import psycopg
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from outbox_relay.errors import OutboxError
from outbox_relay.keyring import CannotOpen, Keyring
from outbox_relay.queries import load_queries
from outbox_relay.records import Subscription
from outbox_relay.settings import Settings
from outbox_relay.signing import secret_key

_SQL = load_queries("sealing")


def replace_credentials(url: str, change: Callable[[str], str]) -> str:
    parts = re.fullmatch(r"(\s*https?://)([^/?#]+)(@.*)", url, re.IGNORECASE | re.DOTALL)
    return parts[1] + change(parts[2]) + parts[3] if parts else url


def map_secrets(row: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """A copy of the columns with `change` applied to every secret part among them."""
    changed = dict(row)
    if row.get("url"):
        changed["url"] = replace_credentials(row["url"], change)
    if row.get("secret"):
        changed["secret"] = change(row["secret"])
    if row.get("headers"):
        changed["headers"] = {name: change(value) for name, value in row["headers"].items()}
    if row.get("old_secrets"):
        changed["old_secrets"] = [
            old | {"secret": change(old["secret"])} for old in row["old_secrets"]
        ]
    return changed


def open_row(row: Mapping[str, Any], keyring: Keyring) -> dict[str, Any]:
    opened = map_secrets(row, lambda value: keyring.open(value, str(row["id"])))
    if row["secret_is_text"]:
        opened["secret"] = secret_key(opened["secret"]).decode()
    return opened


def subscription_defaults(settings: Settings) -> list[Any]:
    """The parameters of the `subscriptions` query that follow the list of numbers."""
    return [settings.total_timeout, settings.max_attempts, list(settings.retry_schedule)]


def read_subscription(row: Mapping[str, Any], keyring: Keyring) -> Subscription:
    """From a row that the `subscriptions` query has just given."""

    def in_grace(retired: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """With the end of each grace moved from the database's clock onto this machine's."""
        now = datetime.fromisoformat(row["now"])
        left = [(datetime.fromisoformat(old["until"]) - now).total_seconds() for old in retired]
        return [
            old | {"until": time.time() + seconds}
            for old, seconds in zip(retired, left, strict=True)
            if seconds > 0
        ]

    client = {name: row[f"client_{name}"] for name in ("cert_pem", "key_ref", "key_ciphertext")}
    clients = [client] if client["cert_pem"] else []
    clients += in_grace([row["old_client"]] if row["old_client"] else [])
    current = {**row, "old_secrets": in_grace(row["old_secrets"]), "clients": clients}
    return msgspec.convert(open_row(current, keyring), Subscription)


def reseal(conn: psycopg.Connection[Any], row: Mapping[str, Any], keyring: Keyring) -> bool:
    """Seals a row with the newest key. False if it has changed or is locked."""
    sealed = map_secrets(open_row(row, keyring), lambda text: keyring.seal(text, str(row["id"])))
    sealed["headers"] = None if sealed["headers"] is None else Jsonb(sealed["headers"])
    sealed["old_secrets"] = Jsonb(sealed["old_secrets"])
    return conn.execute(_SQL["store"], sealed).rowcount == 1


def read_secrets(conn: psycopg.Connection[Any], *, plain_only: bool) -> list[dict[str, Any]]:
    query = _SQL["plain_rows" if plain_only else "all_rows"]
    return conn.cursor(row_factory=dict_row).execute(query).fetchall()


def seal_plain_rows(conn: psycopg.Connection[Any], keyring: Keyring) -> None:
    """Seals what was written in plain SQL."""
    for row in read_secrets(conn, plain_only=True):
        with suppress(CannotOpen, LookupError, TypeError):  # reported when it is next used
            reseal(conn, row, keyring)


def register_keys(conn: psycopg.Connection[Any], keyring: Keyring) -> None:
    """Refuses keys that have nothing in common with the database's."""
    with conn.transaction():
        conn.execute(_SQL["lock_keys"])
        known = {fingerprint for (fingerprint,) in conn.execute(_SQL["known_keys"])}
        if known and known.isdisjoint(keyring.fingerprints):
            raise OutboxError(
                "OUTBOX_ENCRYPTION_KEY has none of the keys that this database's secrets are "
                f"sealed with (fingerprints: {', '.join(sorted(known))})"
            )
        conn.execute(_SQL["add_keys"], [keyring.fingerprints[:1]])
