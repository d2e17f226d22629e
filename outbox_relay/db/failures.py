"""Tells a lost database from one that is there, and cannot do as it is asked just now."""

import re

import psycopg
from psycopg import errors

# Worth trying again. After a failover, old connections may lead to a read-only server.
OUTAGE = (
    psycopg.OperationalError,
    errors.ReadOnlySqlTransaction,
    errors.IdleInTransactionSessionTimeout,
    errors.TransactionTimeout,
)


class AllConnectionsBusy(psycopg.OperationalError):
    pass


class NotReplicated(psycopg.OperationalError):
    """Reported, and never raised: the commit stands."""


_CROWDED = "the database has no connection to spare"
_CAUSES: dict[type[psycopg.Error], str] = {
    AllConnectionsBusy: "the database is slow, and every connection is busy",
    NotReplicated: "synchronous replication hangs, so a commit is on the primary only",
    errors.LockNotAvailable: "gave way to another session's lock",
    errors.DeadlockDetected: "gave way in a deadlock",
    errors.QueryCanceled: "a statement timed out or was cancelled",
    errors.DiskFull: "the database's disk is full",
    errors.TooManyConnections: _CROWDED,
}
_LOSSES = ("08", "25", "28", "57P")  # how their SQLSTATEs begin
# libpq gives no SQLSTATE for a refused connection. The last is PgBouncer's.
_NO_ROOM = re.compile("too many (clients|connections)|connection slots|no more connections allowed")


def is_crowded(error: psycopg.Error) -> bool:
    return not error.sqlstate and bool(_NO_ROOM.search(str(error)))


def cause_of(error: psycopg.Error) -> str | None:
    """Of an `OUTAGE`. None if the connection was lost, and the next may be to another server."""
    if is_crowded(error):
        return _CROWDED
    if type(error) in _CAUSES:
        return _CAUSES[type(error)]
    if not error.sqlstate or error.sqlstate.startswith(_LOSSES):
        return None
    return f"the database refused a statement ({error.sqlstate})"
