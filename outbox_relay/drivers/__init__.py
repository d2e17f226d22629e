"""Runs one statement in the caller's transaction, whichever driver that belongs to.

Each adapter is named after the package it serves and is imported only when that package's
objects turn up, so no driver is a dependency.
"""

import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from outbox_relay.drivers.contract import Adapter, Call, unsupported

T = TypeVar("T")
_PACKAGES = ("psycopg", "sqlalchemy", "django", "asyncpg", "psycopg2")


def run_in_tx(tx: Any, call: Call[T]) -> T | Coroutine[Any, Any, T]:
    run, is_awaited = _adapter_for(tx.__class__).bind(tx)  # type() would see a monitoring proxy
    if is_awaited:
        return _run_async(run, call, _AwaitCheck(call.name))
    with call.scope() as parameters:
        return call.convert(_as_text(run(call.statement, parameters)))


def is_async(tx: Any) -> bool:
    return _adapter_for(tx.__class__).bind(tx)[1]


def driver_connection(tx: Any) -> Any:
    """The psycopg, psycopg2 or asyncpg connection on which a statement for `tx` has just run."""
    return _adapter_for(tx.__class__).unwrap(tx)


async def _run_async(run: Callable[..., Awaitable[str]], call: Call[T], check: "_AwaitCheck") -> T:
    check.awaited = True
    with call.scope() as parameters:
        return call.convert(_as_text(await run(call.statement, parameters)))


def _as_text(result: str | bytes) -> str:
    """From a SQL_ASCII database, psycopg returns text as bytes."""
    return result.decode() if isinstance(result, bytes) else result


class _AwaitCheck:
    """Python's own "never awaited" is a warning: shown once, and often filtered out."""

    def __init__(self, name: str) -> None:
        self.name, self.awaited = name, False

    def __del__(self) -> None:
        if not self.awaited:
            logging.getLogger("outbox_relay").error(
                "%s was called with an async connection and never awaited: it stored nothing",
                self.name,
                stack_info=True,
            )


@cache
def _adapter_for(kind: type) -> Adapter:
    for base in kind.__mro__:
        if (package := base.__module__.partition(".")[0]) in _PACKAGES:
            adapter: Adapter = import_module(f"{__name__}.{package}")
            return adapter
    raise unsupported(kind)
