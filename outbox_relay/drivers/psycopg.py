from functools import partial
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import scalar_row

from outbox_relay.drivers import contract
from outbox_relay.drivers.contract import Binding, Parameters, Statement


def bind(tx: Any) -> Binding:
    conn = unwrap(tx)
    if isinstance(conn, psycopg.Connection):
        return partial(_run, conn), False
    if isinstance(conn, psycopg.AsyncConnection):
        return partial(_run_async, conn), True
    raise contract.unsupported(tx.__class__)


def unwrap(tx: Any) -> Any:
    return getattr(tx, "connection", None)  # a connection's own is itself


# A cursor of our own leaves the caller's results and row factory alone. Nothing is prepared,
# since the connection may go through PgBouncer.
def _run(conn: psycopg.Connection[Any], statement: Statement, parameters: Parameters) -> Any:
    _require_transaction(conn)
    cursor = psycopg.RawCursor(conn, row_factory=scalar_row)
    return cursor.execute(statement.numbered, parameters, prepare=False).fetchone()


async def _run_async(
    conn: psycopg.AsyncConnection[Any], statement: Statement, parameters: Parameters
) -> Any:
    _require_transaction(conn)
    cursor = psycopg.AsyncRawCursor(conn, row_factory=scalar_row)
    await cursor.execute(statement.numbered, parameters, prepare=False)
    return await cursor.fetchone()


def _require_transaction(conn: psycopg.BaseConnection[Any]) -> None:
    if conn.autocommit and conn.pgconn.transaction_status == TransactionStatus.IDLE:
        raise contract.not_in_transaction("use `with conn.transaction():`")
