"""What is particular to handlers that take a SQLAlchemy session."""

import asyncio
from contextlib import suppress

import pytest

from outbox_relay import InvalidInput, emit_in_tx
from tests.handlers.conftest import Effect, Kind, attempts, done, store
from tests.support.outbox import wait_until

pytestmark = pytest.mark.usefixtures("effects")


@pytest.mark.parametrize("isolation", ["repeatable read", "serializable"])
def test_a_session_keeps_its_isolation_level_while_its_lease_is_renewed(
    outbox, session_kind, effects, isolation
):
    def lease_until():
        with outbox.connect() as conn:
            return conn.execute("select max(lease_until) from outbox.pending").fetchone()

    async def outlast_a_renewal(tx, event):
        level = (await tx.sql("show transaction_isolation")).scalar()
        await tx.store(f"{event.payload} {level}")
        before = lease_until()
        await asyncio.to_thread(wait_until, lambda: lease_until() != before)

    sessions = session_kind.sessions(session_kind.engine(isolation_level=isolation.upper()))
    outbox.emit_many(range(2), key=lambda _: "k")
    outbox.deliver(session_kind.relay(outlast_a_renewal, session=sessions), lease="2s")
    assert effects() == [f"0 {isolation}", f"1 {isolation}"]


async def commit(tx):
    await done(tx.given.commit())


async def commit_in_a_block(tx):
    await commit(tx)
    block = tx.given.begin()
    if hasattr(block, "__aenter__"):
        async with block:
            await tx.store("second")
    else:
        with block:
            await tx.store("second")


async def roll_back_then_commit(tx):
    await done(tx.given.flush())
    await done(tx.given.rollback())
    await tx.store("second")
    await commit(tx)


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        (commit, ["first"]),
        (commit_in_a_block, ["first", "second"]),
        (roll_back_then_commit, ["second"]),
    ],
)
def test_a_sessions_own_commit_is_not_final(outbox, session_kind, effects, step, kept):
    async def commit_and_fail_once(tx, event):
        await tx.store("first")
        await step(tx)
        if event.attempt == 1:
            raise ValueError

    outbox.emit()
    outbox.deliver(session_kind.relay(commit_and_fail_once))
    assert effects() == kept


@pytest.mark.filterwarnings("ignore:nested transaction already")
@pytest.mark.parametrize("way", ["sql", "connection"])
def test_a_commit_underneath_the_session_is_refused(outbox, session_kind, effects, way):
    async def force_a_commit(tx, event):
        await tx.store(event.attempt)
        await done(tx.given.flush())
        if event.attempt == 1:
            with suppress(Exception):
                conn = await done(tx.given.connection())
                await (tx.sql("commit") if way == "sql" else done(conn.commit()))
            with suppress(Exception):
                await done(tx.given.rollback())
            await tx.store("afterwards")
            await commit(tx)

    outbox.emit()
    outbox.deliver(session_kind.relay(force_a_commit))
    assert (effects(), attempts(outbox)) == (["2"], ["HANDLER_ERROR", None])


def test_a_session_on_another_database_is_refused_at_the_start(outbox, session_kind, new_database):
    elsewhere = session_kind.engine(new_database(template_dbname="migrated"))
    with pytest.raises(InvalidInput, match="work works on the database test_"):
        outbox.start(session_kind.relay(store, session=session_kind.sessions(elsewhere)))


def test_a_session_in_autocommit_or_without_the_grant_is_refused_by_name(outbox, session_kind):
    def start(engine):
        outbox.start(session_kind.relay(store, session=session_kind.sessions(engine)))

    with pytest.raises(InvalidInput, match="AUTOCOMMIT"):
        start(session_kind.engine(isolation_level="AUTOCOMMIT"))
    with pytest.raises(InvalidInput, match=r"connects as shop_.*needs .*add_receipts"):
        start(session_kind.engine(outbox.role("shop", "grant usage on schema outbox to shop;")))


def test_the_documented_grants_are_enough_for_a_session(outbox, effects, pytestconfig):
    grants = (pytestconfig.rootpath / "docs/examples/handler_grants.sql").read_text()
    outbox.db.execute("revoke execute on all routines in schema outbox from public")
    url = outbox.role("shop", f"{grants} grant all on effects, effects_n_seq to shop;")
    kind = Kind("session-psycopg", outbox)
    outbox.emit("granted")
    outbox.deliver(kind.relay(store, session=kind.sessions(kind.engine(url))))
    assert effects() == ["granted"]


def test_a_model_bound_to_a_second_engine_is_not_written(outbox, session_kind, effects):
    sessions = session_kind.sessions(session_kind.engine(), binds={Effect: session_kind.engine()})
    outbox.emit()
    outbox.deliver(session_kind.relay(store, session=sessions, max_attempts=1))
    assert "second engine" in outbox.value("select error from outbox.dead_letters")
    assert effects() == []


def test_a_session_with_binds_works_through_pgbouncer(outbox, effects, pgbouncer_url):
    kind = Kind("session-psycopg2", outbox)
    sessions = kind.sessions(binds={Effect: kind.engine(pgbouncer_url)})
    outbox.emit_many(range(30), key=lambda n: n % 3)
    outbox.deliver(kind.relay(store, session=sessions))
    assert sorted(map(int, effects())) == [*range(30)]


def test_an_emit_on_a_session_with_only_binds_is_part_of_the_transaction(outbox, session_kind):
    async def emit_first(tx, event):
        if event.type == "order.paid":
            await done(emit_in_tx(tx.given, "handled", None))
            await tx.store("stored")
            await commit(tx)
            if event.attempt == 1:
                raise ValueError

    outbox.emit()
    sessions = session_kind.sessions(binds={Effect: session_kind.engine()})
    outbox.deliver(session_kind.relay(emit_first, session=sessions))
    assert outbox.count("effects") == outbox.count("outbox.events where type = 'handled'") == 1


def test_a_session_gets_no_second_connection_by_asking_for_one(outbox):
    kind = Kind("session-psycopg", outbox)

    async def ask(tx, _):
        tx.given.connection(bind_arguments={"bind": kind.engine()})

    outbox.emit()
    outbox.deliver(kind.relay(ask, max_attempts=1))
    assert "second engine or connection" in outbox.value("select error from outbox.dead_letters")
