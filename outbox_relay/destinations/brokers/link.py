"""One subscription's connection to its broker, made when it is needed and dropped after trouble."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress

from outbox_relay.destinations.brokers.client import Address, Client, Failure, Unavailable
from outbox_relay.values.text import excerpt

_CLOSE_SECONDS = 2
_SECRET_NAME = re.compile("password|secret|token|seed|key")


class Link:
    def __init__(self, make: Callable[[], Client], address: Address) -> None:
        self._make, self._timeout = make, address.timeout
        self.hosts, self.is_closed = address.hosts, False
        secrets = [str(v) for name, v in address.options.items() if _SECRET_NAME.search(name)]
        user, password = address.login
        self._secrets = [secret for secret in (*secrets, password or user) if len(secret) > 3]
        self._loop, self._connecting = asyncio.get_running_loop(), asyncio.Lock()
        self._client: Client | None = None
        self._refusal = Unavailable()  # of the last try to connect
        self._tries = 0
        self._closing: set[asyncio.Task[None]] = set()

    async def client(self) -> Client:
        """Raises `Unavailable`. Callers that wait together share one try."""
        tries = self._tries
        async with self._connecting:
            if not self._client and tries == self._tries:
                await self._connect()
            if not self._client:
                raise self._refusal
            return self._client

    async def _connect(self) -> None:
        client = None
        try:
            async with asyncio.timeout(0.9 * self._timeout):  # so that the cause is still reported
                await (client := self._make()).connect()
            self._client = client
        except Exception as error:
            self._refusal = Unavailable(f"cannot connect to {self.hosts}: {self.describe(error)}")
        finally:
            self._tries += 1
            if client and not self._client:
                self._close(client)

    def drop(self, client: Client | None) -> None:
        """So that it does not go on trying messages that the relay has given up."""
        if client and client is self._client:
            self._client = None
            self._close(client)

    def describe(self, error: BaseException) -> str:
        text = str(error) or ("no answer" if isinstance(error, TimeoutError) else "")
        if not isinstance(error, Failure):
            text = f"{type(error).__name__}: {text}".removesuffix(": ")
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return excerpt(text)

    def close_soon(self) -> None:
        """Its destination is gone. The collector may say so on any thread."""
        with suppress(RuntimeError):  # the loop is gone too
            self._loop.call_soon_threadsafe(self._finish)

    async def aclose(self) -> None:
        self._finish()
        await asyncio.gather(*self._closing)

    def _finish(self) -> None:
        self.drop(self._client)
        self.is_closed = True

    def _close(self, client: Client) -> None:
        async def close() -> None:
            with suppress(Exception):  # it is given up either way
                await asyncio.wait_for(client.aclose(), _CLOSE_SECONDS)

        self._closing.add(task := asyncio.create_task(close()))
        task.add_done_callback(self._closing.discard)
