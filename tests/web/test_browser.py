import pytest
from aiohttp import web
from playwright.sync_api import expect

from outbox_relay import verify
from tests.support.browser import CHROMIUM, open_page

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=20_000)
MARKUP = "<img src=x onerror=alert(1)></pre><b id=injected>"


@pytest.fixture
def page(console):
    with open_page(base_url=console) as page:
        complaints = []
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda m: "Security Policy" in m.text and complaints.append(m.text))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto("/subscriptions")
        for token in ("wrong", "the-token"):
            page.get_by_label("Admin token").fill(token)
            press(page, "Sign in")
        expect(page.get_by_role("heading", name="Subscriptions")).to_be_visible()
        yield page
        assert complaints == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_create_a_subscription_watch_it_fail_and_replay(outbox, receiver, page):
    receiver.respond = lambda _: web.Response(status=500, text="ledger is locked")
    outbox.start()
    page.get_by_role("link", name="New subscription").click()
    page.get_by_label("URL").fill("not a url")
    page.get_by_label("Name").fill("billing")
    press(page, "Create subscription")
    expect(page.get_by_role("alert")).to_contain_text("url must be")
    page.get_by_label("URL").fill(receiver.url)
    page.get_by_label("Attempts").fill("1")
    press(page, "Create subscription")
    secret = page.locator("#secret").inner_text()
    page.reload()
    expect(page.locator("#secret")).to_have_count(0)

    page.get_by_role("link", name="Overview").click()
    outbox.emit({"id": 42})
    expect(page.get_by_role("heading", name="Needs attention")).to_be_visible()  # with no reload
    page.get_by_role("link", name="Inspect and replay").click()
    receiver.respond = 200
    page.get_by_label("Select all on this page").check()
    press(page, "Replay selected")
    expect(page.get_by_role("status")).to_have_text("Replayed 1 dead letter.")
    verify(receiver.wait_for(2)[1].body, receiver.requests[1].headers, secret)

    page.get_by_role("link", name="Events").click()
    page.get_by_label("Search").fill("order.paid")
    press(page, "Search")
    page.get_by_role("link", name="order.paid").click()
    expect(page.locator(".timeline li")).to_contain_text(["ledger is locked", "HTTP 200"])


def test_edit_pause_test_rotate_and_remove(outbox, receiver, page):
    url = receiver.url.replace("//", "//me:hush@")
    before = outbox.subscribe(
        url, name="s", headers={"A": "hush"}, timeout="90s", filter={"a": "é"}
    )
    page.goto("/subscriptions/s/edit")
    assert "hush" not in page.content()
    page.get_by_label("Requests a second").fill("2.5")
    press(page, "Save")
    expect(page.get_by_role("status")).to_have_text("Saved.")
    after = outbox.admin.subscriptions.show("s")
    assert {name for name in after if after[name] != before[name]} == {"rate_limit"}

    for button, says in (
        ("Retry now", "due now"), ("Pause", "Paused"), ("Resume", "Resumed"),
        ("Send a test event", "delivered: HTTP 200"), ("Rotate the secret", "whsec_"),
        ("Remove the subscription", "removed"),
    ):  # fmt: skip
        press(page, button)
        expect(page.get_by_role("status")).to_contain_text(says)
    assert (receiver.requests[0].headers["A"], outbox.count("outbox.subscriptions")) == ("hush", 0)
    press(page, "Sign out")
    expect(page.get_by_label("Admin token")).to_be_visible()


def test_markup_stays_text_on_every_page(outbox, receiver, page):
    receiver.respond = lambda _: web.Response(status=500, reason=MARKUP, text=MARKUP)
    url = f'{receiver.url}/"><b/id=injected>'
    added = outbox.subscribe(url, name=MARKUP, tenant=MARKUP, filter=[MARKUP], max_attempts=1)
    event_id = outbox.emit([MARKUP], key=MARKUP, tenant=MARKUP)
    outbox.db.execute(f"update outbox.events set traceparent = '00-{'a' * 32}-{'b' * 16}-01'")
    outbox.deliver()
    mine = f"/subscriptions/{added['id']}"
    for path in (
        "/",
        "/subscriptions",
        mine,
        f"{mine}/edit",
        "/events",
        "/dead-letters",
        f"/events/{event_id}",
    ):
        page.goto(path)
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("#injected, main img")).to_have_count(0)
    expect(page.locator(".payload")).to_contain_text(MARKUP)
    expect(page.get_by_role("link", name="a" * 32)).to_have_attribute(
        "href", f"http://jaeger.test/trace/{'a' * 32}"
    )


def test_a_brokers_options_are_kept_by_an_edit_and_metadata_is_text(outbox, page):
    page.get_by_role("link", name="New subscription").click()
    page.get_by_label("URL").fill("kafka://127.0.0.1:1")
    page.get_by_text("Broker", exact=True).click()
    page.get_by_label("Topic").fill("orders")
    page.get_by_label("Client options").fill("linger.ms = 5\nsasl.password=hush\n")
    press(page, "Create subscription")
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Name").fill("orders")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("linger.ms, sasl.password")).to_be_visible()
    assert "hush" not in page.content()
    page.goto(f"/events/{outbox.emit(metadata={MARKUP: MARKUP})}")
    expect(page.get_by_text(MARKUP)).to_have_count(2)
