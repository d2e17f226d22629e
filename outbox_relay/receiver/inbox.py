"""`receive_in_tx`: turns at-least-once delivery into exactly-once effects."""

from collections.abc import Coroutine
from typing import Any, overload

from outbox_relay.db.queries import load_queries
from outbox_relay.drivers import run_in_tx
from outbox_relay.drivers.contract import AsyncTx, Call, Statement, SyncTx
from outbox_relay.values.labels import Label, label_text

_RECEIVE = Statement(load_queries("in_tx")["receive"])


@overload
def receive_in_tx(tx: AsyncTx, consumer: str, message_id: Label) -> Coroutine[Any, Any, bool]: ...
@overload
def receive_in_tx(tx: SyncTx, consumer: str, message_id: Label) -> bool: ...
def receive_in_tx(tx: object, consumer: str, message_id: Label) -> bool | Coroutine[Any, Any, bool]:
    """True the first time that `consumer` sees this message. Await it if `tx` is async.

    Make the message's changes in the same transaction, and only if this is true. A concurrent
    repeat waits to see whether the first commits.
    """
    parameters = (
        label_text("consumer", consumer),
        label_text("message_id", message_id),
    )
    return run_in_tx(tx, Call.of("receive_in_tx", _RECEIVE, parameters, lambda n: n == "1"))
