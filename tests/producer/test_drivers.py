"""One contract, for every kind of `tx`."""

import asyncio
import inspect
import json
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any
from uuid import uuid4

import asyncpg
import django.conf
import django.db
import psycopg
import psycopg.rows
import psycopg2.extras
import pytest
import sqlalchemy
import wrapt
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as aio
from yarl import URL

from outbox_relay import (
    Admin,
    InvalidInput,
    NewEvent,
    NotInTransaction,
    cancel_in_tx,
    emit_in_tx,
    emit_many_in_tx,
    receive_in_tx,
    reschedule_in_tx,
)
from outbox_relay.testing import committed


async def done(value):
    return await value if inspect.isawaitable(value) else value


@dataclass
class Driver:
    """A connection on which the next statement begins a transaction, unless in autocommit."""

    tx: Any
    execute: Any
    commit: Any
    rollback: Any


async def open_psycopg(stack, url, autocommit, kind, cursor=False):
    conn = await done(kind.connect(url, autocommit=autocommit, row_factory=psycopg.rows.dict_row))
    stack.push_async_callback(lambda: done(conn.close()))
    return Driver(conn.cursor() if cursor else conn, conn.execute, conn.commit, conn.rollback)


async def open_psycopg2(stack, url, autocommit):
    conn = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
    stack.callback(conn.close)
    conn.autocommit = autocommit
    return Driver(conn, conn.cursor().execute, conn.commit, conn.rollback)


async def open_asyncpg(stack, url, autocommit):
    pool = asyncpg.create_pool(url, min_size=1, max_size=1, statement_cache_size=0)
    conn = await stack.enter_async_context((await stack.enter_async_context(pool)).acquire())
    await conn.set_type_codec("json", encoder=json.dumps, decoder=json.loads, schema="pg_catalog")
    if not autocommit:
        await conn.execute("begin")
        stack.push_async_callback(conn.execute, "rollback")
    commit, rollback = (partial(conn.execute, f"{end} and chain") for end in ("commit", "rollback"))
    return Driver(conn, conn.execute, commit, rollback)


async def open_django(stack, url, autocommit):
    if not django.conf.settings.configured:
        django.conf.settings.configure()
        django.setup()
    url = URL(url)
    login = {"USER": url.user, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.name, **login}
    conn = django.db.utils.ConnectionHandler({"default": database})["default"]
    stack.callback(conn.close)
    conn.set_autocommit(autocommit)
    return Driver(conn, conn.cursor().execute, conn.commit, conn.rollback)


async def open_sqlalchemy(stack, url, autocommit, dialect, create_engine, make_tx):
    options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
    if dialect == "asyncpg":  # what SQLAlchemy's own manual asks for behind PgBouncer
        options["connect_args"] = {
            "statement_cache_size": 0,
            "prepared_statement_cache_size": 0,
            "prepared_statement_name_func": lambda: f"s{uuid4().hex}",
        }
    engine = create_engine(url.replace("postgresql:", f"postgresql+{dialect}:"), **options)
    stack.push_async_callback(lambda: done(engine.dispose()))
    tx = await done(make_tx(engine))
    stack.push_async_callback(lambda: done(tx.close()))
    is_connection = isinstance(tx, sqlalchemy.Connection | aio.AsyncConnection)
    where = {} if is_connection else {"bind_arguments": {"mapper": Order}}
    return Driver(tx, lambda sql: tx.execute(sqlalchemy.text(sql), **where), tx.commit, tx.rollback)


SYNC_KINDS = {
    "connection": sqlalchemy.Engine.connect,
    "session": orm.Session,
    "binds": lambda engine: orm.scoped_session(orm.sessionmaker(binds={Order: engine})),
    "scoped": lambda engine: orm.scoped_session(orm.sessionmaker(engine)),
}
ASYNC_KINDS = {
    "async-connection": aio.AsyncEngine.connect,
    "async-session": aio.AsyncSession,
    "async-binds": lambda engine: aio.AsyncSession(binds={Order: engine}),
    "async-scoped": lambda e: aio.async_scoped_session(
        aio.async_sessionmaker(e), asyncio.current_task
    ),
}
DRIVERS = {
    "psycopg": partial(open_psycopg, kind=psycopg.Connection),
    "psycopg-cursor": partial(open_psycopg, kind=psycopg.Connection, cursor=True),
    "psycopg-async": partial(open_psycopg, kind=psycopg.AsyncConnection),
    "psycopg-async-cursor": partial(open_psycopg, kind=psycopg.AsyncConnection, cursor=True),
    "psycopg2": open_psycopg2,
    "asyncpg": open_asyncpg,
    "django": open_django,
} | {
    f"sqlalchemy-{dialect}-{name}": partial(
        open_sqlalchemy, dialect=dialect, create_engine=create_engine, make_tx=make_tx
    )
    for kinds, create_engine, dialects in (
        (SYNC_KINDS, sqlalchemy.create_engine, ("psycopg", "psycopg2")),
        (ASYNC_KINDS, aio.create_async_engine, ("psycopg", "asyncpg")),
    )
    for name, make_tx in kinds.items()
    for dialect in dialects
}
TEXT = "100% %s %(x)s :name $1 ' \\ \" é"


@pytest.fixture(params=DRIVERS)
def connect(request, monkeypatch):
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "true")

    @asynccontextmanager
    async def opened(url, autocommit=False):
        async with AsyncExitStack() as stack:
            yield await DRIVERS[request.param](stack, url, autocommit)

    return opened


def engine_for(outbox, dialect="psycopg", **options):
    url = outbox.url.replace("postgresql:", f"postgresql+{dialect}:")
    engine = sqlalchemy.create_engine(url, **options)
    outbox.callback(engine.dispose)
    return engine


async def test_events_and_receipts_follow_the_transaction(outbox, connect):
    async with connect(outbox.url) as d:
        await done(emit_in_tx(d.tx, "first.statement", 1))
        assert await done(receive_in_tx(d.tx, "me", TEXT)) is True
        await done(d.rollback())

        later = datetime(2030, 1, 1, tzinfo=UTC)
        ids = [await done(emit_in_tx(d.tx, "a:b", {TEXT: "\0"}, key=TEXT, deliver_at=later))]
        await done(d.execute("savepoint inner_work"))
        await done(emit_in_tx(d.tx, "in.savepoint", 1))
        await done(d.execute("rollback to inner_work"))
        ids += await done(emit_many_in_tx(d.tx, [NewEvent("a:b", {TEXT: "\0"}, key=TEXT)] * 2))
        assert [await done(receive_in_tx(d.tx, "me", TEXT)) for _ in "12"] == [True, False]
        assert committed(outbox.url) == []
        await done(d.commit())

    stored = [(e.id, e.type, e.key, e.payload) for e in committed(outbox.url)]
    assert stored == [(event_id, "a:b", TEXT, {TEXT: "\0"}) for event_id in ids]
    assert outbox.value("select max(deliver_at) from outbox.events") == later

    async with connect(outbox.url, autocommit=True) as d:
        for call, arguments in (
            (emit_in_tx, ("a", 1)),
            (emit_many_in_tx, ([],)),
            (receive_in_tx, ("a", 1)),
        ):
            with pytest.raises(NotInTransaction):
                await done(call(d.tx, *arguments))
    assert outbox.count("outbox.events") == 3


async def test_a_tx_may_be_wrapped_by_a_monitoring_agent(outbox, connect):
    async with connect(outbox.url) as d:
        tx = wrapt.ObjectProxy(wrapt.ObjectProxy(d.tx))
        await done(emit_in_tx(tx, "rolled.back", 0))
        await done(d.rollback())
        await done(emit_in_tx(tx, "a", 1))
        await done(emit_many_in_tx(tx, [NewEvent("a", 2)]))
        assert await done(receive_in_tx(tx, "me", 1)) is True
        await done(d.commit())
    assert [event.payload for event in committed(outbox.url)] == [1, 2]


@pytest.mark.parametrize("kind", [psycopg, psycopg2])
def test_an_engines_own_connections_may_be_wrapped(outbox, kind):
    engine = engine_for(outbox, kind.__name__)

    @sqlalchemy.event.listens_for(engine, "connect")
    def wrap(conn, record):
        record.dbapi_connection = wrapt.ObjectProxy(conn)

    with engine.begin() as conn:
        emit_in_tx(conn, "a", 1)
    assert outbox.count("outbox.events") == 1


def test_psycopg2s_with_block_is_a_transaction_in_autocommit_too(outbox):
    conn = outbox.enter_context(closing(psycopg2.connect(outbox.url)))
    conn.autocommit = True
    with conn:
        emit_in_tx(conn, "rolled.back", 1)
        conn.rollback()
        emit_in_tx(conn, "kept", 1)
        assert committed(outbox.url) == []
    with pytest.raises(NotInTransaction, match="with conn:"):
        emit_in_tx(conn, "outside", 1)
    assert [event.type for event in committed(outbox.url)] == ["kept"]


async def test_twenty_emits_through_pgbouncer(outbox, pgbouncer_url, connect):
    async with connect(pgbouncer_url) as one, connect(pgbouncer_url) as other:
        for number, d in enumerate([one, other] * 10):
            await done(emit_in_tx(d.tx, "a", number))
            await done(d.commit())
    assert [event.payload for event in committed(outbox.url)] == list(range(20))


async def test_a_psycopg_transaction_object_is_a_tx(outbox):
    with outbox.db.transaction() as tx:
        emit_in_tx(tx, "a", 1)
    async with await psycopg.AsyncConnection.connect(outbox.url) as conn, conn.transaction() as tx:
        await emit_in_tx(tx, "a", 2)
    assert [event.payload for event in committed(outbox.url)] == [1, 2]


def test_an_engine_is_refused():
    with pytest.raises(TypeError, match="Engine cannot be used"):
        emit_in_tx(sqlalchemy.create_engine("postgresql+psycopg://"), "a", 1)


class Order(orm.declarative_base()):
    __tablename__ = "orders"
    id = orm.mapped_column(sqlalchemy.Integer, primary_key=True)


def test_a_session_is_flushed_first_and_a_flush_hook_may_emit(outbox):
    engine = engine_for(outbox)
    Order.metadata.create_all(engine)
    with orm.Session(engine) as session:
        sqlalchemy.event.listen(session, "after_flush", lambda *_: emit_in_tx(session, "hook", 1))
        session.add(Order(id=1))
        with session.no_autoflush:
            emit_in_tx(session, "unflushed", 1)
        emit_in_tx(session, "flushed", 1)
        session.commit()
    assert [event.type for event in committed(outbox.url)] == ["unflushed", "hook", "flushed"]


def test_a_session_with_several_engines_is_told_the_way_round(outbox):
    binds = {
        Order: engine_for(outbox),
        sqlalchemy.Table("t", sqlalchemy.MetaData()): engine_for(outbox),
    }
    with orm.Session(binds=binds) as session:
        with pytest.raises(TypeError, match=r"2 engines.*session.connection\(bind_arguments="):
            emit_in_tx(session, "a", 1)
        emit_in_tx(session.connection(bind_arguments={"mapper": Order}), "a", 2)
        session.commit()
    assert [event.payload for event in committed(outbox.url)] == [2]


def test_a_session_that_reads_from_a_replica_emits_where_it_writes(outbox):
    primary = engine_for(outbox)
    replica = engine_for(outbox, execution_options={"postgresql_readonly": True})

    class RoutingSession(orm.Session):  # as in SQLAlchemy's manual
        def get_bind(self, mapper=None, clause=None):
            writes = self._flushing or isinstance(clause, sqlalchemy.Update | sqlalchemy.Delete)
            return primary if writes else replica

    with RoutingSession() as session, session.begin():
        emit_in_tx(session, "a", 1)
    assert outbox.count("outbox.events") == 1


async def test_metadata_cancel_and_reschedule(outbox, connect):
    later, latest = (datetime(year, 1, 1, tzinfo=UTC) for year in (2100, 2200))
    cancelled = outbox.emit(deliver_at=later)
    async with connect(outbox.url) as driver:
        tx = driver.tx
        moved = await done(emit_in_tx(tx, "a", 1, deliver_at=later, metadata={TEXT: TEXT}))
        assert await done(reschedule_in_tx(tx, moved, latest)) is True
        assert await done(cancel_in_tx(tx, cancelled)) is True
        assert await done(cancel_in_tx(tx, cancelled)) is False
        await done(driver.commit())
    assert [(e.id, e.deliver_at, e.metadata) for e in committed(outbox.url)] == [
        (moved, latest, {TEXT: TEXT})
    ]


async def test_admin_works_in_the_callers_transaction(outbox, connect, request):
    key = {"encryption_key": outbox.settings["encryption_key"]}
    outbox.db.execute(f"alter database {URL(outbox.url).name} set intervalstyle = iso_8601")
    async with connect(outbox.url) as driver:
        if "async" in request.node.name:
            with pytest.raises(TypeError, match="synchronous"):
                Admin(connection=driver.tx, **key)
            return
        subscriptions = Admin(connection=driver.tx, **key).subscriptions
        subscriptions.add("https://example.com", name="rolled back")
        driver.rollback()
        settings = {"name": TEXT, "filter": {TEXT: 1.5}, "retry_schedule": "1s,25h", "timeout": 90}
        added = subscriptions.add("https://example.com", **settings)
        with pytest.raises(InvalidInput, match="already exists"):
            subscriptions.add("https://example.com", name=TEXT)
        with pytest.raises(InvalidInput, match="batch_size"):
            subscriptions.update(TEXT, batch_size=0)
        assert outbox.admin.subscriptions.list() == []
        driver.commit()
    del added["secret"]
    assert outbox.admin.subscriptions.list() == [added]
