from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from outbox_relay.testing import committed
from tests.support.outbox import data_of, wait_until


def kept(outbox):
    return [
        event.payload for event in committed(outbox.url) if event.type != "outbox.delivery.dead"
    ]


def age(outbox):
    outbox.db.execute("update outbox.events set created_at = now() - interval '30 days'")


def test_only_finished_events_are_pruned_counting_from_when_they_finished(outbox, receiver):
    receiver.respond = lambda request: 500 if request.json["data"] == "dead" else 200
    outbox.subscribe(event_types="order.paid", max_attempts=1)
    outbox.subscribe(event_types="paused", active=False)
    outbox.emit_many(["delivered", "dead"])
    outbox.emit("pending", "paused")
    outbox.emit("unmatched", "other")
    outbox.ok("run", "--drain")
    outbox.emit("unrouted")
    age(outbox)
    outbox.admin.prune()
    assert kept(outbox) == ["delivered", "dead", "pending", "unmatched", "unrouted"]
    outbox.admin.prune("0")
    assert kept(outbox) == ["dead", "pending", "unrouted"]
    outbox.admin.dead_letters.discard(all=True)
    assert outbox.admin.prune() == 0
    outbox.admin.prune("0")
    assert kept(outbox) == ["pending", "unrouted"]
    assert outbox.count("outbox.attempt_log") == outbox.count("outbox.dead") == 0
    assert outbox.count("outbox.unsent") == 0


def test_events_that_waited_for_a_removed_subscription_are_kept_from_its_removal(outbox):
    subscription = outbox.subscribe(active=False)
    outbox.emit("waited")
    outbox.ok("run", "--drain")
    age(outbox)
    outbox.admin.subscriptions.remove(subscription["id"], force=True)
    with outbox.running():
        wait_until(lambda: not outbox.count("outbox.pending"))
    assert outbox.admin.prune() == 0
    assert outbox.admin.prune("0") == 1


def test_a_running_relay_prunes_in_slices(outbox):
    outbox.db.execute(
        "create table pruned (transaction xid8, events bigint); "
        "create function note() returns trigger language plpgsql as $$ begin insert into "
        "public.pruned select pg_current_xact_id(), count(*) from gone; return null; end $$; "
        "create trigger note after delete on outbox.events referencing old table as gone "
        "execute function note()"
    )
    outbox.subscribe(batch_size=100)
    outbox.emit_many(range(2500))
    outbox.deliver()  # so that one transaction could take them all
    outbox.start(retention="1ms")
    wait_until(lambda: not outbox.count("outbox.events"))
    slices = [n for (n,) in outbox.rows("select sum(events) from pruned group by transaction")]
    assert (sum(slices), max(slices)) == (2500, 1000)


def test_pruning_spares_what_a_backfill_has_yet_to_reach(outbox, receiver):
    outbox.emit_many(range(5))
    outbox.deliver()
    outbox.subscribe(starting_seq=3)
    assert outbox.admin.prune("0") == 2
    outbox.deliver()
    assert sorted(data_of(receiver.requests)) == [2, 3, 4]


@contextmanager
def racing(outbox):
    """Gives `line_up`. Each piece of work makes its choice, and then waits for the routing lock.

    When the block ends they get that lock in the order in which they were lined up.
    """
    with ThreadPoolExecutor() as threads, outbox.connect() as holder:
        holder.execute("select outbox.lock_routing()")
        results = []
        in_line = (
            "pg_locks waiting join pg_locks held using (locktype, database, classid, objid) "
            f"where held.pid = {holder.info.backend_pid} and not waiting.granted"
        )

        def line_up(work):
            results.append(threads.submit(work))
            wait_until(lambda: outbox.count(in_line) == len(results))
            return results[-1]

        yield line_up


@pytest.mark.parametrize(("order", "left"), [(["prune", "replay"], 0), (["replay", "prune"], 5)])
def test_pruning_beside_a_replay_never_strands_a_delivery(outbox, order, left):
    outbox.emit_many(range(5))
    outbox.deliver()
    outbox.subscribe(name="s", active=False)
    work = {
        "prune": lambda: outbox.admin.prune("0"),
        "replay": lambda: outbox.admin.events.replay(all=True, subscription="s"),
    }
    with racing(outbox) as line_up:
        results = {name: line_up(work[name]) for name in order}
    assert (results["replay"].result(), results["prune"].result()) == (left, 5 - left)
    assert outbox.count("outbox.pending") == outbox.count("outbox.events") == left


def test_pruning_that_has_chosen_its_events_leaves_them_to_a_new_backfill(outbox, receiver):
    outbox.emit_many(range(5))
    outbox.deliver()
    with racing(outbox) as line_up:
        pruned = line_up(lambda: outbox.admin.prune("0"))
        outbox.subscribe(starting_seq=0)
    outbox.deliver()
    assert (pruned.result(), len(receiver.requests)) == (0, 5)


def test_a_publication_of_all_tables_forbids_nothing(outbox):
    outbox.db.execute("create publication everything for all tables")
    outbox.subscribe()
    outbox.emit()
    outbox.deliver()
    assert outbox.admin.prune("0") == 1
