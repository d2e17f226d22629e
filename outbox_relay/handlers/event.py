"""What a handler is given."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Generic
from uuid import UUID

from typing_extensions import TypeVar

Payload = TypeVar("Payload", default=Any)


@dataclass(frozen=True)
class Event(Generic[Payload]):
    """A handler that asks for `Event[Model]` gets a payload that Pydantic has validated."""

    id: UUID
    type: str
    key: str | None
    tenant: str | None
    created_at: datetime
    attempt: int
    raw_payload: bytes = field(repr=False)
    metadata: dict[str, str] = field(default_factory=dict, repr=False, hash=False)

    @cached_property
    def payload(self) -> Payload:
        payload: Payload = json.loads(self.raw_payload)
        return payload
