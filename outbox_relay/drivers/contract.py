"""What the adapters and their callers agree on. Parameters and results are all text."""

import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from outbox_relay.errors import NotInTransaction

T = TypeVar("T")
Parameters: TypeAlias = tuple[str | None, ...]


class Statement:
    """A query that returns one value, in both placeholder styles."""

    def __init__(self, sql: str) -> None:
        self.numbered = sql
        self.percent = re.sub(r"\$\d+", "%s", sql)


@dataclass(slots=True)
class Call(Generic[T]):
    name: str
    statement: Statement
    scope: Callable[[], AbstractContextManager[Parameters]]  # entered around the statement
    convert: Callable[[str], T]

    @classmethod
    def of(
        cls,
        name: str,
        statement: Statement,
        parameters: Iterable[str | None],
        convert: Callable[[str], T],
    ) -> "Call[T]":
        return cls(name, statement, lambda: nullcontext(tuple(parameters)), convert)


# A function that runs a statement on a `tx`, and whether that is awaited.
Binding: TypeAlias = tuple[Callable[[Statement, Parameters], Any], bool]


class Adapter(Protocol):
    def bind(self, tx: Any) -> Binding: ...
    def unwrap(self, tx: Any) -> Any: ...


class _AsyncContext(Protocol):
    def __aenter__(self) -> Any: ...


class _AsyncCloser(Protocol):
    def close(self) -> Awaitable[Any]: ...


class _Context(Protocol):
    def __enter__(self) -> Any: ...


class _Closer(Protocol):
    def close(self) -> None: ...


# By their methods, so that a type checker needs none of the drivers installed.
SyncTx: TypeAlias = _Context | _Closer
AsyncTx: TypeAlias = _AsyncContext | _AsyncCloser


def not_in_transaction(mend: str) -> NotInTransaction:
    return NotInTransaction(f"the connection is in autocommit with no transaction open; {mend}")


def unsupported(kind: type) -> TypeError:
    return TypeError(
        f"{kind.__module__}.{kind.__qualname__} cannot be used as tx. Pass a psycopg connection, "
        "cursor or transaction; a SQLAlchemy connection or session; a Django connection; "
        "or an asyncpg or psycopg2 connection"
    )
