"""Every kind of transaction that a handler can have, behind one interface."""

import asyncio
import inspect

import pytest
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as aio

from outbox_relay import Relay

SESSIONS = ["session-psycopg", "session-psycopg2", "async-session-psycopg", "async-session-asyncpg"]
KINDS = ["conn", "async-conn", *SESSIONS]


class Base(orm.DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    n: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    payload: orm.Mapped[str]


async def done(value):
    return await value if inspect.isawaitable(value) else value


class Tx:
    def __init__(self, given):
        self.given, self._is_session = given, hasattr(given, "add")

    async def sql(self, text):
        return await done(self.given.execute(sqlalchemy.text(text) if self._is_session else text))

    async def store(self, payload):
        if self._is_session:
            self.given.add(Effect(payload=str(payload)))
        else:
            await done(self.given.execute("insert into effects values (%s)", [str(payload)]))


class Kind:
    def __init__(self, name, outbox):
        self.name, self.is_async, self._outbox = name, name.startswith("async"), outbox

    def engine(self, url=None, **options):
        dialect = self.name.rpartition("-")[2]
        url = (url or self._outbox.url).replace("postgresql:", f"postgresql+{dialect}:")
        if self.is_async:  # its connections end with the relay's event loop
            return aio.create_async_engine(url, **{"poolclass": sqlalchemy.NullPool} | options)
        self._outbox.callback((engine := sqlalchemy.create_engine(url, **options)).dispose)
        return engine

    def sessions(self, *engine, **options):
        return (aio.async_sessionmaker if self.is_async else orm.sessionmaker)(*engine, **options)

    def relay(self, body, **options):
        """`body` is `async def body(tx, event)`, whatever the kind."""
        relay = Relay()
        if "session" in self.name and "session" not in options:
            options["session"] = self.sessions(self.engine())

        async def handle_async(given, event):
            await body(Tx(given), event)

        def handle(given, event):
            asyncio.run(handle_async(given, event))

        relay.handler("work", types="*", **options)(handle_async if self.is_async else handle)
        return relay


@pytest.fixture(params=KINDS)
def kind(request, outbox):
    return Kind(request.param, outbox)


@pytest.fixture(params=SESSIONS)
def session_kind(request, outbox):
    return Kind(request.param, outbox)


@pytest.fixture
def effects(outbox):
    outbox.db.execute("create table effects (payload text, n serial)")
    return lambda: [payload for (payload,) in outbox.rows("select payload from effects order by n")]


async def store(tx, event):
    await tx.store(event.payload)


def attempts(outbox):
    return [
        code
        for (code,) in outbox.rows("select error_code from outbox.attempts order by started_at")
    ]
