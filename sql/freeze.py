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
    current = _definitions((SQL_DIRECTORY / "functions").glob("*.sql"))
    released: Definitions = {}
    for version in range(1, SCHEMA_VERSION):
        released |= _definitions(migration_directory(version).glob("*.sql"))

    dropped: list[str] = [name for name in released if name not in current]
    created: list[str] = []
    for name in _in_order(current):
        before, after = released.get(name, []), current[name]
        shapes = [_shape(statement) for statement in after]
        is_changed = any(_shape(statement) not in shapes for statement in before)
        if before and (is_changed or set(dropped) & set(_mentions("".join(shapes)))):
            dropped.append(name)
        if not _is_type(after) or not before or name in dropped:
            created += after

    routines = [name for name in dropped if not _is_type(released[name])]
    types = [f"outbox.{name}" for name in dropped if name not in routines]
    statements = [
        _SQL["note_privileges"],
        *([_SQL["drop_routines"].replace("{}", ", ".join(routines))] if routines else []),
        *([_SQL["drop_types"].replace("{}", ", ".join(types))] if types else []),
        *(re.sub(r"^create (?!type)", "create or replace ", text) for text in created),
        _SQL["carry_privileges"],
    ]
    return _HEADING + "\n".join(f"{statement};\n" for statement in statements)


def _definitions(paths: Iterable[Path]) -> Definitions:
    found: Definitions = {}
    for path in sorted(paths):
        for statement in read_statements(path):
            if match := _DEFINITION.match(statement):
                found.setdefault(match[2], []).append(statement.replace(" or replace", "", 1))
    return found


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
