"""What searches by a delivery's status share. See sql/queries/deliveries.sql."""

from outbox_relay.admin.access import Session
from outbox_relay.db.queries import load_queries

SOURCES = load_queries("deliveries")
DELIVERY_STATUSES = ("pending", "retrying", "delivered", "failed", "discarded")


def state_of(status: str) -> str:
    """A delivery that is `retrying` is pending, and has failed."""
    return "pending" if status == "retrying" else status


def numbers_in_view(session: Session, number: int | None) -> list[int] | None:
    """Of the subscriptions to look at; None is all."""
    if number is not None:
        return [number]
    return session.row(SOURCES["own_numbers"])["numbers"] if session.is_for_tenant else None
