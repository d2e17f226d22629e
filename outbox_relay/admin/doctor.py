"""Finds what is wrong with an installation, and says how to mend it."""

from collections.abc import Iterable, Iterator
from datetime import timedelta

import psycopg

from outbox_relay.admin.access import Access, Row, Session
from outbox_relay.admin.records import Finding
from outbox_relay.admin.stalls import CHECKS, FREE_CONNECTIONS, find_stalls
from outbox_relay.admin.trial import load_rows
from outbox_relay.db.connections import describe
from outbox_relay.db.failures import is_crowded
from outbox_relay.db.listening import check_listening
from outbox_relay.db.queries import load_queries
from outbox_relay.db.schema import installed_schema
from outbox_relay.destinations import KINDS
from outbox_relay.errors import OutboxError
from outbox_relay.runtime.loops import run_on_thread
from outbox_relay.subscriptions.loading import read_subscription
from outbox_relay.values.times import format_duration

_SQL = load_queries("health")
_RULES = {  # of `outbox.violations`
    "no head": "keys are stuck, with no delivery that is due",
    "second head": "deliveries could overtake an earlier one of their key",
    "no event": "deliveries have no event",
    "dead letter with no event": "dead letters have no event",
    "no subscription": "deliveries have no subscription",
    "wrong tenant": "deliveries wait for a subscription of another tenant",
    "not for the tenant": "deliveries are of events that their tenant may not see",
    "below a floor": "events wait below the number from which a relay routes",
}
_MOST_NAMED = 20
Problems = Iterator[tuple[str, str]]  # what is wrong, and how to mend it


def examine(access: Access, long_transaction: timedelta) -> list[Finding]:
    access.require_own_connection("doctor")
    try:
        with access.session(check_schema=False) as session:
            stalls = list(find_stalls(session))
            findings = _installation(access, session, long_transaction)
    except psycopg.OperationalError as error:
        if not is_crowded(error):
            raise
        return _findings("connections", [(describe(error), FREE_CONNECTIONS)])
    for check in CHECKS:
        findings += _findings(check, [(what, how) for name, what, how in stalls if name == check])
    return findings


def _installation(access: Access, session: Session, long_transaction: timedelta) -> list[Finding]:
    findings = _findings("schema", _briefly(session, _schema(session)))
    if not findings[0]["ok"]:
        return findings
    findings += _findings("row security", _briefly(session, _row_security(session)))
    if not findings[-1]["ok"]:  # the other checks could be missing rows too
        return findings
    rows: list[Row] = []
    checks = {
        "listen": list(_listen(access)),
        "relays": _briefly(session, _relays(session)),
        "queue": _briefly(session, _queue(session)),
        "event types": _briefly(session, _event_types(session)),
        "pause": _briefly(session, _pause(session)),
        "abandoned": _briefly(session, _abandoned(access, session)),
        "vacuum": list(_vacuum(session, long_transaction)),
        "notify queue": list(_notify_queue(session)),
        "secrets": _briefly(session, _secrets(access, session, rows)),
    }
    for name, kind in KINDS.items():
        for check in kind.checks:
            checks.setdefault(check, [])
        its_own = [read_subscription(row, None) for row in rows if row["kind"] == name]
        for check, detail, mend in kind.examine(access.settings, its_own):
            checks[check].append((detail, mend))
    return findings + [row for name, found in checks.items() for row in _findings(name, found)]


def _briefly(session: Session, check: Problems) -> list[tuple[str, str]]:
    """Runs a check, unless it would have to wait for a lock."""
    try:
        with session.conn.transaction():
            session.rows(_SQL["limit_lock_waits"])
            return list(check)
    except (psycopg.errors.LockNotAvailable, psycopg.errors.QueryCanceled) as error:
        return [(f"could not be checked: {describe(error)}", "see locks and time-outs")]


def _findings(check: str, problems: Iterable[tuple[str, str]]) -> list[Finding]:
    failed = [Finding(check=check, ok=False, detail=what, mend=how) for what, how in problems]
    return failed or [Finding(check=check, ok=True, detail=None, mend=None)]


def _schema(session: Session) -> Problems:
    if problem := installed_schema(session.conn).problem():
        yield problem


def _row_security(session: Session) -> Problems:
    for row in session.rows(_SQL["hiding_policies"]):
        yield row["problem"], row["mend"]


def _queue(session: Session) -> Problems:
    for row in session.rows(_SQL["violations"]):
        yield (
            f"{_RULES.get(row['rule'], row['rule'])}: {row['count']}, from seq {row['first']} on",
            "a running relay repairs this by itself",
        )


def _event_types(session: Session) -> Problems:
    if session.rows(_SQL["published_by_migration"]):
        yield (
            "the upgrade published *, so tenants can see and subscribe to every type",
            "publish what they need with `outbox-relay event-type publish`, then unpublish '*'; "
            "or publish '*' yourself to keep it",
        )


def _pause(session: Session) -> Problems:
    pause = session.row(_SQL["paused_with_all"])
    if pause["count"] or pause["is_in_force"]:
        more = ", and new ones start paused too" if pause["is_in_force"] else ""
        yield (
            f"a pause of all subscriptions still holds {pause['count']:,}{more}",
            "resume them all when you are ready",
        )


def _abandoned(access: Access, session: Session) -> Problems:
    rows = session.rows(_SQL["abandoned"], retention=access.settings.retention)
    for row in rows[:_MOST_NAMED]:
        whose = f" of {row['tenant']}" if row["tenant"] else ""
        state = "disabled" if row["is_disabled"] else "paused"
        yield (
            f"{row['name'] or row['id']}{whose} is {state}, and its queue of "
            f"{format_duration(row['seconds'])} holds back pruning",
            f"resume or remove {row['id']}, or give it an expire_after",
        )
    if len(rows) > _MOST_NAMED:
        yield f"so do {len(rows) - _MOST_NAMED:,} more", "set OUTBOX_SELF_SERVICE_EXPIRE_AFTER"


def _listen(access: Access) -> Problems:
    url = access.settings.listen_url or access.settings.database_url
    try:
        run_on_thread(check_listening(url))
    except psycopg.Error as error:
        yield (
            f"LISTEN is not working, so relays poll: {describe(error)}",
            "set OUTBOX_LISTEN_URL to a direct connection to the primary",
        )


def _relays(session: Session) -> Problems:
    if not session.rows(_SQL["relays"]):
        yield "no relay is running", "start `outbox-relay run`"
        return
    for row in session.rows(_SQL["unserved"]):
        yield f"no running relay has {row['needs']}", "start a relay that has it"


def _vacuum(session: Session, older_than: timedelta) -> Problems:
    for row in session.rows(_SQL["vacuum_blockers"], older_than=older_than):
        yield f"{row['who']} is holding back vacuum", f"let it finish, or: {row['mend']}"


def _notify_queue(session: Session) -> Problems:
    # It is empty unless a listener has stopped reading.
    if (usage := session.row(_SQL["notify_queue"])["usage"]) > 0.001:
        yield (
            f"the NOTIFY queue is {usage:.1%} full; when it is full, producers' commits fail",
            "end the session that listens and sits in a transaction, or no longer reads",
        )


def _secrets(access: Access, session: Session, rows: list[Row]) -> Problems:
    """Leaves the subscriptions that it read in `rows`, for the destinations' checks."""
    numbers = session.rows(load_queries("subscriptions")["numbers_to_check"])
    rows += load_rows(access, session, [row["number"] for row in numbers])
    if access.settings.encryption_key is None:
        yield "OUTBOX_ENCRYPTION_KEY is not set here", "set it as the relays have it"
        return
    for row in rows:
        try:
            read_subscription(row, access.keyring)
        except OutboxError as error:
            yield (
                f"{row['name'] or row['id']}: {error}",
                "restore the key, or set new secrets with `outbox-relay subscription update`",
            )
