from functools import partial
from typing import Any

from psycopg2 import extensions

from outbox_relay.db.queries import load_queries
from outbox_relay.drivers import contract
from outbox_relay.drivers.contract import Binding, Parameters, Statement

_NOTHING = load_queries("in_tx")["nothing"]


def bind(tx: Any) -> Binding:
    conn = unwrap(tx)
    if not isinstance(conn, extensions.connection):
        raise contract.unsupported(tx.__class__)
    return partial(_run, conn), False


def unwrap(tx: Any) -> Any:
    return tx.connection if isinstance(tx, extensions.cursor) else tx


def _run(conn: Any, statement: Statement, parameters: Parameters) -> Any:
    with conn.cursor(cursor_factory=extensions.cursor) as cursor:
        if conn.autocommit and _is_idle(conn):
            cursor.execute(_NOTHING)  # `with conn:` shows only once a statement has begun it
            if _is_idle(conn):
                raise contract.not_in_transaction("use `with conn:`, or turn autocommit off")
        cursor.execute(statement.percent, parameters)
        return cursor.fetchone()[0]


def _is_idle(conn: Any) -> bool:
    return bool(conn.get_transaction_status() == extensions.TRANSACTION_STATUS_IDLE)
