"""`python -m sql.freeze` copies `sql/functions/` into the newest migration.

That copy is what databases get, so a released migration keeps the functions of its own day.
"""

import re
from collections.abc import Iterable
from graphlib import TopologicalSorter
from pathlib import Path

from outbox_relay.db.queries import SQL_DIRECTORY, load_queries
from outbox_relay.db.schema import SCHEMA_VERSION, migration_directory, read_statements

FROZEN = migration_directory(SCHEMA_VERSION) / "02_functions.sql"
_SQL = load_queries("freezing")
_HEADING = "-- Generated from sql/functions/ by `python -m sql.freeze`. Do not edit.\n\n"
_DEFINITION = re.compile(r"create (?:or replace )?(function|procedure|type) outbox\.(\w+)")

Definitions = dict[str, list[str]]  # by name; overloads share one


def frozen_copy() -> str:
    current, released = _current(), _released()
    dropped = _to_drop(released, current)
    routines = [name for name in dropped if not _is_type(released[name])]
    types = [f"outbox.{name}" for name in dropped if name not in routines]
    created = [
        statement
        for name in _in_order(current)
        if not _is_type(current[name]) or name not in released or name in dropped
        for statement in current[name]
    ]
    statements = [
        _SQL["note_privileges"],
        *([_SQL["drop_routines"].replace("{}", ", ".join(routines))] if routines else []),
        *([_SQL["drop_types"].replace("{}", ", ".join(types))] if types else []),
        *(re.sub(r"^create (?!type)", "create or replace ", text) for text in created),
        _SQL["carry_privileges"],
        _SQL["forget_privileges"],
    ]
    return _HEADING + "\n".join(f"{statement};\n" for statement in statements)


def _current() -> Definitions:
    paths = sorted((SQL_DIRECTORY / "functions").glob("*.sql"))
    for path in paths:
        for statement in read_statements(path):
            if not _DEFINITION.match(statement):
                start = statement.partition("\n")[0]
                raise SystemExit(f"{path.name} may only create routines and types, not: {start}")
    return _definitions(paths)


def _released() -> Definitions:
    """What a database of the version before this one has."""
    found = _definitions(sorted(migration_directory(1).glob("*.sql")))
    for version in range(2, SCHEMA_VERSION):
        # A frozen copy has every routine, but only the types that it changes.
        path = migration_directory(version) / FROZEN.name
        drops = [text for text in read_statements(path) if text.startswith("drop type")]
        gone = _mentions("".join(drops))
        found = {
            name: texts for name, texts in found.items() if _is_type(texts) and name not in gone
        }
        found |= _definitions([path])
    return found


def _definitions(paths: Iterable[Path]) -> Definitions:
    found: Definitions = {}
    for path in paths:
        for statement in read_statements(path):
            if match := _DEFINITION.match(statement):
                plain = re.sub("^create or replace", "create", statement)
                found.setdefault(match[2], []).append(plain)
    return found


def _to_drop(released: Definitions, current: Definitions) -> list[str]:
    """What is gone or has another shape, and all that Postgres knows to depend on those."""
    dropped: list[str] = []
    for name in _in_order(released):
        shapes = [_shape(statement) for statement in current.get(name, [])]
        if any(
            _shape(statement) not in shapes or set(dropped) & set(_dependencies(statement))
            for statement in released[name]
        ):
            dropped.append(name)
    return dropped


def _dependencies(statement: str) -> list[str]:
    """Postgres does not look into a quoted body."""
    return _mentions(re.sub("--.*", "", statement).partition("$$")[0])


def _is_type(statements: list[str]) -> bool:
    return statements[0].startswith("create type")


def _shape(statement: str) -> str:
    """What `create or replace` cannot change: all of a type, and a routine's signature."""
    return " ".join(re.split(r"\slanguage\s", re.sub("--.*", "", statement))[0].split())


def _mentions(text: str) -> list[str]:
    return re.findall(r"\boutbox\.(\w+)", text)


def _in_order(definitions: Definitions) -> list[str]:
    """Each after what it needs in order to be created. PL/pgSQL looks up routines only later."""
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for name, statements in definitions.items():
        text = "".join(statements)
        needed = [other for other in _mentions(text) if other in definitions and other != name]
        is_lazy = "language plpgsql" in text
        sorter.add(
            name, *(other for other in needed if not is_lazy or _is_type(definitions[other]))
        )
    return list(sorter.static_order())


if __name__ == "__main__":
    FROZEN.write_text(frozen_copy(), encoding="utf-8")
