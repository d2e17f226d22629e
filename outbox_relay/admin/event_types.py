"""The catalogue: the event types that tenants may see and subscribe to."""

import builtins
from contextlib import suppress
from typing import Any

from psycopg.types.json import Json

from outbox_relay.admin.access import Access, Row, Session
from outbox_relay.admin.arguments import naming
from outbox_relay.admin.records import EventType, SubscriptionName
from outbox_relay.db.queries import load_queries
from outbox_relay.errors import InvalidInput, NeedsConsent, NotFound
from outbox_relay.subscriptions.reading import read_json
from outbox_relay.values.labels import label_text

_SQL = load_queries("event_types")
_MOST_NAMED = 20


class _Undo(Exception):
    pass


class EventTypes:
    def __init__(self, access: Access) -> None:
        self._access = access

    def list(self) -> builtins.list[EventType]:
        """By name."""
        with self._access.session() as session:
            return session.rows(_SQL["list"])

    def publish(
        self,
        name: str,
        *,
        description: str | None = None,
        schema: Any = None,
        example: Any = None,
        replace: bool = False,
    ) -> EventType:
        """`name` may be a pattern such as `order.*`. Publishing it again changes what is given.

        `schema` and `example` are JSON values, or JSON text. `replace` clears what is not given.
        """
        self._access.require_all_tenants("publish")
        name = label_text("name", name).strip()
        documents = {
            "schema": _document("schema", schema),
            "example": _document("example", example),
        }
        with self._access.session() as session:
            if not session.row(_SQL["is_pattern"], name=name)["valid"]:
                raise InvalidInput(
                    "name must be an event type or a pattern like order.*, and not under outbox."
                )
            published: EventType = session.row(
                _SQL["publish"], name=name, description=description, replace=replace, **documents
            )
            return published

    def unpublish(
        self, name: str, *, force: bool = False, dry_run: bool = False
    ) -> builtins.list[SubscriptionName]:
        """Returns the subscriptions that this cuts off, and wants `force` when there are any.

        What they have queued of that type is discarded, and so are its dead letters.
        """
        self._access.require_all_tenants("unpublish")
        name = label_text("name", name).strip()
        with self._access.session() as session:
            with suppress(_Undo), session.transaction():
                if not session.rows(_SQL["unpublish"], name=name):
                    wider = session.row(_SQL["covering"], name=name)["name"]
                    hint = f"; it is published as part of {wider!r}" if wider else ""
                    raise NotFound(f"no event type is published under the name {name!r}{hint}")
                letters = session.rows(_SQL["unpublished_letters"])
                numbers = {letter["subscription"] for letter in letters}
                cut_off = session.rows(_SQL["cut_off"], name=name, with_letters=[*numbers])
                if dry_run:
                    raise _Undo
                if cut_off and not force:
                    problem = f"this would cut off {_named(cut_off)}{_losses(session, letters)}"
                    raise NeedsConsent(problem, "force", "go ahead")
            if cut_off and not dry_run:
                _discard_unpublished(session)
            return cut_off


def _document(name: str, value: Any) -> Json | None:
    with naming(name):
        document = None if value is None else read_json(value)
        if name == "schema" and not isinstance(document, dict | bool | None):
            raise InvalidInput("must be a JSON Schema, which is an object")
    return None if value is None else Json(document)


def _named(subscriptions: list[SubscriptionName]) -> str:
    names = [f"{str(row['name'] or row['id'])!r} of {row['tenant']!r}" for row in subscriptions]
    return _listed(names)


def _losses(session: Session, letters: list[Row]) -> str:
    work = session.rows(_SQL["work_to_discard"], letters=[letter["id"] for letter in letters])
    counts = [f"{row['count']:,} of {row['type']}" for row in work]
    return f", and discard their deliveries and dead letters: {_listed(counts)}" if work else ""


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more


def _discard_unpublished(session: Session) -> None:
    if not session.is_borrowed:  # or else relays do this, once it has committed
        session.rows(_SQL["wait_for_routing"])  # a pass that began earlier may still add deliveries
        next_seq = None
        while (next_seq := session.call("repair", next_seq)[0][0]) is not None:
            pass
    letters = [row["id"] for row in session.rows(_SQL["unpublished_letters"])]
    for start in range(0, len(letters), 1000):
        session.apply(load_queries("dead_letters"), "discard_dead", letters[start : start + 1000])
