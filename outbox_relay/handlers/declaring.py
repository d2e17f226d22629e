"""Creates or updates the subscriptions that handlers declare in code."""

from collections.abc import Iterable
from typing import Any

from psycopg import DataError, IntegrityError
from psycopg.errors import UniqueViolation
from psycopg.types.json import Jsonb

from outbox_relay.db.connections import describe
from outbox_relay.db.executor import Executor
from outbox_relay.db.queries import load_queries, with_columns
from outbox_relay.errors import InvalidInput
from outbox_relay.handlers.definition import Handler
from outbox_relay.subscriptions.model import FIELDS

_SQL = load_queries("declaring")
_ONLY_AT_FIRST = ("tenant", "active", "starting_seq")


def declare(executor: Executor, handlers: Iterable[Handler]) -> None:
    """All or nothing."""
    if not (declaring := [handler for handler in handlers if handler.declared]):
        return
    with executor.transaction():
        executor.rows(_SQL["lock"])
        for handler in declaring:
            try:
                _declare(executor, handler, handler.declared or {})
            except UniqueViolation:
                problem = "another subscription has its name; rename one of them"
                raise InvalidInput(f"the handler {handler.name}: {problem}") from None
            except (IntegrityError, DataError) as error:
                raise InvalidInput(f"the handler {handler.name}: {describe(error)}") from None


def _declare(executor: Executor, handler: Handler, given: dict[str, Any]) -> None:
    lasting = {name: value for name, value in given.items() if name not in _ONLY_AT_FIRST}
    lasting["declared"] = sorted(lasting)
    match executor.rows(_SQL["find"], url=handler.url):
        case []:
            row = {"url": handler.url, "name": handler.name, "tenant": "*"} | given | lasting
            query = with_columns(_SQL["insert"], {"starting_seq": None} | row)
            added = executor.row(query, row=Jsonb(row))
            if "starting_seq" not in given:
                executor.rows(_SQL["skip_routed"], **added)
        case [found]:
            # What the code has stopped giving goes back to its default. The rest is an operator's.
            earlier = [name for name in found["declared"] or () if name in FIELDS]
            row = {name: FIELDS[name].default for name in earlier} | lasting
            executor.rows(with_columns(_SQL["update"], row), row=Jsonb(row), **found)
        case several:
            raise InvalidInput(
                f"{len(several)} subscriptions have the url {handler.url}, so types= cannot adopt "
                "one; remove the others, or leave types= out"
            )
