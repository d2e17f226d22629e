"""Installs and upgrades the schema, and checks that this release can use it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import psycopg
from psycopg import errors
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_random

from outbox_relay.db.executor import Executor
from outbox_relay.db.queries import SQL_DIRECTORY, load_queries, strip_comments
from outbox_relay.errors import InvalidInput, OutboxError
from outbox_relay.version import VERSION

SCHEMA_VERSION = 2
_SQL = load_queries("schema")
_INBOX = SQL_DIRECTORY / "inbox.sql"
_STATEMENT = re.compile(r"((?:\$\$.*?\$\$|.)+?);(?: +--[^\n]*)?$", re.DOTALL | re.MULTILINE)
_CREATE_SCHEMA = "create schema if not exists outbox"


class Installed(NamedTuple):
    """The schema that a database has. Version 0 is none."""

    version: int
    oldest_release: str | None = None  # that can use it

    def problem(self) -> tuple[str, str] | None:
        """Why this release cannot use it, and how to mend that."""
        if self.version == 0:
            return "this database has no outbox schema", "run `outbox-relay migrate`"
        found = f"the outbox schema is version {self.version}"
        if self.version < SCHEMA_VERSION:
            return f"{found} and this release needs {SCHEMA_VERSION}", "run `outbox-relay migrate`"
        if self.oldest_release and _numbers(self.oldest_release) <= _numbers(VERSION):
            return None
        needed = f"release {self.oldest_release} or newer" if self.oldest_release else "a newer one"
        return f"{found}; this is release {VERSION}, and it needs {needed}", "upgrade outbox-relay"

    def require_usable(self) -> None:
        if problem := self.problem():
            raise OutboxError("; ".join(problem))


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)[:3]]


def installed_schema(conn: psycopg.Connection[Any]) -> Installed:
    return schema_through(Executor(conn))


def schema_through(executor: Executor) -> Installed:
    traces = executor.row(_SQL["traces"])
    if not traces["has_function"]:
        return Installed(int(traces["has_table"]))
    return Installed(**executor.row(_SQL["installed"]))


def migration_statements(from_version: int = 0, to_version: int = SCHEMA_VERSION) -> list[str]:
    """Single statements that take the schema from one version to another, in one transaction."""
    if not 0 <= from_version <= to_version <= SCHEMA_VERSION:
        raise InvalidInput(f"migrations only go forward, from version 0 up to {SCHEMA_VERSION}")
    statements = read_statements(_INBOX) if from_version == 0 < to_version else []
    for version in range(from_version + 1, to_version + 1):
        for path in sorted(migration_directory(version).glob("*.sql")):
            statements += read_statements(path)
        statements.append(_SQL["record_first_version" if version == 1 else "record_version"])
    # Users' own migrations run (0, 1), and must get what they always got.
    return _giving_way(statements if to_version == 1 else _in_any_schema(statements))


def inbox_statements() -> list[str]:
    return _giving_way(_in_any_schema(read_statements(_INBOX)))


def migration_directory(version: int) -> Path:
    return SQL_DIRECTORY / "migrations" / f"{version:04}"


def read_statements(path: Path) -> list[str]:
    text = strip_comments(path.read_text(encoding="utf-8"))
    return [statement.strip() for statement in _STATEMENT.findall(text)]


def _in_any_schema(statements: list[str]) -> list[str]:
    return [_SQL["create_schema"] if text == _CREATE_SCHEMA else text for text in statements]


def _giving_way(statements: list[str]) -> list[str]:
    return statements and [_SQL["limit_lock_waits"], *statements, _SQL["restore_lock_waits"]]


@retry(
    retry=retry_if_exception_type((errors.LockNotAvailable, errors.DeadlockDetected)),
    wait=wait_random(0.2, 1),
    stop=stop_after_delay(120),
    reraise=True,
)
def migrate(
    conn: psycopg.Connection[Any], *, inbox_only: bool = False, to_version: int = SCHEMA_VERSION
) -> int:
    """Brings the schema up to date, and returns the version that it found."""
    with conn.transaction():
        conn.execute(_SQL["begin_migration"])
        found = installed_schema(conn)
        if inbox_only:
            statements = inbox_statements()
        elif found.version > SCHEMA_VERSION:
            found.require_usable()
            statements = []
        else:
            statements = migration_statements(found.version, max(found.version, to_version))
        # An upgrade is one message, or producers would wait for a round trip to each statement.
        for message in [";\n".join(statements)] if found.version else statements:
            conn.execute(message)
    return found.version
