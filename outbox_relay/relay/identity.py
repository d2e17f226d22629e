"""Who a running relay is, as the database and the other relays know it."""

from dataclasses import dataclass, field
from uuid import UUID, uuid4


@dataclass(frozen=True, slots=True)
class Identity:
    handlers: list[str]
    abilities: list[str]  # it claims only for subscriptions that need no more than these
    id: UUID = field(default_factory=uuid4)
