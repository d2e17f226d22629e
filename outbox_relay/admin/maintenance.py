"""Migrating, pruning, sanitizing and changing the encryption key."""

from datetime import timedelta

from outbox_relay.admin.access import Access, Progress
from outbox_relay.db import schema
from outbox_relay.db.queries import load_queries
from outbox_relay.errors import OutboxError
from outbox_relay.subscriptions import sealing
from outbox_relay.subscriptions.keyring import CannotOpen


def migrate(access: Access, inbox_only: bool) -> int:
    access.require_own_connection("migrate")
    with access.session(check_schema=False) as session:
        return schema.migrate(session.conn, inbox_only=inbox_only)


def prune(access: Access, older_than: timedelta, progress: Progress | None) -> int:
    access.require_own_connection("prune")
    total = 0
    with access.session() as session:
        for job, arguments in (("prune_erased", []), ("prune", [older_than])):
            after = 0
            while after is not None:
                after, pruned, *_ = session.call(job, *arguments, after)[0]
                total += pruned
                if progress:
                    progress(total, None)
    return total


def prune_inbox(access: Access, older_than: timedelta, progress: Progress | None) -> int:
    access.require_own_connection("prune")
    query, total = load_queries("health")["prune_inbox"], 0
    with access.session(check_schema=False) as session:
        while pruned := session.conn.execute(query, {"older_than": older_than}).rowcount:
            total += pruned
            if progress:
                progress(total, None)
    return total


def sanitize(access: Access) -> int:
    access.require_own_connection("sanitize")
    queries = load_queries("sanitizing")
    with access.session() as session, session.transaction():
        # Before the lock too, which would stall a database that is in use.
        for query in ("relays", "lock", "relays"):
            if [row for row in session.rows(queries[query]) if row["count"]]:
                raise OutboxError(
                    "a relay is running on this database; if it is a copy that was made "
                    "in the last ten seconds, try again"
                )
        paused = len(session.rows(queries["disarm_subscriptions"]))
        session.rows(queries["drop_queues_and_keys"])
    return paused


def rekey(access: Access, progress: Progress | None) -> int:
    access.require_own_connection("rekey")
    keyring, left = access.keyring, []
    with access.session() as session:
        sealing.register_keys(session.executor, keyring)
        rows = sealing.read_secrets(session.conn)
        for done, row in enumerate(rows, 1):
            try:
                if not sealing.reseal(session.conn, row, keyring):
                    left.append(f"{row['name'] or row['id']} was being changed")
            except CannotOpen as error:
                left.append(f"{row['name'] or row['id']}: {error}")
            if progress:
                progress(done, len(rows))
        if left:
            raise OutboxError(
                f"{len(left)} of {len(rows)} subscriptions were not rekeyed, so keep the old keys "
                f"and run this again ({left[0]})"
            )
        session.conn.execute(load_queries("sealing")["keep_only_key"], [keyring.fingerprints[0]])
    return len(rows)
