"""What an operator does in the console when something is wrong, in a browser."""

from datetime import UTC, datetime

from aiohttp import web
from playwright.sync_api import expect

from outbox_relay import Relay
from outbox_relay.relay.maintenance import heartbeat
from tests.support.browser import fill, follow, needs_browser, press, says, shows
from tests.support.outbox import data_of, wait_until
from tests.web.test_forms import click_twice

pytestmark = needs_browser("incidents")


def bury(outbox, payloads, **labels):
    outbox.receiver.respond = 500
    outbox.emit_many(payloads, key=lambda payload: f"k{payload}", **labels)
    outbox.deliver(failure_threshold=1000)


def open_keys(outbox):
    return {letter["key"] for letter in outbox.admin.dead_letters.list(limit=1000)}


def test_ticks_follow_their_rows_through_back(outbox, page):
    outbox.subscribe(max_attempts=1)
    bury(outbox, range(3))
    follow(page, "Dead letters")
    expect(page.get_by_role("button", name="Discard selected")).to_be_disabled()
    box = page.get_by_role("row").filter(has_text="k2").get_by_role("checkbox")
    box.press("Enter")  # which ticks it, and sends nothing
    follow(page, "order.paid")
    shows(page, "Payload")
    bury(outbox, range(3, 6))
    page.go_back()
    shows(page, "k2")
    assert page.locator("tbody tr:has(:checked) .beside .sub").all_inner_texts() in ([], ["k2"])
    box.check()
    press(page, "Discard selected")
    shows(page, "Discard 1 dead letter?")
    shows(page, "order.paid (k2)")
    press(page, "Discard 1 dead letter")
    says(page, "Discarded 1 dead letter.")
    assert open_keys(outbox) == {"k0", "k1", "k3", "k4", "k5"}

    page.get_by_label("Select all on this page").check()
    press(page, "Replay selected")
    with outbox.connect() as slow:
        slow.execute("select outbox.lock_routing()")
        click_twice(page, "Replay 5 dead letters")
        outbox.wait_until_blocked()
    says(page, "Replayed 5 dead letters.")
    page.go_back()
    shows(page, "nothing to replay")


def test_all_means_those_that_were_counted_under_the_filter_as_typed(outbox, page):
    outbox.subscribe(name="a", event_types="a", max_attempts=1)
    outbox.subscribe(name="b", event_types="b", max_attempts=1)
    bury(outbox, [1, 2], type="a")
    bury(outbox, [3], type="b")
    follow(page, "Dead letters")
    fill(page, subscription="nobody")
    press(page, "Discard all")
    expect(page.get_by_role("alert")).to_contain_text("No subscription has the name")
    today = f"{datetime.now(UTC):%Y-%m-%d}"
    fill(page, subscription="", since="2020-01-01", until=today, error_code="webhook_http_error")
    press(page, "Filter")
    shows(page, "3 in all")
    fill(page, subscription="a")
    press(page, "Discard all")
    shows(page, "Discard 2 dead letters?")
    shows(page, "subscription a, error code webhook_http_error, since 2020-01-01 00:00:00 UTC")
    bury(outbox, [4, 5], type="a")
    press(page, "Discard 2 dead letters")
    says(page, "Discarded 2 dead letters.")
    expect(page.get_by_label("Subscription")).to_have_value("a")
    assert open_keys(outbox) == {"k3", "k4", "k5"}

    outbox.db.execute(
        "update outbox.dead set error_code = 'FILTER_UNREADABLE_PAYLOAD' where id = 3"
    )
    page.goto("/dead-letters")
    press(page, "Replay all")
    press(page, "Replay 3 dead letters")
    says(page, "Replayed 2 dead letters, and left 1. One with the code FILTER_UNREADABLE_PAYLOAD")


def test_pages_show_the_true_state_as_it_changes(outbox, receiver, page):
    outbox.subscribe(name="s")
    outbox.subscribe("handler:absent", name="h")
    outbox.emit_many([1, 2])
    page.goto("/subscriptions/s")
    shows(page, "No relay is running")
    shows(page, "0 + 2 unrouted")
    overview = page.context.new_page()
    overview.goto("/?span=1h")

    receiver.respond = lambda _: web.Response(status=503, text="back soon")
    outbox.start(failure_threshold=2, retry_schedule="1h")
    for words in ("circuit open", "The last error: HTTP 503", "No running relay has the handler"):
        shows(overview, words)
    assert "the last: HTTP 503" in outbox.ok("status")
    follow(overview, "See what is failing")
    expect(overview.locator("tbody .badge")).to_have_text(["retrying"] * 2)
    overview.close()
    shows(page, "back soon")

    link = page.locator("#live a:visible").first.element_handle()
    link.focus()
    receiver.respond = 410
    outbox.admin.subscriptions.retry("s")
    expect(page.get_by_role("heading", level=1)).to_contain_text("disabled")
    assert link.evaluate("link => link === document.activeElement")
    receiver.respond = 200
    press(page, "Resume")
    wait_until(lambda: outbox.count("outbox.deliveries where status = 'delivered'") == 2)


def test_the_overview_gives_the_rate_that_a_relay_has_measured(outbox, page, monkeypatch):
    seconds = 0
    monkeypatch.setattr(heartbeat, "monotonic", lambda: seconds)
    monkeypatch.setattr(heartbeat, "_SECONDS", 0.05)
    outbox.subscribe()
    outbox.start()
    outbox.emit_many(range(100))
    outbox.wait_until_idle()
    seconds = 5
    wait_until(lambda: outbox.count("outbox.relays where delivered_per_second = 20"))
    page.reload()
    expect(page.locator(".tiles .card", has_text="Delivered").locator("b")).to_have_text("20.0/s")


def test_a_phone_shows_what_is_needed_to_judge_a_dead_letter(outbox, page):
    outbox.subscribe(name="shop", max_attempts=1)
    bury(outbox, [7])
    outbox.db.execute("update outbox.dead set created_at = now() - interval '47 hours'")
    page.set_viewport_size({"width": 360, "height": 800})
    follow(page, "Dead letters")
    row = page.locator("tbody tr")
    for words in ("shop", "k7", "HTTP 500", "1d 23h ago"):
        expect(row.get_by_text(words)).to_be_in_viewport(ratio=1)
    box = row.get_by_role("checkbox").bounding_box()
    assert min(box["width"], box["height"]) >= 24


def test_an_update_keeps_scroll_focus_and_selection(outbox, page):
    outbox.subscribe(name="s")
    page.goto(f"/events/{outbox.emit(['Zürich', *range(500)])}")
    payload = page.locator(".payload")
    expect(payload).to_contain_text('"Zürich"')
    payload.focus()
    payload.evaluate("p => { p.scrollTop = 900; getSelection().selectAllChildren(p) }")
    outbox.deliver()
    shows(page, "HTTP 200")
    state = "p => [p.scrollTop, p === document.activeElement, String(getSelection()).length > 999]"
    assert payload.evaluate(state) == [900, True, True]


def test_replay_is_marked_and_a_removed_subscription_keeps_its_history(outbox, receiver, page):
    relay, runs = Relay(), []

    @relay.handler("h", types=["order.*"], transactional=False)
    async def handle(event):
        runs.append(event.id)

    outbox.subscribe(name="s")
    outbox.start(relay)
    event_id = outbox.emit(1)
    wait_until(lambda: outbox.count("outbox.attempt_log") == 2)
    follow(page, "Events")
    fill(page, text="order.paid", subscription="s", since="1h", until="2999-01-01")
    page.get_by_label("Status").select_option("delivered")
    press(page, "Filter")
    follow(page, "order.paid")
    press(page, "Replay")
    expect(page.locator(".timeline").first.locator("li strong")).to_have_text(
        ["HTTP 200", "Replayed", "HTTP 200"]
    )
    follow(page, "Replay")
    shows(page, "its effects will happen twice")
    press(page, "Send it again")
    wait_until(lambda: len(set(runs)) == 2)
    follow(page, "Request")
    shows(page, f"webhook-id: {event_id}")
    assert data_of(receiver.requests) == [1, 1]

    outbox.admin.subscriptions.remove("s")
    page.goto(f"/events/{event_id}")
    shows(page, "s removed delivered")


def test_subscriptions_are_filtered_and_paged_both_ways(outbox, page):
    outbox.db.execute(
        "insert into outbox.subscriptions (url, name, tenant, active) select 'http://a.test', "
        "'shop-' || n, 't' || mod(n, 2), n <> 7 from generate_series(1, 120) n"
    )
    follow(page, "Subscriptions")
    for link, first in (("Next", 51), ("Next", 101), ("Previous", 51), ("First", 1)):
        follow(page, f"{link} page")
        expect(page.locator("a.name").first).to_have_text(f"shop-{first}")
    fill(page, search="SHOP-7", tenant="t1")
    press(page, "Filter")
    shows(page, "6 in all")
    page.get_by_label("Health").select_option("paused")
    press(page, "Filter")
    expect(page.locator("a.name")).to_have_text(["shop-7"])
