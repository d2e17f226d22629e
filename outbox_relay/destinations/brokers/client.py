"""What each broker's file provides, and the ways in which a message can fail."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from outbox_relay.destinations.brokers.messages import Message


class Failure(Exception):
    """Of one message. Any other exception is taken for `Unavailable`."""


class Unavailable(Failure):
    """The broker is away, or takes nothing just now."""


class Full(Failure):
    """Its queue or stream takes nothing just now, though others may."""


class NoTopic(Failure):
    """Its topic, stream or queue does not exist, or may not be written to."""


class Refused(Failure):
    """It is too large or malformed, so no retry would help."""


# Takes a message and its failure, or None once the broker has it.
Report = Callable[[Message, BaseException | None], None]


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    timeout: float

    @property
    def hosts(self) -> str:
        return self._authority.rpartition("@")[2]

    @property
    def login(self) -> tuple[str, str]:
        user, _, password = self._authority.rpartition("@")[0].partition(":")
        return unquote(user), unquote(password)

    @property
    def _authority(self) -> str:
        return self.url.partition("://")[2].partition("/")[0]


class Client(ABC):
    """One connection. It never reconnects or retries for long: after trouble, another is made."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._tasks: set[asyncio.Task[None]] = set()

    @abstractmethod
    async def connect(self) -> None:
        """Fails if the broker is away, or refuses the login."""

    @abstractmethod
    def publish(self, messages: list[Message], report: Report) -> None:
        """Returns at once. No two of the messages that it has at any time share a key."""

    @abstractmethod
    async def disconnect(self) -> None:
        """Only what is in the socket may still arrive. `connect` may not have succeeded."""

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.disconnect()

    def start(
        self, work: Coroutine[Any, Any, None], messages: list[Message], report: Report
    ) -> None:
        """Runs `work` in the background. If it raises, that is the failure of all these."""

        def end(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            error = (
                Unavailable("the connection was closed") if task.cancelled() else task.exception()
            )
            if error:
                for message in messages:
                    report(message, error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(end)
