"""Reads DATABASES and OUTBOX. Never ahead of time, since a test runner changes the database."""

from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections

from outbox_relay.drivers.contract import SyncTx
from outbox_relay.errors import InvalidInput


def _given() -> dict[str, Any]:
    given = getattr(settings, "OUTBOX", {})
    if not isinstance(given, dict):
        raise InvalidInput("the setting OUTBOX must be a dict")
    return {str(name).lower().removeprefix("outbox_"): value for name, value in given.items()}


def alias_of(using: str | None = None) -> str:
    alias: str = using or _given().get("database") or DEFAULT_DB_ALIAS
    if alias not in connections:
        raise InvalidInput(f"DATABASES has no {alias!r}")
    if connections[alias].vendor != "postgresql":
        raise InvalidInput(f"the outbox needs Postgres, and DATABASES[{alias!r}] is not")
    return alias


def connection_for(using: str | None = None) -> SyncTx:
    connection: SyncTx = connections[alias_of(using)]
    return connection


def database_url(using: str | None = None) -> str:
    from psycopg import pq
    from psycopg.conninfo import make_conninfo

    connection = connections[alias_of(using)]
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    given = {name: v for name, v in connection.get_connection_params().items() if name in known}
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        given["options"] = f"{given.get('options', '')} -c role={escaped}"
    return make_conninfo(**given)


def outbox_settings(using: str | None = None) -> dict[str, Any]:
    """As keywords of `Settings`. What they leave out still comes from the environment."""
    from outbox_relay.settings import Settings

    given = {name: v for name, v in _given().items() if name != "database" and v not in (None, "")}
    if "database_url" in given:
        raise InvalidInput('OUTBOX takes no DATABASE_URL; "DATABASE" names one of DATABASES')
    if unknown := given.keys() - Settings.model_fields.keys():
        raise InvalidInput(f"OUTBOX has {min(unknown).upper()!r}, which is not a setting")
    return given | {"database_url": database_url(using)}
