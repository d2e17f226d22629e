"""A database that is there but does not do as asked: no backend is left behind, and it is named."""

import asyncio
import signal

import psycopg
import pytest

from outbox_relay.relay.database import Database
from tests.admin.test_doctor import problems
from tests.support.outbox import ROOT, wait_until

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
