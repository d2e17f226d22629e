"""The rules for an event, checked before any SQL is sent."""

import json
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime

from outbox_relay.errors import InvalidEvent
from outbox_relay.producer.payload import encode_payload
from outbox_relay.values.labels import Label, label_text

COLUMNS = ("type", "payload", "key", "tenant", "idempotency_key", "deliver_at", "metadata")
_MOST_METADATA_BYTES = 4096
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
    metadata: Mapping[str, str] | None = None

    def to_columns(self) -> tuple[str | None, ...]:
        labels = self.key, self.tenant, self.idempotency_key
        columns = to_columns(self.type, self.payload, *labels, self.deliver_at)
        return *columns, metadata_text(self.metadata)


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
        None if deliver_at is None else moment_text(deliver_at),
    )


def metadata_text(metadata: Mapping[str, str] | None) -> str | None:
    """As Postgres writes it, so that both measure the same size. None if there is none."""
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise InvalidEvent(f"metadata must map text to text, not be a {type(metadata).__name__}")
    size = 0
    for name, value in metadata.items():
        if not isinstance(name, str):
            raise InvalidEvent(f"the names in metadata must be text, not {type(name).__name__}")
        if not isinstance(value, str):
            raise InvalidEvent(f"metadata[{name[:64]!r}] must be text, not {type(value).__name__}")
        if (size := size + len(name) + len(value)) > _MOST_METADATA_BYTES:
            raise InvalidEvent("metadata is over 4 KiB")
        if re.search("[\0\ud800-\udfff]", name + value):
            raise InvalidEvent(f"metadata[{name[:64]!r}] must be UTF-8, with no NUL")
    text = json.dumps(dict(metadata), ensure_ascii=False)
    if len(text.encode()) > _MOST_METADATA_BYTES:
        raise InvalidEvent("metadata is over 4 KiB")
    return text if metadata else None


def moment_text(moment: datetime) -> str:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise InvalidEvent("deliver_at must be a datetime with a time zone")
    if not _EARLIEST <= moment <= _LATEST:
        raise InvalidEvent("deliver_at must lie in the years 1 to 9999")
    return moment.astimezone(UTC).isoformat()
