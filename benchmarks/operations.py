"""What operators wait for, with a million events kept."""

import time
import urllib.request
from contextlib import suppress

from benchmarks.rig import KEY, peak_megabytes, wait_until
from outbox_relay.testing.postgres import free_port

HISTORY = """
delete from outbox.unrouted; delete from outbox.backfills;
select setval('outbox.routed_mark', max(seq)) from outbox.events;
insert into outbox.attempt_log
    (event_seq, finished_at, subscription, attempt, seconds, status, error_code)
select seq, e.created_at, number, 1, 0.01, 200,
       case when mod(seq, 10) = 0 then 'WEBHOOK_HTTP_ERROR' end
from outbox.events e join outbox.subscriptions s
    on coalesce(s.tenant, '') = coalesce(e.tenant, '') collate "default" order by seq;
insert into outbox.dead (event_seq, subscription, attempts, error_code, error)
select event_seq, subscription, 1, error_code, 'HTTP 404' from outbox.attempt_log
where error_code is not null;
analyze
"""


def keep(rig, count):
    """Finished events, a tenth of them dead letters. Written directly, to save minutes."""
    rig.subscribe(name="main")
    rig.fill(count := rig.scaled(count), key="'order-' || n / 3")
    rig.db.execute(HISTORY)
    return count


def timed(work):
    started = time.perf_counter()
    result = work()
    return result, time.perf_counter() - started


def lookups(rig):
    """With a million events kept, and then with all of them pending for a second subscription."""
    keep(rig, 1_000_000)
    port, metrics_port = free_port(), free_port()
    env = {"OUTBOX_DATABASE_URL": rig.url, "OUTBOX_ENCRYPTION_KEY": KEY, "OUTBOX_ADMIN_TOKEN": "t"}

    def command(*arguments):
        with rig.process("outbox_relay", *arguments, **env) as process:
            status, seconds = timed(process.wait)
        assert status == 0
        return seconds * 1000

    def page(path, port=port):
        url = f"http://127.0.0.1:{port}{path}"
        request = urllib.request.Request(url, headers={"Authorization": "Bearer t"})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(ConnectionError, urllib.error.URLError):
            return timed(lambda: direct.open(request).read())[1] * 1000

    with rig.process("outbox_relay", "console", "--address", f"127.0.0.1:{port}", **env):
        wait_until(lambda: page("/"))
        result = {
            "status ms": command("status"),
            "event ms": command("event", "order-2"),
            "dlq list ms": command("dlq", "list"),
        }
        rig.subscribe(starting_seq=0, active=False)
        with rig.relay(OUTBOX_METRICS_ADDRESS=f"127.0.0.1:{metrics_port}"):
            wait_until(lambda: not rig.value("select count(*) from outbox.backfills"))
            result["first scrape, all pending ms"] = page("/metrics", metrics_port)
            result["next scrape ms"] = page("/metrics", metrics_port)
        result["overview, all pending ms"] = page("/")
    return result


def bulk(rig):
    """Events a second."""
    count = keep(rig, 300_000)
    env = {"OUTBOX_DATABASE_URL": rig.url}
    rig.admin.subscriptions.pause("main")
    letters = rig.value("select count(*) from outbox.dead")
    result = {"dlq replay": letters / timed(lambda: rig.admin.dead_letters.replay(all=True))[1]}
    with rig.process("outbox_relay", "replay", "--all", **env) as process:
        started, megabytes = time.perf_counter(), 0
        while process.poll() is None:
            with suppress(OSError, IndexError):
                megabytes = peak_megabytes(process.pid)
            time.sleep(0.05)
        result |= {"replay": count / (time.perf_counter() - started), "replay MB": megabytes}
    rig.subscribe(starting_seq=0, active=False)
    with rig.relay():
        wait_until(lambda: rig.value("select count(*) from outbox.live_relays"))
        _, seconds = timed(
            lambda: wait_until(lambda: not rig.value("select count(*) from outbox.backfills"))
        )
    result["backfill"] = count / seconds
    rig.db.execute("truncate outbox.pending")
    pruned, seconds = timed(lambda: rig.admin.prune("0"))
    return result | {"prune": pruned / seconds}
