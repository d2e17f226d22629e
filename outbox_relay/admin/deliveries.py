"""The delivery log: what has become of each event at each subscription."""

import builtins
import re
from functools import partial
from uuid import UUID

from outbox_relay.admin.access import Access, Progress, Row, Session
from outbox_relay.admin.arguments import NO_CURSOR, Moment, one_of, page_size, time_range
from outbox_relay.admin.event_search import labels
from outbox_relay.admin.events import find_event, read_story
from outbox_relay.admin.records import (
    DeliveryStory,
    Event,
    LoggedDelivery,
    RecentAttempts,
    Resent,
    Story,
)
from outbox_relay.admin.statuses import DELIVERY_STATUSES, numbers_in_view, state_of
from outbox_relay.db.queries import load_queries, with_parts
from outbox_relay.errors import InvalidInput, NotFound

_SQL = load_queries("deliveries")
_FAILURES_SHOWN = 5


class Deliveries:
    def __init__(self, access: Access) -> None:
        self._access = access

    def list(
        self,
        *,
        subscription: str | UUID | None = None,
        status: str | None = None,
        type: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        cursor: str | None = None,
        limit: int = 50,
    ) -> builtins.list[LoggedDelivery]:
        """Newest event first. For the next page, pass the last row's `cursor`.

        The status `retrying` picks those that are pending and have failed. The times are of `at`.
        """
        status = one_of("status", status, DELIVERY_STATUSES)
        given = time_range(since, until) | labels(type, None, None) | _position(cursor)
        given |= {"limit": page_size(limit), "exact": bool(status or since or until)}
        statuses = [status] if status else [s for s in DELIVERY_STATUSES if s != "retrying"]
        with self._access.session() as session:
            numbers = numbers_in_view(session, session.subscription_number(subscription))
            found = " union all ".join(f"({_newest(status)})" for status in statuses)
            return session.search(with_parts(_SQL["list"], source=found), **given, numbers=numbers)

    def show(self, event: str | UUID, subscription: str | UUID) -> DeliveryStory:
        """With every attempt, and the request as the subscription's present settings make it."""
        from outbox_relay.admin.trial import preview_request

        with self._access.session() as session:
            found, its_event, story = _find(session, event, subscription)
            request = preview_request(self._access, session, found["number"], story)
            return {**story["deliveries"][0], "event": its_event, "request": request}

    def resend(
        self, event: str | UUID, subscription: str | UUID, *, new_id: bool = False
    ) -> Resent:
        """Makes it due now, whether it succeeded, is dead, or waits for a retry.

        `waiting` names what still holds it up, such as a pause. `new_id` gets past an inbox.
        """
        with self._access.session() as session:
            found, its_event, story = _find(session, event, subscription)
            before = story["deliveries"][0]
            has_run = any(not attempt["error_code"] for attempt in before["history"])
            if (
                before["kind"] == "handler"
                and before["status"] != "pending"
                and has_run
                and not new_id
            ):
                raise InvalidInput("its handler has run, and runs again only with a new id")
            session.spend("resends")
            members, given = [its_event["seq"]], {"number": found["number"], "new_ids": new_id}
            done = session.apply(_SQL, "resend", members, **given)
            if session.is_borrowed:
                return {
                    "status": "pending",
                    "waiting": "it is queued once this transaction commits",
                    "last_error": None,
                }
            now = _find(session, event, subscription)[2]["deliveries"][0]
            if not done and before["status"] == now["status"] != "pending":
                raise InvalidInput("the subscription may no longer receive this event")
            return {
                "status": now["status"],
                "waiting": now["waiting"],
                "last_error": now["last_error"],
            }

    def recent(self, subscription: str | UUID) -> RecentAttempts:
        """How its last 200 attempts went."""
        with self._access.session() as session:
            number = session.subscription_number(subscription)
            attempts = session.search(_SQL["latest_attempts"], number=number)
        seconds = sorted(attempt["seconds"] for attempt in attempts) or [None]
        failures = [attempt for attempt in attempts if attempt["error_code"]]
        return {
            "attempts": len(attempts),
            "failed": len(failures),
            "median_seconds": seconds[len(seconds) // 2],
            "p95_seconds": seconds[len(seconds) * 95 // 100],
            "failures": failures[:_FAILURES_SHOWN],
        }


def resend_given_up(
    session: Session, number: int, since: Moment, dry_run: bool, progress: Progress | None
) -> int:
    """The dead letters and expired deliveries of one subscription."""
    given = time_range(since, None) | {"number": number}
    if dry_run:
        return int(session.search(_SQL["count"], **given)[0]["total"])
    session.spend("replays")
    with session.transaction():
        count = session.work_through(_SQL, "recover", progress, **given)
    while (
        not session.is_borrowed
        and session.patiently(partial(session.row, _SQL["run_errand"], number=number))["more"]
    ):
        pass
    return count


def _newest(status: str) -> str:
    state = state_of(status)
    time = "e.created_at" if state == "pending" else "d.at"
    return with_parts(_SQL["newest"], source=_SQL[status], status=f"'{state}'", time=time)


def _position(cursor: str | None) -> Row:
    if cursor is None:
        return {"before_seq": NO_CURSOR, "before_number": 0}
    if not (parts := re.fullmatch(r"(-?[0-9]{1,18})\.(-?[0-9]{1,9})", str(cursor).strip())):
        raise InvalidInput("cursor must be that of a row")
    return {"before_seq": int(parts[1]), "before_number": int(parts[2])}


def _find(
    session: Session, event: str | UUID, subscription: str | UUID
) -> tuple[Row, Event, Story]:
    found, its_event = session.find_subscription(subscription), find_event(session, event)
    story = read_story(session, its_event, found["number"])
    if not story["deliveries"]:
        raise NotFound("that event has no delivery to that subscription")
    return found, its_event, story
