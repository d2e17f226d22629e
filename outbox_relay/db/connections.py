"""How this package's own connections to Postgres are made, and how their failures read."""

import socket
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.json import set_json_dumps, set_json_loads

from outbox_relay.values.jsonable import from_stored_json, to_json
from outbox_relay.values.text import excerpt


def connection_options(url: str) -> dict[str, Any]:
    """Arguments for `connect`. The URL's own parameters win over these defaults."""
    defaults = {
        "application_name": "outbox-relay",
        "connect_timeout": 5,
        "target_session_attrs": "read-write",
    }
    given = conninfo_to_dict(url)
    return {name: value for name, value in defaults.items() if name not in given} | {
        "autocommit": True,
        "client_encoding": "UTF8",
        "prepare_threshold": None,  # PgBouncer may give each statement to another backend
    }


def connect(url: str) -> psycopg.Connection[Any]:
    conn = psycopg.connect(url, **connection_options(url))
    configure(conn)
    return conn


def configure(conn: psycopg.Connection[Any]) -> None:
    conn.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    set_json_loads(from_stored_json, conn)
    set_json_dumps(to_json, conn)


async def connect_async(url: str) -> psycopg.AsyncConnection[Any]:
    return await psycopg.AsyncConnection.connect(url, **connection_options(url))


def cut_off(conn: psycopg.Connection[Any] | psycopg.AsyncConnection[Any]) -> None:
    """Fails the statement under way, at once. The server may go on with it: see `abandon`."""
    with (
        suppress(OSError, psycopg.Error),
        socket.fromfd(conn.fileno(), socket.AF_INET, socket.SOCK_STREAM) as copy,
    ):
        copy.shutdown(socket.SHUT_RDWR)


def describe(error: psycopg.Error) -> str:
    """One line, without the detail and context, which can quote a row."""
    return excerpt(error.diag.message_primary or str(error).partition("\n")[0] or repr(error))
