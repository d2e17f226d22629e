"""Reads the statements in `sql/queries`, each of which follows a `-- name:` line.

A statement may include an earlier one of its file, as `{name}`.
"""

import re
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from pathlib import Path

SQL_DIRECTORY = Path(import_module("outbox_relay.sql").__path__[0])


@cache
def load_queries(job: str) -> dict[str, str]:
    text = (SQL_DIRECTORY / "queries" / f"{job}.sql").read_text(encoding="utf-8")
    _, *parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    queries: dict[str, str] = {}
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        queries[name] = with_parts(strip_comments(body).removesuffix(";"), **queries)
    return queries


def with_parts(query: str, /, **parts: str) -> str:
    """Puts SQL where a query has `{name}`. It is never a user's text."""
    return re.sub(r"\{(\w+)\}", lambda place: parts.get(place[1], place[0]), query)


def with_columns(query: str, names: Iterable[str]) -> str:
    """Puts quoted names where a query has `{columns}`."""
    from psycopg.sql import Identifier  # a producer may use another driver

    return query.replace("{columns}", ", ".join(Identifier(name).as_string() for name in names))


def strip_comments(sql: str) -> str:
    return re.sub(r"^ *--.*\n", "", sql, flags=re.MULTILINE).strip()
