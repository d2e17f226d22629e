"""Operations on kept events."""

from collections.abc import Iterator, Sequence
from typing import Unpack
from uuid import UUID

from outbox_relay.admin.access import Access, Progress, Row, Session
from outbox_relay.admin.arguments import Moment, as_uuid, page_size, time_range
from outbox_relay.admin.event_search import EventSearch, Filters, labels
from outbox_relay.admin.records import Attempt, Event, Story
from outbox_relay.db.queries import load_queries
from outbox_relay.errors import InvalidInput, NeedsConsent, NotFound
from outbox_relay.values.labels import Label

_SQL = load_queries("events")
_WHY_NONE = "it was never committed, or it was cancelled, pruned or erased"


class Events:
    def __init__(self, access: Access) -> None:
        self._access = access

    def search(
        self,
        text: str | None = None,
        *,
        cursor: int | None = None,
        limit: int = 50,
        **filters: Unpack[Filters],
    ) -> list[Event]:
        """Newest first. `text` is an id, type, key, tenant or idempotency key.

        For the next page, pass the last row's `seq` as `cursor`.
        """
        with self._access.session() as session:
            search = EventSearch(session, **filters)
            return search.newest(page_size(limit), text or None, cursor, broad=True)

    def follow(self, *, limit: int = 50, **filters: Unpack[Filters]) -> Iterator[list[Event]]:
        """The newest that fit, oldest first; and then, each time, those that have come to fit."""
        self._access.require_own_connection("follow")
        with self._access.session() as session:
            yield from EventSearch(session, **filters).follow(page_size(limit))

    def stories(self, reference: Label, *, limit: int = 20) -> list[Story]:
        """All about the newest events with this id, key or idempotency key."""
        with self._access.session() as session:
            found = EventSearch(session).newest(page_size(limit), str(reference))
            if not found:
                raise NotFound(
                    f"no event has the id, key or idempotency key {str(reference)!r}: {_WHY_NONE}"
                )
            return [read_story(session, event) for event in found]

    def story(self, event_id: str | UUID) -> Story:
        """All about one event: its payload, deliveries and attempts, and why it waits."""
        with self._access.session() as session:
            return read_story(session, find_event(session, event_id))

    def replay(
        self,
        ids: Sequence[str | UUID] | None = None,
        *,
        subscription: str | UUID | None = None,
        type: str | None = None,
        key: Label | None = None,
        tenant: Label | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        all: bool = False,
        new_ids: bool = False,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Sends kept events again, to `subscription` or to all that match them now.

        Returns the number of deliveries queued; with `dry_run`, or in the caller's
        transaction, of events chosen.
        """
        selection = _selection(ids, type, key, tenant, since, until)
        if not all and not any(value is not None for value in selection.values()):
            problem = "no events are chosen by id, type, key, tenant or time"
            raise NeedsConsent(problem, "all", "choose every one")
        selection["is_erasure"] = False
        if self._access.scope is not None and subscription is None:
            raise InvalidInput("a tenant must name the subscription to replay to")
        with self._access.session() as session:
            number = session.subscription_number(subscription)
            if dry_run:
                return int(session.row(_SQL["count"], **selection)["total"])
            session.spend("resends" if len(selection["ids"] or ()) == 1 else "replays")
            return session.work_through(
                _SQL, "replay_events", progress, **selection, number=number, new_ids=new_ids
            )

    def erase(
        self,
        ids: Sequence[str | UUID] | None = None,
        *,
        key: Label | None = None,
        tenant: Label | None = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> int:
        """Deletes events with their pending deliveries, attempts and dead letters.

        A tenant's erasure hides them at once, and leaves the operator's deliveries to finish.
        """
        selection = _selection(ids, None, key, tenant, None, None) | {"is_erasure": True}
        if ids is None and key is None and tenant is None:
            raise InvalidInput("choose the events to erase by id, tenant or key")
        with self._access.session() as session:
            counted = session.row(_SQL["count"], **selection)
            if counted["several_tenants"] and ids is None:
                raise InvalidInput("several tenants have events with that key; name the tenant too")
            if dry_run:
                return int(counted["total"])
            action = "erase" if self._access.scope is None else "erase_for_tenant"
            return session.work_through(_SQL, action, progress, **selection)


def _selection(
    ids: Sequence[str | UUID] | None,
    type: str | None,
    key: Label | None,
    tenant: Label | None,
    since: Moment | None,
    until: Moment | None,
) -> Row:
    ids = [ids] if isinstance(ids, str | UUID) else ids
    for event_id in ids or ():
        if not as_uuid(event_id):
            raise InvalidInput(f"{event_id!r} is not an event id")
    parsed = None if ids is None else [as_uuid(event_id) for event_id in ids]
    return {"ids": parsed} | labels(type, key, tenant) | time_range(since, until)


def find_event(session: Session, event_id: str | UUID) -> Event:
    if wanted := as_uuid(event_id):
        for event in EventSearch(session).newest(1, only_id=wanted):
            return event
    raise NotFound(f"no event has the id {str(event_id)!r}: {_WHY_NONE}")


def read_story(session: Session, event: Event, number: int | None = None) -> Story:
    """With all of its deliveries, or with that to the subscription of this number."""
    details = session.rows(_SQL["details"], **event)
    if not details:
        raise NotFound(f"event {event['id']} has just been pruned or erased")
    deliveries = session.rows(_SQL["deliveries"], **event, number=number)
    attempts: dict[int, list[Attempt]] = {}
    for attempt in session.rows(_SQL["attempts"], **event, number=number):
        attempts.setdefault(attempt.pop("subscription"), []).append(attempt)
    for delivery in deliveries:
        delivery["history"] = attempts.get(delivery.pop("subscription"), [])
    return {
        **event,
        "note": _note(event["status"], details[0]),
        "payload": details[0]["payload"],
        "metadata": details[0]["metadata"],
        "deliveries": deliveries,
    }


def _note(status: str, details: Row) -> str | None:
    if details["erased"]:
        return "its tenant has erased it; it is deleted once these deliveries have finished"
    if status == "unrouted":
        return "waiting to be routed" + ("" if details["has_relay"] else ": no relay is running")
    if status == "unmatched":
        yet = "; a backfill has yet to reach it" if details["backfilling"] else ""
        return f"no subscription matched its type, tenant and payload{yet}"
    return None
