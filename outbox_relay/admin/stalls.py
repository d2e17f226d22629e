"""The doctor's checks for what stalls a database that is up. They read no table of the outbox."""

from collections.abc import Iterator
from contextlib import suppress

from psycopg import errors

from outbox_relay.admin.access import Session
from outbox_relay.db.blockers import lasting_holders
from outbox_relay.db.connections import describe
from outbox_relay.db.queries import load_queries

_SQL = load_queries("health")
CHECKS = ("locks", "replication", "connections", "time-outs", "disk")
FREE_CONNECTIONS = "end idle sessions, raise the limit, or use PgBouncer"
_MEND_STANDBY = "bring the standby back, or take it out of synchronous_standby_names"


def find_stalls(session: Session) -> Iterator[tuple[str, str, str]]:
    """The check, what is wrong, and how to mend it."""
    for holder in lasting_holders(session.conn):
        if holder.awaits_standby:
            yield "replication", str(holder), _MEND_STANDBY
        elif holder.blocks:
            yield "locks", str(holder), f"let it finish, or: {holder.mend}"
    server = session.row(_SQL["server"])
    if server["lacks_standby"]:
        yield "replication", "commits need a synchronous standby, and there is none", _MEND_STANDBY
    if server["connections"] >= 0.95 * server["most"]:
        yield "connections", "{connections} of {most} are in use".format(**server), FREE_CONNECTIONS
    if 0 < (limit := server["statement_milliseconds"]) < 1000:
        yield (
            "time-outs",
            f"statement_timeout is {limit} ms, which can cancel a relay's work again and again",
            "raise it for the relay's role: alter role … set statement_timeout = '1min'",
        )
    try:
        _try_writing(session)
    except errors.DiskFull as error:
        yield "disk", f"the database's disk is full: {describe(error)}", "give it more space"


def _try_writing(session: Session) -> None:
    untestable = (errors.InsufficientPrivilege, errors.ReadOnlySqlTransaction, errors.QueryCanceled)
    with suppress(*untestable), session.conn.transaction(force_rollback=True):
        session.rows(_SQL["try_writing"])
