from outbox_relay import verify
from tests.support.outbox import wait_until

PLAIN = "outbox.subscriptions where needs_sealing"
VERSIONS = "select number, version from outbox.subscriptions order by number"


def insert_plain(outbox, count):
    outbox.db.execute(
        "insert into outbox.subscriptions (url, secret, event_types) "
        "select %s, 'plain', array['type.' || n] from generate_series(1, %s) n",
        [outbox.receiver.url, count],
    )


def test_a_drain_seals_every_slice_and_changes_no_version(outbox, receiver):
    insert_plain(outbox, 700)
    versions = outbox.rows(VERSIONS)
    outbox.ok("run", "--drain")
    assert (outbox.count(PLAIN), outbox.rows(VERSIONS)) == (0, versions)
    outbox.emit(type="type.700")
    outbox.deliver()
    (request,) = receiver.requests
    verify(request.body, request.headers, "plain")


def test_a_row_that_is_locked_or_refused_holds_up_no_other(outbox):
    insert_plain(outbox, 5)
    outbox.db.execute("alter table outbox.subscriptions add check (number <> 2 or needs_sealing)")
    outbox.connect().execute("select from outbox.subscriptions where number = 4 for update")
    outbox.spawn()
    wait_until(lambda: "cannot be sealed" in outbox.log.read_text())
    assert outbox.rows(f"select number from {PLAIN} order by 1") == [(2,), (4,)]


def test_delivery_does_not_wait_for_sealing(outbox, receiver):
    insert_plain(outbox, 1)
    outbox.db.execute(
        "create or replace function outbox.store_sealed(rows jsonb) returns integer "
        "language sql as 'select 0 from pg_advisory_xact_lock(7)'"
    )
    blocked = "select pid from pg_stat_activity where %s = any(pg_blocking_pids(pid))"
    with outbox.connect() as holder:
        holder.execute("select pg_advisory_xact_lock(7)")
        outbox.spawn(ready=False)
        sealer = wait_until(lambda: outbox.rows(blocked, holder.info.backend_pid))
        outbox.emit(type="type.1")
        (request,) = receiver.wait_for(1)
        assert outbox.rows(blocked, holder.info.backend_pid) == sealer
    verify(request.body, request.headers, "plain")
