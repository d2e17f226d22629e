"""Runs queries with named parameters on a blocking connection, and gives rows as dicts."""

from contextlib import AbstractContextManager
from typing import Any

import psycopg
from psycopg.rows import dict_row
from psycopg.types.json import set_json_dumps, set_json_loads

from outbox_relay.values.jsonable import from_stored_json, to_json


class Executor:
    def __init__(self, conn: psycopg.Connection[Any]) -> None:
        self._conn = conn

    def rows(self, query: Any, /, **parameters: Any) -> list[Any]:
        # The connection may be an application's, with its own cursors, adapters and PgBouncer.
        cursor = psycopg.Cursor(self._conn, row_factory=dict_row)
        set_json_loads(from_stored_json, cursor)
        set_json_dumps(to_json, cursor)
        # In binary, results do not depend on settings such as IntervalStyle and DateStyle.
        cursor.execute(query, parameters, prepare=False, binary=True)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def row(self, query: Any, /, **parameters: Any) -> Any:
        return self.rows(query, **parameters)[0]

    def transaction(self) -> AbstractContextManager[object]:
        """Or a savepoint, if one is open."""
        return self._conn.transaction()
