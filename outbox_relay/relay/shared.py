"""What all the parts of a running relay have in common."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID, uuid4

from outbox_relay.keyring import Keyring
from outbox_relay.relay.database import Database
from outbox_relay.relay.lines import Lines
from outbox_relay.settings import Settings
from outbox_relay.telemetry.stats import Stats


@dataclass(frozen=True, slots=True)
class Shared:
    settings: Settings
    handler_names: list[str]
    keyring: Keyring
    database: Database
    spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]  # if it fails, the relay does
    stats: Stats
    relay_id: UUID = field(default_factory=uuid4)
    lines: Lines = field(default_factory=Lines)

    @property
    def abilities(self) -> list[str]:
        """What this relay can serve, in the words of `outbox.needs`."""
        return ["webhook", *(f"handler:{name}" for name in self.handler_names)]
