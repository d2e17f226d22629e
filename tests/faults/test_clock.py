"""The database's clock jumps, by libfaketime. The relay's own does not."""

from pathlib import Path

import pytest

from outbox_relay.testing import ThrowawayPostgres, install_schema
from tests.support.outbox import Gate, Outbox, data_of, wait_until

LIBRARY = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)
pytestmark = pytest.mark.skipif(not LIBRARY, reason="libfaketime is not installed")


@pytest.fixture
def outbox(receiver, tmp_path):
    with ThrowawayPostgres() as server:
        offset = server.directory / "offset"
        offset.write_text("+0")
        server.stop()
        server.environment |= {
            "LD_PRELOAD": str(LIBRARY),
            "FAKETIME_TIMESTAMP_FILE": str(offset),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
        server.start()
        install_schema(server.url)
        with Outbox(server.url, receiver, tmp_path) as made:

            def jump(seconds):
                before = made.value("select clock_timestamp()")
                (next_offset := offset.with_suffix(".new")).write_text(f"{seconds:+}")
                next_offset.replace(offset)
                jumped = made.value("select clock_timestamp()") - before
                assert jumped.total_seconds() == pytest.approx(seconds, abs=5)

            made.jump = jump
            yield made
            assert made.violations() == []


@pytest.mark.parametrize("renewed", [False, True])
def test_a_relay_does_not_claim_what_it_holds_when_the_clock_jumps_forward(
    outbox, receiver, renewed
):
    receiver.respond = gate = Gate()
    outbox.subscribe(timeout="1m")
    outbox.emit_many([1, 2], key=lambda _: "k")
    outbox.start(tick="20ms", lease="10s" if renewed else "1m")
    receiver.wait_for(1)
    receiver.respond = 200
    first_end = outbox.value("select max(lease_until) from outbox.pending")
    if renewed:
        wait_until(lambda: outbox.value("select max(lease_until) from outbox.pending") > first_end)
    outbox.jump(100)
    outbox.emit("proof of a claim")
    wait_until(lambda: outbox.count("outbox.attempts"))
    gate.open()
    outbox.wait_until_idle()
    assert data_of(receiver.requests) == [1, "proof of a claim", 2]


def test_work_that_was_due_stays_due_when_the_clock_jumps_back(outbox, receiver):
    receiver.respond = 500
    outbox.subscribe(name="s", retry_schedule="300d")
    outbox.emit("retry")
    outbox.ok("run", "--drain", failure_threshold=1)
    outbox.db.execute("update outbox.pending set due = now()")
    outbox.emit("leased by a relay that died")
    outbox.emit_many(["queued", "behind it"], key=lambda _: "k")
    outbox.emit("scheduled", deliver_at=outbox.value("select now() + '1 day'"))
    outbox.route()
    outbox.db.execute(
        "update outbox.pending set lease = 1, lease_until = now() where event_seq = 2"
    )
    outbox.jump(-3600)
    receiver.respond = 200
    receiver.requests.clear()
    outbox.start(lease="1s", tick="100ms")
    wait_until(lambda: outbox.count("outbox.pending") == 1)
    expected = {"retry", "leased by a relay that died", "queued", "behind it"}
    assert set(data_of(receiver.requests)) == expected
