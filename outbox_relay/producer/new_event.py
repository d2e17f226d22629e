"""The rules for an event, checked before any SQL is sent."""

import re
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime

from outbox_relay.errors import InvalidEvent
from outbox_relay.producer.payload import encode_payload
from outbox_relay.values.labels import Label, label_text

COLUMNS = ("type", "payload", "key", "tenant", "idempotency_key", "deliver_at")
_TYPE = re.compile(r"[A-Za-z0-9_.:/-]{1,255}")
_EARLIEST, _LATEST = datetime(1, 1, 2, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class NewEvent:
    """One event for `emit_many_in_tx`. The fields are the arguments of `emit_in_tx`."""

    type: str
    payload: object
    _: KW_ONLY
    key: Label | None = None
    tenant: Label | None = None
    idempotency_key: Label | None = None
    deliver_at: datetime | None = None

    def to_columns(self) -> tuple[str | None, ...]:
        return to_columns(
            self.type, self.payload, self.key, self.tenant, self.idempotency_key, self.deliver_at
        )


def to_columns(
    type: str,
    payload: object,
    key: Label | None,
    tenant: Label | None,
    idempotency_key: Label | None,
    deliver_at: datetime | None,
) -> tuple[str | None, ...]:
    if not isinstance(type, str) or not _TYPE.fullmatch(type):
        raise InvalidEvent("type must be 1 to 255 of A-Za-z0-9_.:/-")
    if type.startswith("outbox."):
        raise InvalidEvent('event types under "outbox." are reserved')
    if tenant == "*":
        raise InvalidEvent('the tenant "*" is reserved')
    return (
        str.__str__(type),  # an enum member's value, not its name
        encode_payload(payload),
        None if key is None else label_text("key", key, InvalidEvent),
        None if tenant is None else label_text("tenant", tenant, InvalidEvent),
        None
        if idempotency_key is None
        else label_text("idempotency_key", idempotency_key, InvalidEvent),
        None if deliver_at is None else _moment_text(deliver_at),
    )


def _moment_text(moment: datetime) -> str:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise InvalidEvent("deliver_at must be a datetime with a time zone")
    if not _EARLIEST <= moment <= _LATEST:
        raise InvalidEvent("deliver_at must lie in the years 1 to 9999")
    return moment.astimezone(UTC).isoformat()
