"""Finds the transactions that are in the outbox's way."""

import time
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.rows import class_row

from outbox_relay.db.queries import load_queries

_SQL = load_queries("blockers")
_LASTING_SECONDS = 1  # anything shorter is ordinary contention
_WATCH_SECONDS = 3  # long enough for work that gave way to come back


@dataclass
class Holder:
    transaction: str
    who: str
    what: str
    mend: str
    blocks: bool  # it shuts others out of a table or lock, or someone was seen to wait for it
    awaits_standby: bool

    def __str__(self) -> str:
        waiting = ", while it waits for synchronous replication" if self.awaits_standby else ""
        return f"{self.who} holds locks on {self.what}{waiting}"


def lasting_holders(conn: psycopg.Connection[Any]) -> list[Holder]:
    """Watches for a while, since another role's start times are hidden, and so are row locks."""
    started, holders = time.monotonic(), _look(conn)
    while holders:
        is_clear = any(h.blocks or h.awaits_standby for h in holders.values())
        if time.monotonic() - started > (_LASTING_SECONDS if is_clear else _WATCH_SECONDS):
            break
        time.sleep(0.1)
        earlier, holders = holders, {k: h for k, h in _look(conn).items() if k in holders}
        for transaction, holder in holders.items():
            holder.blocks |= earlier[transaction].blocks
    return list(holders.values())


def _look(conn: psycopg.Connection[Any]) -> dict[str, Holder]:
    found = conn.cursor(row_factory=class_row(Holder)).execute(_SQL["suspects"])
    return {holder.transaction: holder for holder in found}
