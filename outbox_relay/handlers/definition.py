"""One registered handler, and the checks that its registration must pass."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from outbox_relay.errors import InvalidInput
from outbox_relay.handlers.event import Event
from outbox_relay.handlers.payloads import Reader, payload_reader
from outbox_relay.subscriptions.model import DeclaredSettings
from outbox_relay.subscriptions.reading import read_settings

_DECLARABLE = {"event_types", *DeclaredSettings.__annotations__}


@dataclass(frozen=True)
class Handler:
    name: str
    function: Callable[..., Any]
    transactional: bool
    session: Any  # a sessionmaker, or None
    declared: dict[str, Any] | None  # the columns of its subscription, if its code declares that
    runner: Callable[..., Any] | None  # a framework's, whose handlers take only the event

    @property
    def url(self) -> str:
        return f"handler:{self.name}"

    @cached_property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    @cached_property
    def is_batched(self) -> bool:
        return "batch_size" in (self.declared or ())

    @cached_property
    def reader(self) -> Reader | None:
        """Not before it is needed, since the model may be defined further down in its module."""
        signature = inspect.signature(self.function)
        *_, last = signature.bind(*self._parameters()).arguments
        try:
            return payload_reader(self.function, signature.parameters[last].annotation)
        except InvalidInput as error:
            raise InvalidInput(f"the handler {self.name}: {error}") from None

    def call(self, given: Sequence[object], events: list[Event]) -> Any:
        """`given` is its connection or session, if it takes one."""
        if read := self.reader:
            for event in events:
                vars(event)["payload"] = read(event.raw_payload)
        result = self.function(*given, events if self.is_batched else events[0])
        if not self.is_async and (inspect.isawaitable(result) or inspect.isgenerator(result)):
            getattr(result, "close", bool)()
            raise TypeError("the handler returned work that it has not done; make it `async def`")
        return result

    def check(self) -> None:
        if problem := self._problem():
            raise InvalidInput(f"the handler {self.name} {problem}")

    def _problem(self) -> str | None:
        function = self.function
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            return "must not yield"
        try:
            inspect.signature(function).bind(*self._parameters())
        except (TypeError, ValueError):
            return f"must be a function of ({', '.join(self._parameters())})"
        if self.session is None:
            is_async_atomic = self.runner and self.transactional and self.is_async
            return "must be a `def`, or have transactional=False" if is_async_atomic else None
        if not self.transactional:
            return "cannot have both session= and transactional=False"
        if not hasattr(self.session, "class_"):
            return "needs a sessionmaker or an async_sessionmaker as session="
        if hasattr(self.session.class_, "run_sync") != self.is_async:
            return (
                "must be an `async def` with an async_sessionmaker, or a `def` with a sessionmaker"
            )
        return None

    def _parameters(self) -> list[str]:
        last = "events" if self.is_batched else "event"
        if self.runner or not self.transactional:
            return [last]
        return ["conn" if self.session is None else "session", last]


def check_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
        raise InvalidInput('name the handler with A-Za-z0-9_.-, as in @relay.handler("ship")')


def read_declaration(
    name: str, types: str | Sequence[str] | None, columns: Mapping[str, Any]
) -> dict[str, Any] | None:
    try:
        if types is None:
            if columns:
                raise InvalidInput(f"{next(iter(columns))} needs types=, which declares it in code")
            return None
        declared = read_settings({**columns, "event_types": types})
        if foreign := declared.keys() - _DECLARABLE:
            raise InvalidInput(f"{min(foreign)} does not apply to a handler")
        return declared
    except InvalidInput as error:
        raise InvalidInput(f"the handler {name}: {error}") from None
