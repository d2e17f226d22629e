"""Picks the query that finds deliveries of one status. See sql/queries/deliveries.sql."""

from outbox_relay.admin.access import Session
from outbox_relay.db.queries import load_queries, with_parts

_SQL = load_queries("deliveries")
STATUSES = ("pending", "retrying", "delivered", "failed", "discarded")
_INDEXED_BY_SUBSCRIPTION = ("pending", "retrying", "failed")


def source(session: Session, name: str) -> str:
    if session.is_for_tenant and name not in _INDEXED_BY_SUBSCRIPTION:
        return with_parts(_SQL["by_way_of_events"], source=_SQL[name])
    return _SQL[name]


def state_of(status: str) -> str:
    """A delivery that is `retrying` is pending, and has failed."""
    return "pending" if status == "retrying" else status


def numbers_in_view(session: Session, number: int | None) -> list[int] | None:
    """Of the subscriptions to look at; None is all."""
    if number is not None:
        return [number]
    return session.row(_SQL["own_numbers"])["numbers"] if session.is_for_tenant else None
