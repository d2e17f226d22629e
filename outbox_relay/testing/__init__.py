"""Helpers for an application's tests, all on real Postgres."""

from outbox_relay.testing.database import (
    EmittedEvent,
    assert_emitted,
    committed,
    deliver_until_idle,
    emitted,
    install_schema,
    reset_schema,
)
from outbox_relay.testing.fixture import Outbox
from outbox_relay.testing.postgres import ThrowawayPostgres
from outbox_relay.testing.receiver import RecordedRequest, RecordingReceiver

__all__ = [
    "EmittedEvent",
    "Outbox",
    "RecordedRequest",
    "RecordingReceiver",
    "ThrowawayPostgres",
    "assert_emitted",
    "committed",
    "deliver_until_idle",
    "emitted",
    "install_schema",
    "reset_schema",
]
