from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, MetaData, Table, update
from sqlalchemy.exc import InvalidRequestError, UnboundExecutionError
from sqlalchemy.orm import Session

from outbox_relay.drivers import contract
from outbox_relay.drivers.contract import Binding, Parameters, Statement

# Never run. A session that routes reads to a replica is asked where it would send this.
_A_WRITE = update(Table("events", MetaData(), schema="outbox"))


def bind(tx: Any) -> Binding:
    tx = _unscoped(tx)
    if isinstance(tx, Connection | Session):
        return partial(_run, tx), False
    if hasattr(tx, "run_sync"):
        return partial(tx.run_sync, _run), True
    raise contract.unsupported(tx.__class__)


def unwrap(tx: Any) -> Any:
    return connection_of(tx).connection.driver_connection


def connection_of(tx: Any) -> Connection:
    """The one that `tx` writes through."""
    tx = _unscoped(tx)
    tx = getattr(tx, "sync_session", None) or getattr(tx, "sync_connection", None) or tx
    if isinstance(tx, Connection):
        return tx
    conn: Connection = tx.connection(bind_arguments={"bind": write_bind(tx)})
    return conn


def write_bind(session: Session) -> Engine | Connection:
    try:
        return session.get_bind(clause=_A_WRITE)
    except UnboundExecutionError:
        # SQLAlchemy 2.0 keeps `binds` under a private name.
        binds = vars(session).get("_Session__binds") or getattr(session, "binds", {})
        engines: set[Engine] = set(binds.values())
        if not engines:
            raise
    if len(engines) > 1:
        raise TypeError(
            f"the session is bound to {len(engines)} engines. As tx, pass the connection to the "
            'outbox\'s database: session.connection(bind_arguments={"mapper": YourModel})'
        )
    return engines.pop()


def _unscoped(tx: Any) -> Any:
    # Scoped and async kinds are known by their methods, since importing the latter needs greenlet.
    return tx.registry() if hasattr(tx, "session_factory") else tx


def _run(tx: Any, statement: Statement, parameters: Parameters) -> Any:
    conn = connection_of(tx)
    if getattr(conn.connection.dbapi_connection, "autocommit", False):
        raise contract.not_in_transaction("use an isolation_level other than AUTOCOMMIT")
    if conn is not tx and tx.autoflush:
        _flush(tx)
    numbered = conn.dialect.paramstyle == "numeric_dollar"
    sql = statement.numbered if numbered else statement.percent
    driver: Any = conn.connection.driver_connection
    if (threshold := getattr(driver, "prepare_threshold", None)) is None:
        return conn.exec_driver_sql(sql, parameters).scalar_one()
    driver.prepare_threshold = None  # psycopg would prepare it, and PgBouncer may be in between
    try:
        return conn.exec_driver_sql(sql, parameters).scalar_one()
    finally:
        driver.prepare_threshold = threshold


def _flush(session: Session) -> None:
    """As before a query. The row locks of earlier changes are what puts a key's events in order."""
    try:
        session.flush()
    except InvalidRequestError as error:
        if "already flushing" not in str(error):  # the caller is a flush hook
            raise
