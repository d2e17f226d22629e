"""The relay. An event goes through claiming/, sending/ and settling/; engine.py wires them."""

import inspect
import re
from collections.abc import Callable
from typing import Any, Self, TypeVar

from outbox_relay.destinations.handler import Handler
from outbox_relay.errors import InvalidInput, OutboxError
from outbox_relay.relay.supervisor import Supervisor
from outbox_relay.settings import Settings, resolve_settings
from outbox_relay.telemetry.stats import Report, Stats

H = TypeVar("H", bound=Handler)


class Relay:
    """Delivers events to webhooks, and to the Python handlers registered on it.

    Takes `Settings`, or their fields as keywords. The environment is read when it starts.
    """

    def __init__(self, settings: Settings | None = None, **overrides: Any) -> None:
        self._settings, self._overrides = settings, overrides
        self._handlers: dict[str, Handler] = {}
        self._supervisor: Supervisor | None = None

    @property
    def settings(self) -> Settings:
        return resolve_settings(self._settings, self._overrides)

    def with_settings(self, **overrides: Any) -> "Relay":
        """A relay with the same handlers, and some settings changed."""
        changed = Relay(self._settings, **self._overrides | overrides)
        changed._handlers = dict(self._handlers)
        return changed

    def handler(self, name: str) -> Callable[[H], H]:
        """Registers `async def handle(conn, event)` for subscriptions to `handler:NAME`."""
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
            raise InvalidInput('name the handler with A-Za-z0-9_.-, as in @relay.handler("ship")')

        def register(function: H) -> H:
            is_async = inspect.iscoroutinefunction(function)
            if not is_async:
                raise InvalidInput(f"the handler {name} must be an `async def`")
            if name in self._handlers:
                raise InvalidInput(f"there is already a handler named {name}")
            self._handlers[name] = function
            return function

        return register

    async def run(self, *, drain: bool = False, restart: bool = True) -> None:
        """Delivers until `stop()` or cancellation. With `drain`, until nothing is due.

        A failure at the start is raised. After a later one the relay logs it and starts again,
        unless it is draining or `restart` is false.
        """
        supervisor = await self._start(drain=drain, restart=restart and not drain)
        try:
            await supervisor.wait()
        finally:
            await self.__aexit__()

    def stop(self) -> None:
        """Makes `run` return, once the requests in flight have finished and are settled."""
        if self._supervisor:
            self._supervisor.stop()

    def report(self) -> Report:
        if self._supervisor:
            return self._supervisor.report()
        return Report(Stats(), ready=False, listening=False, stuck=False)

    async def __aenter__(self) -> Self:
        await self._start(drain=False, restart=True)
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._supervisor:
                await self._supervisor.finish()
        finally:
            self._supervisor = None

    async def _start(self, *, drain: bool, restart: bool) -> Supervisor:
        if self._supervisor:
            raise OutboxError("this relay is already running")
        self._supervisor = Supervisor(self.settings, dict(self._handlers), drain, restart)
        try:
            await self._supervisor.wait_until_started()
        except BaseException:
            await self.__aexit__()
            raise
        return self._supervisor
