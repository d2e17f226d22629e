"""Relays that die: of an event, or of a fault that outlasts their start."""

import asyncio
import os
import sys

import pytest

from outbox_relay import OutboxError, Relay
from tests.support.outbox import data_of, wait_until

app = Relay()


@app.handler("work")
async def work(conn, event):
    await conn.execute("insert into effects values (%s)", [event.payload])
    await asyncio.sleep(0.05 if len(event.payload) > 1 else 0.2)
    if event.payload == "deadly":
        os._exit(1)
    if event.payload == "exits in a task":
        await asyncio.gather(exit_now())


async def exit_now():
    sys.exit(2)


def test_an_event_that_keeps_killing_relays_dies_alone(outbox, receiver):
    receiver.respond = lambda _: asyncio.sleep(0.3, 200)
    outbox.db.execute("create table effects (payload text)")
    outbox.subscribe("handler:work")
    outbox.subscribe()
    outbox.emit_many(["a", "b", "deadly", "c", "d"])
    outbox.emit_many(["exits in a task", "behind it"], key=lambda _: "k")
    arguments = ["run", "--drain", "--app", "tests.faults.test_crashes:app"]
    deaths = 0
    while outbox.cli(*arguments, lease="1s", tick="100ms").returncode:
        deaths += 1
        assert deaths <= 8
    effects = sorted(payload for (payload,) in outbox.rows("table effects"))
    assert effects == ["a", "b", "behind it", "c", "d"]
    letters = outbox.admin.dead_letters.list()
    assert [letter["error_code"] for letter in letters] == ["RELAY_DIED"] * 2
    assert outbox.count("outbox.deliveries where status = 'delivered'") == 5 + 7


def test_leases_that_are_lost_for_other_reasons_kill_no_event(outbox):
    outbox.db.execute("create table effects (payload text)")
    outbox.subscribe("handler:work")
    outbox.emit("innocent")
    outbox.route()
    for _ in range(6):
        assert outbox.claim(ability="handler:work") == [1]
        outbox.db.execute("update outbox.pending set lease_until = now()")
    outbox.deliver(app)
    assert outbox.rows("table effects") == [("innocent",)]


@pytest.mark.parametrize("how", ["async with", "run"])
async def test_an_embedded_relay_logs_its_failure_and_starts_again(outbox, receiver, caplog, how):
    async def embed():
        async with relay:
            await asyncio.Event().wait()

    def pauses():
        return [record.args[0] for record in caplog.records if "starts again" in record.msg]

    def break_and_mend():
        wait_until(lambda: relay.report().ready)
        outbox.db.execute("alter procedure outbox.poll rename to away")
        outbox.emit("later")
        failure = wait_until(lambda: [record for record in caplog.records if record.exc_info])[0]
        assert "outbox.poll" in repr(failure.exc_info[1])
        wait_until(lambda: not relay.report().ready)
        wait_until(lambda: len(pauses()) >= 2)
        assert 0 < 2 * pauses()[0] == pauses()[1]
        outbox.db.execute("alter procedure outbox.away rename to poll")
        assert data_of(receiver.wait_for(1)) == ["later"]
        wait_until(lambda: relay.report().ready)

    outbox.subscribe()
    relay = Relay(**outbox.settings)
    application = asyncio.create_task(embed() if how == "async with" else relay.run())
    await asyncio.to_thread(break_and_mend)
    assert not application.done()
    application.cancel()
    await asyncio.wait([application])
    assert not relay.report().ready


async def test_a_failure_at_the_start_is_raised(outbox, empty_url):
    relay = Relay(**outbox.settings | {"database_url": empty_url})
    for _ in range(2):
        with pytest.raises(OutboxError, match="no outbox schema"):
            await relay.__aenter__()
