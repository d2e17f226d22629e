"""The relay. An event goes through claiming/, sending/ and settling/; engine.py wires them."""

import asyncio
import copy
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from outbox_relay.db.connections import connect
from outbox_relay.db.executor import Executor
from outbox_relay.db.schema import installed_schema
from outbox_relay.errors import InvalidInput, OutboxError
from outbox_relay.handlers.declaring import declare
from outbox_relay.handlers.definition import Handler, check_name, read_declaration
from outbox_relay.settings import Settings, resolve_settings
from outbox_relay.subscriptions.model import DeclaredSettings
from outbox_relay.telemetry.stats import Report, Stats

if TYPE_CHECKING:
    from outbox_relay.relay.supervisor import Supervisor

H = TypeVar("H", bound=Callable[..., object])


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

    @property
    def handlers(self) -> Mapping[str, Handler]:
        return MappingProxyType(self._handlers)

    def with_settings(self, **overrides: Any) -> Self:
        """A relay with the same handlers, and some settings changed."""
        changed = copy.copy(self)
        changed._overrides = self._overrides | overrides
        changed._handlers, changed._supervisor = dict(self._handlers), None
        return changed

    def handler(
        self,
        name: str,
        *,
        types: str | Sequence[str] | None = None,
        session: Callable[..., object] | None = None,
        transactional: bool = True,
        **columns: Unpack[DeclaredSettings],
    ) -> Callable[[H], H]:
        """Registers a `def` or `async def` of `(conn, event)` for subscriptions to `handler:NAME`.

        `types` and `columns` declare its subscription. With a sessionmaker as `session` it gets a
        session, with `transactional=False` only the event, and with `batch_size` a list of events.
        """
        check_name(name)
        declared = read_declaration(name, types, columns)
        runner = self._own_runner(transactional) if session is None else None

        def register(function: H) -> H:
            handler = Handler(name, function, transactional, session, declared, runner)
            handler.check()
            if name in self._handlers:
                raise InvalidInput(f"there is already a handler named {name}")
            self._handlers[name] = handler
            return function

        return register

    def _own_runner(self, transactional: bool) -> Callable[..., Any] | None:
        """For a framework that has transactions of its own."""
        return None

    async def declare(self) -> None:
        """Creates or updates the subscriptions that handlers declare, as starting does."""
        await asyncio.to_thread(self._declare)

    def _declare(self) -> None:
        with connect(self.settings.database_url) as conn:
            installed_schema(conn).require_usable()
            declare(Executor(conn), self._handlers.values())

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

    async def _start(self, *, drain: bool, restart: bool) -> "Supervisor":
        # Not sooner, so that a process which only registers handlers loads no HTTP client.
        from outbox_relay.relay.supervisor import Supervisor

        if self._supervisor:
            raise OutboxError("this relay is already running")
        self._supervisor = Supervisor(self.settings, dict(self._handlers), drain, restart)
        try:
            await self._supervisor.wait_until_started()
        except BaseException:
            await self.__aexit__()
            raise
        return self._supervisor
