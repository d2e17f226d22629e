"""The pytest plugin and the Alembic helper, as a SQLAlchemy application uses them."""

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from outbox_relay.alembic import include_name

APPLICATION = """
    import pytest, sqlalchemy
    from sqlalchemy import orm
    from sqlalchemy.ext import asyncio as aio
    from outbox_relay import InvalidInput, Relay, emit_in_tx

    class Base(orm.DeclarativeBase): ...

    class Order(Base):
        __tablename__ = "orders"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        packed: orm.Mapped[int] = orm.mapped_column(default=0)

    relay, mailed = Relay(), []
    UNREACHABLE = "postgresql+psycopg://127.0.0.1/none?connect_timeout=nonsense"

    @relay.handler("mail", types="order.*", transactional=False, batch_size=2)
    def mail(events):
        mailed.append(len(events))

    @pytest.fixture
    def outbox_app():
        mailed.clear()
        return relay
"""
BLOCKING = """
    sessions = orm.sessionmaker(sqlalchemy.create_engine(UNREACHABLE))

    @relay.handler("pack", types="order.placed", session=sessions)
    def pack(session, event):
        session.get_one(Order, event.payload).packed += 1
        session.commit()
        if event.payload == 13:
            raise ValueError("unlucky")

    @relay.handler("by-row")
    def by_row(conn, event):
        conn.execute("update orders set packed = 100")

    @pytest.fixture(params=["rolls back", "commits"])
    def outbox_tx(request):
        engine = sqlalchemy.create_engine("postgresql+psycopg://")
        with engine.connect() as conn:
            if request.param == "rolls back":
                conn.begin()
            with orm.Session(conn, join_transaction_mode="create_savepoint") as session:
                yield session
        with engine.begin() as conn:
            deleted = conn.execute(sqlalchemy.delete(Order)).rowcount
        assert bool(deleted) == (request.param == "commits")

    def test_handlers_run_in_the_tests_transaction(outbox, outbox_tx):
        assert outbox.emitted() == []
        with outbox_tx.begin():
            outbox_tx.add_all(orders := [Order(id=n) for n in (1, 2, 3)])
            for order in orders:
                emit_in_tx(outbox_tx, "order.placed", order.id)
        outbox.assert_emitted("order.placed", payload=2)
        assert outbox.run_handlers() == 6
        assert ([order.packed for order in orders], mailed) == ([1, 1, 1], [2, 1])
        outbox_tx.add(unlucky := Order(id=13))
        emit_in_tx(outbox_tx, "refund", None)
        emit_in_tx(outbox_tx, "order.placed", 13)
        with pytest.raises(ValueError, match="unlucky"):
            outbox.run_handlers()
        assert unlucky.packed == 100
        with pytest.raises(AssertionError, match="0 events match"):
            outbox.assert_emitted("order.lost")
"""
ASYNC = """
    sessions = aio.async_sessionmaker(aio.create_async_engine(UNREACHABLE))

    @relay.handler("pack", types="order.placed", session=sessions)
    async def pack(session, event):
        (await session.get_one(Order, event.payload)).packed += 1

    @relay.handler("blocking", types="mismatch")
    def blocking(conn, event): ...

    @pytest.fixture(params=["psycopg", "asyncpg"])
    async def outbox_tx(request):
        engine = aio.create_async_engine(f"postgresql+{request.param}://")
        async with aio.AsyncSession(engine) as session:
            yield session
        await engine.dispose()

    async def test_handlers_run_in_the_tests_transaction(outbox, outbox_tx):
        outbox_tx.add(Order(id=1))
        await emit_in_tx(outbox_tx, "order.placed", 1)
        assert await outbox.emitted() == [await outbox.assert_emitted("order.placed")]
        assert await outbox.run_handlers() == 2
        assert ((await outbox_tx.get(Order, 1)).packed, mailed) == (1, [1])
        await emit_in_tx(outbox_tx, "mismatch", 1)
        with pytest.raises(InvalidInput, match="must be a synchronous psycopg connection"):
            await outbox.run_handlers()
"""


@pytest.mark.parametrize("tests", [BLOCKING, ASYNC], ids=["blocking", "async"])
def test_the_fixture(project, tests):
    project.outbox.db.execute("create table orders (id integer primary key, packed integer)")
    project.outbox.subscribe("handler:by-row", event_types="refund")
    project.outbox.emit("from before the test", type="order.placed")
    project.write("test_app.py", APPLICATION + tests)
    assert "2 passed" in project.pytest("--asyncio-mode=auto")


def test_an_assertion_that_is_not_awaited_fails_the_test(project):
    forgetful = "    async def test_forgets(outbox):\n        outbox.assert_emitted('never')"
    project.write("test_app.py", APPLICATION + ASYNC + forgetful)
    assert "was never awaited" in project.pytest("--asyncio-mode=auto", "-k", "forgets", status=1)


def test_the_fixture_says_what_it_needs(project):
    project.write("test_app.py", "def test(outbox): ...")
    assert "define a fixture `outbox_tx`" in project.pytest(status=1)


def test_autogenerate_leaves_the_schema_alone(outbox):
    outbox.db.execute("create schema other; create table other.t (); create table public.outbox ()")
    engine = sqlalchemy.create_engine(outbox.url.replace("postgresql:", "postgresql+psycopg:"))
    outbox.callback(engine.dispose)

    def dropped(**options):
        with engine.connect() as conn:
            context = MigrationContext.configure(conn, opts={"include_schemas": True} | options)
            changes = compare_metadata(context, sqlalchemy.MetaData())
        return {change[1].fullname for change in changes if change[0] == "remove_table"}

    assert "outbox.events" in dropped()
    assert dropped(include_name=include_name) == {"other.t", "outbox"}
