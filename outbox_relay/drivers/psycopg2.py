from functools import partial
from typing import Any

from psycopg2 import extensions

from outbox_relay.drivers import contract
from outbox_relay.drivers.contract import Binding, Parameters, Statement


def bind(tx: Any) -> Binding:
    conn = tx.connection if isinstance(tx, extensions.cursor) else tx
    if not isinstance(conn, extensions.connection):
        raise contract.unsupported(type(tx))
    return partial(_run, conn), False


def _run(conn: Any, statement: Statement, parameters: Parameters) -> Any:
    if conn.autocommit and conn.get_transaction_status() == extensions.TRANSACTION_STATUS_IDLE:
        raise contract.not_in_transaction("turn autocommit off")
    with conn.cursor(cursor_factory=extensions.cursor) as cursor:
        cursor.execute(statement.percent, parameters)
        return cursor.fetchone()[0]
