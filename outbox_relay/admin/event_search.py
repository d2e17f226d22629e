"""Finds events, once or as they come."""

from collections.abc import Iterator
from typing import TypedDict
from uuid import UUID

from psycopg.types.json import Jsonb

from outbox_relay.admin.access import Row, Session
from outbox_relay.admin.arguments import NO_CURSOR, Moment, as_uuid, one_of, time_range
from outbox_relay.admin.records import Event
from outbox_relay.admin.statuses import DELIVERY_STATUSES, SOURCES, numbers_in_view, state_of
from outbox_relay.db.queries import load_queries, with_parts
from outbox_relay.errors import InvalidInput
from outbox_relay.values.labels import Label, label_text

_SQL = load_queries("events")
_WITH_NO_DELIVERY = ("unrouted", "unmatched")
STATUSES = (*_WITH_NO_DELIVERY, *DELIVERY_STATUSES)
_PAGE = 1000


class Filters(TypedDict, total=False):
    type: str | None  # a name, or a pattern
    key: Label | None
    tenant: Label | None
    subscription: str | UUID | None  # has a delivery of it
    status: str | None  # of the event, or of any of its deliveries
    since: Moment | None  # of its emit
    until: Moment | None


class EventSearch:
    def __init__(
        self,
        session: Session,
        type: str | None = None,
        key: Label | None = None,
        tenant: Label | None = None,
        subscription: str | UUID | None = None,
        status: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
    ) -> None:
        self._session, status = session, one_of("status", status, STATUSES)
        number, state = session.subscription_number(subscription), None
        if status in _WITH_NO_DELIVERY:
            if number is not None:
                raise InvalidInput(f"status: an {status} event has no subscription")
            found = [_SQL[status]]
        elif status:
            found, state = [SOURCES[status]], state_of(status)
        else:
            names = ("pending", "attempted", "given_up") if number is not None else ()
            found = [SOURCES[name] for name in names]
        self._among = [with_parts(_SQL["among_source"], source=s) for s in found] or ["true"]
        self._can_change = bool(found)
        self._given = labels(type, key, tenant) | time_range(since, until)
        self._given |= {"number": number, "state": state, "seqs": None, "before": NO_CURSOR}
        self._given["numbers"] = numbers_in_view(session, number) if found else None

    def newest(
        self,
        limit: int,
        text: str | None = None,
        cursor: int | None = None,
        *,
        broad: bool = False,
        only_id: UUID | None = None,
        seqs: list[int] | None = None,
    ) -> list[Event]:
        """`text` is an id, key or idempotency key; or, if `broad`, a type or tenant too."""
        arms = ["by_id"] if only_id or text else []
        arms += ["by_key", "by_idempotency_key", *("by_type", "by_tenant") * broad] if text else []
        found = " union ".join(
            with_parts(_SQL["newest"], among=among, arm=arm)
            for among in self._among
            for arm in [_SQL[name] for name in arms] or ["true"]
        )
        return self._session.search(
            with_parts(_SQL["search"], found=found),
            **self._given | {"before": cursor or NO_CURSOR, "seqs": seqs},
            text=text,
            id=only_id or as_uuid(text),
            limit=limit,
        )

    def follow(self, limit: int) -> Iterator[list[Event]]:
        """Events commit out of order, so each round reads all above a floor that none can pass."""
        horizon = self._session.row(_SQL["horizon"], horizon=None)
        # A transaction that is open now may have drawn a number some way back.
        floor = horizon["horizon"]["mark"] - 10 * _PAGE
        if self._can_change:
            floor = min(floor, horizon["oldest_pending"] or floor)
        seen = set(self._from_floor(floor))
        found = self.newest(limit)[::-1]
        seen |= {event["seq"] for event in found}
        while True:
            yield found
            horizon = self._session.row(_SQL["horizon"], horizon=Jsonb(horizon["horizon"]))
            fresh = [seq for seq in self._from_floor(floor) if seq not in seen]
            found = self.newest(_PAGE, seqs=fresh[:_PAGE])[::-1] if fresh else []
            if len(fresh) <= _PAGE:
                waiting = self._can_change and horizon["oldest_pending"]
                floor = max(floor, min(horizon["horizon"]["floor"], waiting or NO_CURSOR))
            seen = {seq for seq in (*seen, *fresh[:_PAGE]) if seq >= floor}

    def _from_floor(self, floor: int) -> list[int]:
        queries = [with_parts(_SQL["from_floor"], among=among) for among in self._among]
        found = [self._session.search(query, **self._given, floor=floor) for query in queries]
        return sorted({seq for (row,) in found for seq in row["seqs"]})


def labels(type: str | None, key: Label | None, tenant: Label | None) -> Row:
    given = {"type": type, "key": key, "tenant": tenant}
    return {
        name: None if value is None else label_text(name, value) for name, value in given.items()
    }
