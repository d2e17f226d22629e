"""For Alembic's `env.py`: `context.configure(…, include_name=include_name)`."""

from collections.abc import Mapping
from typing import Any


def include_name(name: str | None, type_: str, parent_names: Mapping[Any, str | None]) -> bool:
    """False for the schema `outbox`, whose tables autogenerate would otherwise drop."""
    return (name if type_ == "schema" else parent_names.get("schema_name")) != "outbox"
