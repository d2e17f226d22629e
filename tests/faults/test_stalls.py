"""A database that is there but does not do as asked: no backend is left behind, and it is named."""

import asyncio
import re
import signal

import psycopg
import pytest

from outbox_relay.db.deadlines import Deadline
from outbox_relay.relay.database import Database
from tests.admin.test_doctor import problems
from tests.support.outbox import ROOT, data_of, wait_until

WAITING = "pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"


@pytest.fixture
def locked(outbox):
    with outbox.connect() as holder:
        holder.execute("lock outbox.pending")
        yield


def hang_replication(outbox):
    outbox.db.execute("set synchronous_commit = local")
    outbox.db.execute("alter system set synchronous_standby_names = 'absent'")
    outbox.db.execute("select pg_reload_conf()")
    wait_until(lambda: outbox.value("show synchronous_standby_names"))


def most_connections_in_the_manual():
    manual = (ROOT / "docs/operations.md").read_text()
    word = re.search(r"one core, \w+ to (\w+) connections", manual)[1]
    return {"eight": 8, "nine": 9, "ten": 10, "eleven": 11, "twelve": 12}[word]


@pytest.mark.parametrize("stall", ["Lock", "SyncRep"])
def test_a_stalled_relay_has_no_more_backends_than_the_manual_says(
    request, receiver, monkeypatch, stall
):
    outbox = request.getfixturevalue("outbox" if stall == "Lock" else "own_server")
    most, stalled, before = most_connections_in_the_manual(), set(), set()

    def more_have_stalled_than_it_may_have():
        nonlocal before
        outbox.emit()
        backends = dict(
            outbox.rows(
                "select pid, %s in (wait_event_type, wait_event) from pg_stat_activity "
                "where datname = current_database() and application_name = 'stalled'",
                stall,
            )
        )
        # One that is exiting can overlap with its successor, so each counts from its second sight.
        assert len(before & backends.keys()) <= most
        before = set(backends)
        stalled.update(pid for pid, is_waiting in backends.items() if is_waiting)
        return len(stalled) > most + 1

    outbox.subscribe()
    outbox.start(database_url=f"{outbox.url}?application_name=stalled", tick="100ms")
    with monkeypatch.context() as patch, outbox.connect() as holder:
        patch.setattr("outbox_relay.db.pool.Deadline", lambda conn, _: Deadline(conn, 0.15))
        if stall == "Lock":
            holder.execute("lock outbox.pending")
        else:
            hang_replication(outbox)
        try:
            wait_until(more_have_stalled_than_it_may_have)
        finally:
            if stall == "SyncRep":
                outbox.db.execute("alter system reset synchronous_standby_names")
                outbox.db.execute("select pg_reload_conf()")
    outbox.emit("afterwards")
    wait_until(lambda: "afterwards" in data_of(receiver.requests))


@pytest.mark.parametrize("pooled", [False, True])
async def test_an_abandoned_statement_leaves_no_backend(outbox, locked, request, pooled):
    database = Database(request.getfixturevalue("pgbouncer_url") if pooled else outbox.url)
    async with database.pools:
        for call in (
            lambda: database.call("gauges", seconds=0.2),
            lambda: database.call("gauges", seconds=0.2, warm=True),
            lambda: database.in_thread(lambda conn: conn.execute("table outbox.pending"), 0.2),
        ):
            with pytest.raises(psycopg.OperationalError):
                await call()
            assert outbox.count(WAITING) == 0


async def test_a_thread_whose_task_is_cancelled_leaves_no_backend(outbox, locked):
    work = Database(outbox.url).in_thread(lambda conn: conn.execute("table outbox.pending"))
    task = asyncio.create_task(work)
    await asyncio.to_thread(wait_until, lambda: outbox.count(WAITING))
    task.cancel()
    await asyncio.wait([task])
    assert outbox.count(WAITING) == 0


def test_a_locked_table_is_named_once_and_outlasted(outbox, receiver):
    outbox.subscribe()
    relay, leaving = outbox.spawn(), outbox.spawn()
    with outbox.connect(application_name="report") as holder:
        holder.execute("lock outbox.pending")
        outbox.emit()
        culprit = f"process {holder.info.backend_pid} (postgres, report)"
        assert culprit in problems(outbox)["locks"]
        wait_until(lambda: outbox.log.read_text().count(culprit) == 2)
        leaving.send_signal(signal.SIGTERM)
        assert leaving.wait(15) == 0
        assert outbox.count(WAITING) <= 6
    receiver.wait_for(1)
    assert relay.poll() is None
    assert outbox.log.read_text().count(culprit) == 2
    assert "lost the database" not in outbox.log.read_text()


def test_hanging_replication_is_named_and_leaves_no_backend(own_server):
    outbox, waiting = own_server, "pg_stat_activity where wait_event = 'SyncRep'"
    relay = outbox.spawn()
    hang_replication(outbox)
    wait_until(lambda: outbox.count(waiting))
    assert "synchronous" in problems(outbox)["replication"]
    wait_until(lambda: "synchronous replication" in outbox.log.read_text())
    assert "lost the database" not in outbox.log.read_text()
    relay.send_signal(signal.SIGTERM)
    assert relay.wait(15) == 0
    wait_until(lambda: not outbox.count(waiting))


@pytest.mark.parametrize(
    ("code", "cause"), [("disk_full", "disk is full"), ("query_canceled", "timed out")]
)
async def test_a_refusal_is_logged_once_and_is_no_outage(outbox, caplog, code, cause):
    outbox.db.execute(
        "create sequence tries; create function refuse() returns trigger language plpgsql as "
        f"$$ begin if nextval('tries') < 4 then raise {code}; end if; return null; end $$; "
        "create trigger refuse before delete on outbox.tallies execute function refuse()"
    )
    database = Database(outbox.url)
    async with database.pools:
        await database.outlast_outages(lambda: database.call("forget_old_records"))
    assert (database.outages, caplog.text.count(cause)) == (0, 1)


def test_doctor_finds_a_full_disk_and_a_short_time_out(outbox):
    name = outbox.value("select current_database()")
    outbox.db.execute(f"alter database {name} set statement_timeout = '900ms'")
    outbox.db.execute(
        "create function refuse() returns event_trigger language plpgsql as "
        "$$ begin raise disk_full; end $$; "
        "create event trigger refuse on ddl_command_start execute function refuse()"
    )
    assert {"disk", "time-outs"} <= problems(outbox).keys()


async def test_too_many_connections_are_named_and_are_no_outage(outbox, caplog):
    url = outbox.role("relay", (ROOT / "docs/examples/relay_grants.sql").read_text())
    role = psycopg.conninfo.conninfo_to_dict(url)["user"]
    outbox.db.execute(f"alter role {role} connection limit 0")
    assert "too many connections" in problems(outbox, database_url=url)["connections"]
    database = Database(url)
    async with database.pools:
        call = asyncio.create_task(database.outlast_outages(lambda: database.call("chores")))
        await asyncio.to_thread(wait_until, lambda: "no connection to spare" in caplog.text)
        outbox.db.execute(f"alter role {role} connection limit -1")
        await call
    assert database.outages == 0
