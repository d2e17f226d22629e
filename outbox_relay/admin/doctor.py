"""Finds what is wrong with an installation, and says how to mend it."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg
from cryptography import x509

from outbox_relay.admin.access import Access, Row, Session
from outbox_relay.admin.trial import load_rows
from outbox_relay.connections import describe
from outbox_relay.destinations.webhook import parse_url
from outbox_relay.destinations.webhook.addresses import refusal
from outbox_relay.destinations.webhook.tls import load_identities
from outbox_relay.errors import OutboxError
from outbox_relay.listening import check_listening
from outbox_relay.loops import run_on_thread
from outbox_relay.queries import load_queries
from outbox_relay.schema import installed_schema
from outbox_relay.sealing import read_subscription

_SQL = load_queries("health")
_EXPIRY_WARNING = timedelta(days=30)
_RULES = {  # of `outbox.violations`
    "no head": "keys are stuck, with no delivery that is due",
    "second head": "deliveries could overtake an earlier one of their key",
    "no event": "deliveries have no event",
    "no subscription": "deliveries have no subscription",
    "wrong tenant": "deliveries wait for a subscription of another tenant",
    "not for the tenant": "deliveries are of events that their tenant may not see",
    "below a floor": "events wait below the number from which a relay routes",
}
Problems = Iterator[tuple[str, str]]  # what is wrong, and how to mend it


def examine(access: Access, long_transaction: timedelta) -> list[Row]:
    access.require_all_tenants("doctor")
    with access.session(check_schema=False) as session:
        findings = _findings("schema", _schema(session))
        if not findings[0]["ok"]:
            return findings
        findings += _findings("row security", _row_security(session))
        if not findings[-1]["ok"]:  # the other checks could be missing rows too
            return findings
        numbers = session.rows(load_queries("subscriptions")["numbers_to_check"])
        rows = load_rows(access, session, [row["number"] for row in numbers])
        checks = {
            "listen": _listen(access),
            "relays": _relays(session),
            "queue": _queue(session),
            "event types": _event_types(session),
            "vacuum": _vacuum(session, long_transaction),
            "notify queue": _notify_queue(session),
            "secrets": _secrets(access, rows),
            "addresses": _addresses(access, rows),
            "certificates": _certificates(rows),
        }
        return findings + [row for name, found in checks.items() for row in _findings(name, found)]


def _findings(check: str, problems: Problems) -> list[Row]:
    failed = [{"check": check, "ok": False, "detail": what, "mend": how} for what, how in problems]
    return failed or [{"check": check, "ok": True, "detail": None, "mend": None}]


def _name(row: Row) -> str:
    return str(row["name"] or row["id"])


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
            "a running relay repairs this by itself; `outbox-relay run --drain` does it now",
        )


def _event_types(session: Session) -> Problems:
    if session.rows(_SQL["published_by_migration"]):
        yield (
            "the upgrade published *, so tenants can see and subscribe to every type",
            "publish what they need with `outbox-relay event-type publish`, then unpublish '*'; "
            "or publish '*' yourself to keep it",
        )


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
    for row in session.rows(_SQL["unserved_handlers"]):
        yield f"no running relay has the handler {row['name']}", "start `outbox-relay run --app`"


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


def _secrets(access: Access, rows: list[Row]) -> Problems:
    if access.settings.encryption_key is None:
        yield "OUTBOX_ENCRYPTION_KEY is not set here", "set it as the relays have it"
        return
    for row in rows:
        try:
            load_identities(read_subscription(row, access.keyring))
        except OutboxError as error:
            yield (
                f"{_name(row)}: {error}",
                "restore the key, or set new secrets with `outbox-relay subscription update`",
            )


def _addresses(access: Access, rows: list[Row]) -> Problems:
    names_by_host: dict[str, list[str]] = {}
    for row in rows:
        try:
            if row["url"].startswith("http"):
                host = parse_url(row["url"]).raw_host or ""
                names_by_host.setdefault(host, []).append(_name(row))
        except OutboxError as error:
            yield f"{_name(row)}: {error}", "correct the URL"
    with ThreadPoolExecutor(32) as threads:
        resolved = list(threads.map(_resolve, names_by_host))
    for (host, names), addresses in zip(names_by_host.items(), resolved, strict=True):
        who = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        refusals = [refusal(address, access.settings.allow_networks) for address in addresses]
        if not addresses:
            yield f"{who}: cannot resolve {host}", "correct the URL, or its DNS record"
        elif all(refusals):
            problem, _, mend = str(refusals[0]).partition("; ")
            yield f"{who}: {problem}", mend


def _resolve(host: str) -> list[str]:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def _certificates(rows: list[Row]) -> Problems:
    for row in rows:
        for column in ("client_cert_pem", "ca_pem"):
            try:
                chain = x509.load_pem_x509_certificates((row[column] or "").encode())
            except ValueError:
                continue  # there is none, or the check of secrets has reported it
            # A chain needs every link; a bundle of CAs needs any one.
            ends = (max if column == "ca_pem" else min)(c.not_valid_after_utc for c in chain)
            if ends < datetime.now(UTC) + _EXPIRY_WARNING:
                yield (
                    f"{_name(row)}: {column} is valid only until {ends:%Y-%m-%d}",
                    "replace it with `outbox-relay subscription update`",
                )
