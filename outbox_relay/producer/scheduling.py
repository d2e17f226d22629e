"""`cancel_in_tx` and `reschedule_in_tx`, for events that have a `deliver_at`."""

from collections.abc import Coroutine
from datetime import datetime
from typing import Any, overload
from uuid import UUID

from outbox_relay.db.queries import load_queries
from outbox_relay.drivers import run_in_tx
from outbox_relay.drivers.contract import AsyncTx, Call, Statement, SyncTx
from outbox_relay.errors import InvalidEvent
from outbox_relay.producer.new_event import moment_text

_CANCEL = Statement(load_queries("in_tx")["cancel"])
_RESCHEDULE = Statement(load_queries("in_tx")["reschedule"])


@overload
def cancel_in_tx(tx: AsyncTx, event_id: UUID | str) -> Coroutine[Any, Any, bool]: ...
@overload
def cancel_in_tx(tx: SyncTx, event_id: UUID | str) -> bool: ...
def cancel_in_tx(tx: object, event_id: UUID | str) -> bool | Coroutine[Any, Any, bool]:
    """Deletes an event before its `deliver_at`, if `tx` commits. Await it if `tx` is async.

    True means that nobody gets it. False means that it is too late, or there is no such event.
    """
    return run_in_tx(tx, Call.of("cancel_in_tx", _CANCEL, [_id_text(event_id)], _is_true))


@overload
def reschedule_in_tx(
    tx: AsyncTx, event_id: UUID | str, deliver_at: datetime
) -> Coroutine[Any, Any, bool]: ...
@overload
def reschedule_in_tx(tx: SyncTx, event_id: UUID | str, deliver_at: datetime) -> bool: ...
def reschedule_in_tx(
    tx: object, event_id: UUID | str, deliver_at: datetime
) -> bool | Coroutine[Any, Any, bool]:
    """Like `cancel_in_tx`, but the event is delivered at the new time."""
    parameters = _id_text(event_id), moment_text(deliver_at)
    return run_in_tx(tx, Call.of("reschedule_in_tx", _RESCHEDULE, parameters, _is_true))


def _id_text(event_id: UUID | str) -> str:
    try:
        return str(UUID(str(event_id).strip()))
    except ValueError:
        raise InvalidEvent("event_id must be the UUID that the emit returned") from None


def _is_true(text: str) -> bool:
    return text == "true"
