"""Runs several statements in the caller's transaction, and leaves it as it was if one fails."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

from outbox_relay.db.executor import Executor
from outbox_relay.db.queries import load_queries
from outbox_relay.drivers import driver_connection, is_async, run_in_tx
from outbox_relay.drivers.contract import Call, Statement

_SQL = load_queries("borrowing")
_READ, _WRITE = Statement(_SQL["read_settings"]), Statement(_SQL["write_settings"])
_READABLE = {"intervalstyle": "postgres", "datestyle": "ISO", "extra_float_digits": "1"}


def require_blocking(tx: object) -> None:
    if is_async(tx):
        raise TypeError(
            "Admin blocks, so its connection must be a synchronous one; in async code, leave "
            "connection out and call it with asyncio.to_thread"
        )


@contextmanager
def borrowed(tx: object) -> Iterator[Executor]:
    # Through the adapter first, which refuses autocommit and flushes a session.
    before = run_in_tx(tx, Call.of("Admin", _READ, [], str))
    assert isinstance(before, str)
    executor = _executor_on(driver_connection(tx))
    with executor.transaction():
        run_in_tx(tx, Call.of("Admin", _WRITE, [json.dumps(_READABLE)], str))
        yield executor
        run_in_tx(tx, Call.of("Admin", _WRITE, [before], str))


def _executor_on(conn: Any) -> Executor:
    if isinstance(conn, psycopg.Connection):
        return Executor(conn)
    if not hasattr(conn, "get_transaction_status"):
        raise TypeError(f"Admin works on psycopg and psycopg2, not on {type(conn).__module__}")
    from outbox_relay.drivers.psycopg2_executor import Psycopg2Executor

    return Psycopg2Executor(conn)
