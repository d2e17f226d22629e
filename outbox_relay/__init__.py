"""A transactional outbox and webhook relay for Postgres."""

from importlib import import_module
from typing import TYPE_CHECKING

from outbox_relay.errors import (
    InvalidEvent,
    InvalidInput,
    InvalidSignature,
    NotFound,
    NotInTransaction,
    OutboxError,
    RateLimited,
)
from outbox_relay.handlers.signals import Reject, RetryLater
from outbox_relay.producer.emit import emit_in_tx, emit_many_in_tx
from outbox_relay.producer.new_event import NewEvent
from outbox_relay.producer.scheduling import cancel_in_tx, reschedule_in_tx
from outbox_relay.receiver.inbox import receive_in_tx
from outbox_relay.receiver.verification import verify
from outbox_relay.version import VERSION

__version__ = VERSION
__all__ = [
    "Admin",
    "Event",
    "InvalidEvent",
    "InvalidInput",
    "InvalidSignature",
    "NewEvent",
    "NotFound",
    "NotInTransaction",
    "OutboxError",
    "RateLimited",
    "Reject",
    "Relay",
    "RetryLater",
    "Settings",
    "cancel_in_tx",
    "emit_in_tx",
    "emit_many_in_tx",
    "migration_statements",
    "receive_in_tx",
    "reschedule_in_tx",
    "verify",
]

if TYPE_CHECKING:
    from outbox_relay.admin import Admin
    from outbox_relay.db.schema import migration_statements
    from outbox_relay.handlers.event import Event
    from outbox_relay.relay import Relay
    from outbox_relay.settings import Settings
else:
    # Loaded on first use, so that a producer does not pay for the relay's dependencies.
    _MODULES = {
        "Admin": "admin",
        "Event": "handlers.event",
        "Relay": "relay",
        "Settings": "settings",
        "migration_statements": "db.schema",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
