import time
from collections import defaultdict
from email.utils import formatdate

import pytest
from aiohttp import web

from outbox_relay.relay.settling.policy import retry_delay
from outbox_relay.testing.postgres import free_port
from tests.support.outbox import Gate, data_of, hang, wait_until


def test_retries_end_in_a_dead_letter_with_their_history(outbox, receiver):
    receiver.respond = lambda _: web.Response(status=500, text="no")
    outbox.subscribe(max_attempts=3)
    event_id = outbox.emit()
    outbox.deliver()
    sent = [(r.headers["webhook-id"], r.headers["webhook-attempt"]) for r in receiver.requests]
    assert sent == [(str(event_id), attempt) for attempt in "123"]
    log = outbox.rows("select attempt, status, response from outbox.attempts order by 1")
    assert log == [(attempt, 500, "no") for attempt in (1, 2, 3)]
    delivery = outbox.rows("select status, attempts, last_error from outbox.deliveries")
    assert delivery == [("failed", 3, "HTTP 500 Internal Server Error")]


def test_client_errors_are_final_when_asked(outbox, receiver):
    receiver.respond = lambda request: request.json["data"]
    outbox.subscribe(retry_client_errors=False, max_attempts=2)
    outbox.emit_many([400, 404, 408, 425, 429, 500])
    outbox.deliver(failure_threshold=99)
    attempts = outbox.rows("select status, count(*) from outbox.attempts group by 1")
    assert dict(attempts) == {400: 1, 404: 1, 408: 2, 425: 2, 429: 2, 500: 2}


def test_retry_after_is_honoured_up_to_an_hour(outbox, receiver):
    waits = {
        "120": 120, formatdate(time.time() + 600, usegmt=True): 600, "31536000": 3600,
        "9" * 400: 3600, "-5": 0, "soon": 0, "Mon, 01 Jan 2001 00:00:00 GMT": 0,
    }  # fmt: skip

    def respond(request):
        first = request.headers["webhook-attempt"] == "1"
        return (
            web.Response(status=500, headers={"Retry-After": request.json["data"]})
            if first
            else 200
        )

    receiver.respond = respond
    outbox.subscribe()
    ids = outbox.emit_many(waits)
    outbox.start()
    wait_until(lambda: outbox.count("outbox.attempts") == len(waits) + 3)
    left = "coalesce(date_part('epoch', next_attempt_at - now()), 0)"
    found = dict(outbox.rows(f"select event_id, {left} from outbox.deliveries"))
    assert [found[event_id] for event_id in ids] == pytest.approx(list(waits.values()), abs=40)


def test_a_retry_waits_a_random_part_of_its_step_and_the_last_step_repeats():
    for attempt, step in ((1, 10), (2, 100), (5000, 100)):
        delays = [retry_delay([10, 100], attempt, asked_for=0) for _ in range(500)]
        assert 0 <= min(delays) < step * 0.2 < step * 0.8 < max(delays) <= step


def test_410_disables_and_the_delivery_waits(outbox, receiver):
    receiver.respond = lambda request: 410 if request.path == "/gone" else 200
    gone = outbox.subscribe("/gone", tenant="t", max_attempts=1)
    outbox.subscribe("/watch", tenant="t", event_types="outbox.*")
    outbox.emit("kept", tenant="t")
    outbox.start()
    notice = receiver.wait_for(2)[1].json
    assert (notice["type"], notice["tenant"]) == ("outbox.subscription.disabled", "t")
    assert notice["data"]["subscription_id"] == str(gone["id"])
    assert "410" in outbox.admin.subscriptions.show(gone["id"])["auto_disabled_reason"]
    receiver.respond = 200
    outbox.db.execute("update outbox.subscriptions set active = true")
    assert data_of(receiver.wait_for(3))[2] == "kept"
    kept = "consecutive_failures, auto_disabled_at, auto_disabled_reason"
    assert set(outbox.rows(f"select {kept} from outbox.subscriptions")) == {(0, None, None)}


def test_dead_letter_notices_go_only_to_those_who_name_them_and_cannot_loop(outbox, receiver):
    receiver.respond = 500
    outbox.subscribe("/all", max_attempts=1)
    outbox.subscribe("/watch", max_attempts=1, event_types="outbox.delivery.dead")
    event_id = outbox.emit("private")
    outbox.deliver()
    assert [request.path for request in receiver.requests] == ["/all", "/watch"]
    assert receiver.requests[1].json["data"]["event_id"] == str(event_id)
    assert b"private" not in receiver.requests[1].body
    assert outbox.count("outbox.events") == 2


@pytest.mark.parametrize(
    ("disable_after", "events", "failures"), [("0", 1, [4]), ("2s", 2, [6, 7])]
)
def test_a_subscription_that_only_fails_is_disabled_and_keeps_queueing(
    outbox, receiver, disable_after, events, failures
):
    receiver.respond = 500
    subscription = outbox.subscribe()
    outbox.emit_many(range(events))
    outbox.start(failure_threshold=4, disable_after=disable_after)
    wait_until(lambda: outbox.health(subscription) == "disabled")
    assert len(receiver.requests) in failures
    outbox.emit()
    wait_until(lambda: outbox.admin.subscriptions.show(subscription["id"])["pending"] == events + 1)


def fail_for_good(outbox, events, **settings):
    """Until they are dead letters, with no wait for a probe."""
    outbox.emit_many(["bad"] * events)

    def are_dead():
        outbox.db.execute("update outbox.subscriptions set probe_at = now() where probe_at > now()")
        return outbox.is_idle()

    with outbox.running(tick="20ms", failure_threshold=3, **settings):
        wait_until(are_dead)


def test_one_bad_event_is_no_outage(outbox, receiver):
    receiver.respond = 500
    subscription = outbox.subscribe(max_attempts=6)
    fail_for_good(outbox, 1, disable_after="1ms")
    assert (outbox.health(subscription), len(receiver.requests)) == ("circuit open", 6)


@pytest.mark.parametrize("bad_events", [1, 2])
def test_idle_time_is_not_failing_time(outbox, receiver, bad_events):
    receiver.respond = 500
    subscription = outbox.subscribe(max_attempts=4)
    fail_for_good(outbox, bad_events)
    times = ("failing_since", "outage_since", "outage_until", "probe_at")
    four_days_pass = ", ".join(f"{time} = {time} - interval '4 days'" for time in times)
    outbox.db.execute(f"update outbox.subscriptions set probes = 0, {four_days_pass}")
    receiver.respond = lambda request: 503 if request.headers["webhook-attempt"] == "1" else 200
    outbox.emit("good")
    outbox.deliver(failure_threshold=3)
    assert outbox.health(subscription) == "healthy"


def test_a_new_url_inherits_neither_an_outage_nor_a_dead_letter(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe("/old", name="s", retry_client_errors=False)
    outbox.emit()
    outbox.start(tick="1h")
    receiver.wait_for(1)
    outbox.db.execute("update outbox.subscriptions set consecutive_failures = 19, probe_at = now()")
    assert outbox.admin.subscriptions.update("s", url=receiver.url)["consecutive_failures"] == 0
    receiver.respond = 200
    gate.open(404)
    outbox.wait_until_idle()
    assert outbox.rows("select status from outbox.deliveries") == [("delivered",)]


@pytest.mark.parametrize(
    "change",
    [
        "update outbox.subscriptions set url = replace(url, 'old', 'new')",
        "update outbox.pending set lease = 1, lease_until = now()",
    ],
)
def test_an_answer_counts_only_for_the_version_and_lease_that_earned_it(outbox, receiver, change):
    receiver.respond = gate = Gate()
    subscription = outbox.subscribe("/old")
    outbox.emit()
    outbox.start(tick="1h")
    receiver.wait_for(1)
    outbox.db.execute(change)
    receiver.respond = 200
    gate.open(410)
    outbox.wait_until_idle()
    assert outbox.health(subscription) == "healthy"
    assert outbox.count("outbox.events") == 1


def test_a_long_outage_gets_only_probes_and_then_everything_in_order(outbox, receiver):
    receiver.respond = 503
    subscription = outbox.subscribe()
    outbox.emit_many(range(10_000), key=lambda n: n % 500)
    outbox.spawn()
    wait_until(lambda: outbox.health(subscription) == "circuit open")
    wait_until(lambda: outbox.value("select probes from outbox.subscriptions") == 1)
    wait_until(lambda: outbox.count("outbox.pending where lease is not null") == 0)
    before = len(receiver.requests)
    probe = receiver.wait_for(before + 1)[-1]
    receiver.respond = 200
    assert before < 60
    assert probe.received_at - receiver.requests[before - 1].received_at > 1
    assert probe.headers["webhook-attempt"] == "1"

    outbox.wait_until_idle(120)
    by_key = defaultdict(list)
    for number in data_of(receiver.requests[before + 1 :]):
        by_key[number % 500].append(number)
    assert by_key == {key: list(range(key, 10_000, 500)) for key in range(500)}
    assert outbox.health(subscription) == "healthy"


def test_a_short_outage_at_default_settings_kills_nothing(outbox, receiver):
    def respond(request):
        return 503 if request.received_at < receiver.requests[0].received_at + 2 else 200

    receiver.respond = respond
    subscription = outbox.subscribe()
    outbox.emit_many(range(50))
    outbox.spawn(retry_schedule=None)
    outbox.wait_until_idle()
    assert outbox.count("outbox.deliveries where status = 'delivered'") == 50
    assert outbox.health(subscription) == "healthy"


def test_bad_events_do_not_keep_good_ones_out(outbox, receiver):
    receiver.respond = lambda request: 500 if request.json["data"] == "bad" else 200
    outbox.subscribe(retry_schedule="1h")
    outbox.emit_many(["bad"] * 10)
    outbox.start()
    receiver.wait_for(10)
    outbox.emit_many(["good"] * 30)
    wait_until(lambda: outbox.count("outbox.deliveries where status = 'delivered'") == 30)


def test_bad_events_that_keep_opening_the_circuit_keep_their_schedule(outbox, receiver):
    receiver.respond = lambda request: 500 if request.json["data"] == "bad" else 200
    subscription = outbox.subscribe(retry_schedule="300d")
    outbox.emit_many(["bad"] * 3)
    outbox.start(failure_threshold=3)
    for failures in (3, 6):
        wait_until(lambda n=failures: outbox.count("outbox.attempts where status = 500") == n)
        assert outbox.health(subscription) == "circuit open"
        outbox.emit("good")
    wait_until(lambda: outbox.count("outbox.attempts where status = 200") == 2)
    waiting = "outbox.deliveries where attempts = 2 and next_attempt_at > now()"
    assert outbox.count(waiting) == 3


@pytest.mark.parametrize("how", ["probe", "resume", "retry"])
def test_waiting_retries_are_made_due(outbox, receiver, how):
    receiver.respond = 503
    subscription = outbox.subscribe(retry_schedule="300d")
    outbox.emit_many(range(3))
    outbox.start(failure_threshold=3)
    wait_until(lambda: outbox.health(subscription) == "circuit open")
    receiver.respond = 200
    if how == "probe":
        outbox.emit()
    else:
        getattr(outbox.admin.subscriptions, how)(subscription["id"])
    outbox.wait_until_idle()
    assert outbox.count("outbox.deliveries where status = 'delivered' and attempts = 2") == 3


def test_probes_back_off_to_one_a_minute_and_a_drain_sends_one_that_is_due(outbox, receiver):
    def drain_with_a_probe_due():
        outbox.db.execute("update outbox.subscriptions set probe_at = now(), probes = 5000")
        outbox.ok("run", "--drain", failure_threshold=1)

    receiver.respond = 503
    outbox.subscribe()
    outbox.emit_many(range(3))
    drain_with_a_probe_due()
    assert len(receiver.requests) == 1
    pause = "probe_at - (select max(finished_at) from outbox.attempt_log)"
    seconds = outbox.value(f"select date_part('epoch', {pause}) from outbox.subscriptions")
    assert seconds == pytest.approx(60, abs=5)
    receiver.respond = 200
    drain_with_a_probe_due()
    assert outbox.is_idle()


def test_a_bad_head_of_the_only_key_ends_as_a_dead_letter(outbox, receiver):
    receiver.respond = lambda request: 500 if request.json["data"] == "bad" else 200
    outbox.subscribe(max_attempts=4)
    outbox.emit_many(["bad", 1, 2], key=lambda _: "k")
    outbox.deliver(failure_threshold=3)
    assert data_of(receiver.requests) == ["bad"] * 4 + [1, 2]
    assert outbox.count("outbox.dead_letters") == 1


def test_a_success_right_after_many_failures_does_not_stall_the_subscription(outbox, receiver):
    """The failure stops the relay's sending, and Postgres hears only that the success ended it."""
    gates = {name: Gate() for name in ("holds up settling", "fails", "succeeds")}
    receiver.respond = lambda request: gates[request.json["data"]](request)
    outbox.subscribe()
    outbox.emit_many(gates, key=str)
    unsettled = outbox.start(failure_threshold=1)._supervisor._engine._outcomes
    receiver.wait_for(3)
    receiver.respond = 200
    with outbox.connect() as holder:
        holder.execute("select outbox.lock_lanes(exclusive => true)")
        gates["holds up settling"].open()
        outbox.wait_until_blocked()
        gates["fails"].open(500)
        wait_until(lambda: unsettled.count == 2)
        gates["succeeds"].open()
        wait_until(lambda: unsettled.count == 3)
    outbox.wait_until_idle()
    assert data_of(receiver.requests)[3:] == ["fails"]


def test_status_says_why_each_circuit_is_open(outbox, receiver):
    receiver.respond = lambda request: hang(request) if request.path == "/hangs" else 503
    outbox.subscribe(f"http://127.0.0.1:{free_port()}", name="refuses")
    outbox.subscribe("/hangs", name="hangs", timeout="50ms")
    outbox.subscribe(name="is-down")
    outbox.emit()
    with outbox.running(failure_threshold=1):
        wait_until(lambda: outbox.count("outbox.subscriptions where probe_at is not null") == 3)
        lines = outbox.ok("status").splitlines()
    for name, why in (("refuses", "connection refused"), ("hangs", "time-out"), ("is-down", "503")):
        assert [line for line in lines if name in line and why in line], lines
