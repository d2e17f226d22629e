"""An `Executor` on psycopg2. Parameters, results and errors are as they would be on psycopg."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

import psycopg
import psycopg2
from psycopg.adapt import AdaptersMap
from psycopg.sql import Literal
from psycopg.types.json import set_json_dumps
from psycopg2 import extensions, extras

from outbox_relay.db.executor import Executor
from outbox_relay.db.queries import load_queries
from outbox_relay.values.jsonable import from_stored_json, to_json

_SQL = load_queries("borrowing")
_ADAPTERS = AdaptersMap(psycopg.adapters)
set_json_dumps(to_json, _ADAPTERS)
_UUID = extensions.new_type((2950,), "UUID", lambda text, _: text and UUID(text))


class Psycopg2Executor(Executor):
    def __init__(self, conn: Any) -> None:
        self._driver = conn

    def rows(self, query: Any, /, **parameters: Any) -> list[Any]:
        used = re.findall(r"%\((\w+)\)s", query)
        literals = {name: Literal(parameters[name]).as_string(_ADAPTERS) for name in used}
        with self._driver.cursor(cursor_factory=extras.RealDictCursor) as cursor:
            extensions.register_type(_UUID, cursor)
            extras.register_default_json(cursor, loads=from_stored_json)
            extras.register_default_jsonb(cursor, loads=from_stored_json)
            try:
                cursor.execute(query % literals)
            except psycopg2.Error as error:
                if not error.pgcode:
                    raise
                raise psycopg.errors.lookup(error.pgcode)(error.diag.message_primary) from error
            return [dict(row) for row in cursor] if cursor.description is not None else []

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.rows(_SQL["savepoint"])
        try:
            yield
        except BaseException:
            with suppress(psycopg2.Error):
                self.rows(_SQL["undo"])
            raise
        self.rows(_SQL["release"])
