"""The Django app. Add "outbox_relay.django" to INSTALLED_APPS; see docs/how-to/django.md."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any
from uuid import UUID

from outbox_relay.django.conf import connection_for
from outbox_relay.producer.emit import emit_in_tx
from outbox_relay.producer.scheduling import cancel_in_tx, reschedule_in_tx
from outbox_relay.values.labels import Label

__all__ = ["cancel", "emit", "get_admin", "relay", "reschedule"]

if TYPE_CHECKING:
    from outbox_relay.admin import Admin
    from outbox_relay.django.handling import relay
else:

    def __getattr__(name):
        if name != "relay":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from outbox_relay.django.handling import relay  # a project that only emits loads less

        return relay


def emit(
    type: str,
    payload: object,
    *,
    key: Label | None = None,
    tenant: Label | None = None,
    idempotency_key: Label | None = None,
    deliver_at: datetime | None = None,
    metadata: Mapping[str, str] | None = None,
    using: str | None = None,
) -> UUID:
    """`emit_in_tx`, in the `atomic()` block that is open on the outbox's database."""
    return emit_in_tx(
        connection_for(using),
        type,
        payload,
        key=key,
        tenant=tenant,
        idempotency_key=idempotency_key,
        deliver_at=deliver_at,
        metadata=metadata,
    )


def cancel(event_id: UUID | str, *, using: str | None = None) -> bool:
    return cancel_in_tx(connection_for(using), event_id)


def reschedule(event_id: UUID | str, deliver_at: datetime, *, using: str | None = None) -> bool:
    return reschedule_in_tx(connection_for(using), event_id, deliver_at)


def get_admin(*, using: str | None = None, **options: Any) -> "Admin":
    """An `Admin` whose calls join an open `atomic()` block. `options` are `tenant`, or settings."""
    from outbox_relay.django.operations import DjangoAdmin

    return DjangoAdmin(using, **options)
