"""The console's forms, in a browser."""

import hmac
from datetime import timedelta

import pytest
import trustme
from aiohttp import web
from playwright.sync_api import expect

from outbox_relay import verify
from outbox_relay.subscriptions.model import FIELDS
from outbox_relay.web.pages.subscription_form import KINDS
from tests.support.browser import fill, follow, needs_browser, press, says, shows, unfold
from tests.support.outbox import Gate, wait_until
from tests.support.tls import TlsReceiver, client_fields

pytestmark = needs_browser("forms")
MARKUP = "<img src=x onerror=alert(1)></pre><b id=injected>"


def wrong_field(page):
    return page.locator("[aria-invalid]").get_attribute("name")


def click_twice(page, name):
    """Returns once the form has been sent twice. The caller keeps the first from being answered."""
    click = "button => { button.click(); setTimeout(() => button.click(), 300) }"
    with page.expect_request(lambda request: request.method == "POST") as first:
        page.get_by_role("button", name=name).evaluate(click)
    page.wait_for_event("request", lambda request: request is not first.value)


def test_errors_stand_beside_their_fields_in_the_forms_words(outbox, receiver, page):
    outbox.subscribe(name="taken")
    page.goto("/subscriptions/new")
    unfold(page)
    fill(page, url=receiver.url, description="typed once", secret="my own")
    bad_ca = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----"
    for name, typed, words in (
        ("name", "taken", "already exists"),
        ("max_attempts", "0", "“Attempts” must be 1 or more"),
        ("timeout", "soon", "'soon' is not a duration"),
        ("filter", "{", "This must be JSON"),
        ("ca_pem", bad_ca, "no readable PEM certificate"),
        ("headers", "no colon", "Name: value"),
        ("transform", "data.[", "not a JMESPath expression"),
    ):
        fill(page, **{name: typed})
        press(page, "Create subscription")
        expect(page.get_by_role("alert")).to_contain_text(words)
        assert wrong_field(page) == name
        expect(page.locator(f'[name="{name}"]')).to_have_value(typed)
        fill(page, **{name: ""})
    fill(page, name="s", retry_schedule="5s 1m 1h", timeout="90m")
    page.get_by_label("Body signature").select_option("hex")
    press(page, "Create subscription")
    typed, standard = page.locator(".secret code").all_inner_texts()
    stored = outbox.admin.subscriptions.show("s")
    assert stored["description"] == "typed once"
    assert stored["retry_schedule"] == [timedelta(seconds=s) for s in (5, 60, 3600)]
    page.reload()
    expect(page.locator(".secret")).to_have_count(0)

    press(page, "Send a test event")
    says(page, "delivered: HTTP 200")
    (request,) = receiver.requests
    verify(request.body, request.headers, standard)
    digest = hmac.digest(typed.encode(), request.body, "sha256").hex()
    assert request.headers["X-Webhook-Signature"] == digest
    follow(page, "Edit")
    expect(page.get_by_label("Time-out")).to_have_value("1h30m")


def test_each_kind_has_its_own_fields_and_together_they_are_all(outbox, page):
    offered = {}
    page.goto("/subscriptions/new")
    for kind, (label, example) in KINDS.items():
        follow(page, label)
        shows(page, example)
        names = page.eval_on_selector_all("main [name]", "all => all.map(field => field.name)")
        offered[kind] = {name.partition(".")[0] for name in names} - {"csrf", "once"}
    assert set().union(*offered.values()) == FIELDS.keys()
    assert not offered["handler"] & {"topic", "headers", "envelope", "ca_pem"}
    assert ("topic" in offered["sqs"], "topic" in offered["webhook"]) == (True, False)

    follow(page, "Kafka")
    fill(page, url="kafka://127.0.0.1:1", topic="orders")
    fill(page, options="linger.ms = 5\nsasl.password=hush\nclient.id=a\n")
    press(page, "Create subscription")
    follow(page, "Edit")
    page.get_by_label("Remove client.id").check()
    press(page, "Save")
    shows(page, "linger.ms, sasl.password")
    assert "hush" not in page.content()
    assert "client.id" not in page.content()


def test_headers_are_rows_and_a_urls_password_stays(outbox, receiver, page):
    url = receiver.url.replace("//", "//me:hush@")
    headers = {"Keep": "hush1", "Swap": "hush2", "Drop": "hush3"}
    outbox.subscribe(f"{url}/old", name="s", headers=headers)
    page.goto("/subscriptions/s/edit")
    assert "hush" not in page.content()
    fill(page, url=page.get_by_label("URL", exact=True).input_value().replace("/old", "/new"))
    fill(page, **{"headers.value.Swap": "other", "headers": "Added: yes"})
    page.get_by_label("Remove Drop").check()
    press(page, "Save")
    press(page, "Send a test event")
    says(page, "delivered")
    (request,) = receiver.requests
    sent = [request.headers.get(n) for n in ("Keep", "Swap", "Drop", "Added", "Authorization")]
    assert (request.path, sent) == ("/new", ["hush1", "other", None, "yes", "Basic bWU6aHVzaA=="])

    follow(page, "Edit")
    for name in ("Keep", "Swap", "Added"):
        page.get_by_label(f"Remove {name}").check()
    press(page, "Save")
    says(page, "Saved.")
    assert outbox.admin.subscriptions.show("s")["header_names"] == []


def test_a_second_tab_keeps_the_others_change_and_shows_a_conflict(outbox, page):
    outbox.subscribe(name="s", filter={"city": "Zürich"})
    other = page.context.new_page()
    for tab in (page, other):
        tab.goto("/subscriptions/s/edit")
    fill(other, max_attempts="3", rate_limit="9")
    press(other, "Save")
    says(other, "Saved.")
    fill(page, description="mine", rate_limit="2.5")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("Requests a second is now '9'")
    assert outbox.admin.subscriptions.show("s")["description"] is None
    press(page, "Save")
    shows(page, '{"city": "Zürich"}')
    saved = outbox.admin.subscriptions.show("s")
    assert (saved["max_attempts"], saved["rate_limit"], saved["description"]) == (3, 2.5, "mine")


def test_a_backfill_from_0_can_be_repeated(outbox, receiver, page):
    outbox.emit(1, type="other")
    outbox.subscribe(name="s", event_types="order.*", starting_seq=0)
    outbox.start()
    outbox.wait_until_idle()
    page.goto("/subscriptions/s/edit")
    fill(page, event_types="other", starting_seq="0")
    press(page, "Save")
    says(page, "being queued")
    assert receiver.wait_for(1)[0].json["type"] == "other"


def test_a_double_click_acts_once_and_still_shows_its_answer(outbox, receiver, page):
    page.goto("/subscriptions/new")
    fill(page, url=receiver.url)
    with outbox.connect() as slow:
        slow.execute("lock table outbox.subscriptions in share mode")
        click_twice(page, "Create subscription")
    secret = page.locator(".secret code").inner_text()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    press(page, "Copy")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == secret
    assert outbox.count("outbox.subscriptions") == 1

    receiver.respond = gate = Gate()
    click_twice(page, "Send a test event")
    gate.open()
    says(page, "delivered")
    (request,) = receiver.requests
    verify(request.body, request.headers, secret)


def test_mtls_and_a_pin_entered_in_the_form(outbox, page, tmp_path):
    ca = trustme.CA()
    with TlsReceiver(client_ca=ca) as server:
        page.goto("/subscriptions/new")
        unfold(page)
        fill(page, url=server.url, ca_pem=server.ca_pem, pinned_cert_sha256="AB:" * 31 + "AB")
        fill(page, **client_fields(ca, tmp_path / "client.key"))
        press(page, "Create subscription")
        press(page, "Send a test event")
        says(page, "cert_pin_mismatch")
        follow(page, "Edit")
        fill(page, pinned_cert_sha256=server.pin.upper())
        press(page, "Save")
        press(page, "Send a test event")
        says(page, "delivered: HTTP 200")


def test_every_button_of_a_subscription(outbox, receiver, page):
    outbox.subscribe(name="s")
    outbox.emit_many([1, 2])
    outbox.route()
    page.goto("/subscriptions/s")
    for button, words in (("Retry now", "due now"), ("Pause", "Paused"), ("Resume", "Resumed")):
        press(page, button)
        says(page, words)
    page.get_by_label("The old secret stays valid for").select_option("1 hour")
    press(page, "Rotate the secret")
    shows(page, "For 1h, requests are signed with the old one too")
    press(page, "Rotate the secret")
    says(page, "whsec_")
    shows(page, "An old secret also signs until")

    fill(page, since="yesterday")
    press(page, "Recover")
    expect(page.get_by_role("alert")).to_contain_text("'yesterday' is not a time")
    follow(page, "Subscriptions")
    for verb in ("Pause", "Resume", "Pause"):
        follow(page, f"{verb} all")
        press(page, f"{verb} all")
        says(page, f"{verb}d 1 subscription.")
    follow(page, "s")
    follow(page, "Skip the backlog")
    shows(page, "discards its 2 pending deliveries")
    press(page, "Skip and resume")
    says(page, "Skipped")

    follow(page, "Remove the subscription")
    shows(page, "Remove “s”?")
    outbox.emit()
    press(page, "Remove")
    shows(page, "nothing was done")
    shows(page, "discards 1 pending delivery and 0 dead letters")
    press(page, "Remove")
    says(page, "Removed “s”.")
    assert (outbox.count("outbox.subscriptions"), receiver.requests) == (0, [])


def test_the_catalogue(outbox, page):
    follow(page, "Event types")
    follow(page, "Publish a type")
    fill(page, name="order.*", description="Orders.", example='{"city": "Zürich"}', schema="[]")
    press(page, "Publish")
    assert wrong_field(page) == "schema"
    fill(page, schema='{"type": "object"}')
    press(page, "Publish")
    page.get_by_text("Example", exact=True).click()
    expect(page.get_by_text('"city": "Zürich"')).to_be_visible()
    follow(page, "Edit")
    fill(page, description="")
    press(page, "Publish")
    says(page, "Published order.*.")
    (found,) = outbox.admin.event_types.list()
    assert (found["description"], found["schema"]) == (None, {"type": "object"})

    outbox.tenant("acme").subscriptions.add("http://a.test", name="theirs")
    follow(page, "Unpublish")
    shows(page, "theirs of acme")
    assert outbox.admin.event_types.list()
    press(page, "Unpublish")
    shows(page, "No event types yet")


@pytest.mark.parametrize("width", [360, 1280])
def test_every_page_keeps_markup_as_text_and_hides_nothing(outbox, receiver, page, width):
    receiver.respond = lambda _: web.Response(status=500, reason=MARKUP, text=MARKUP)
    url = f'{receiver.url}/"><b/id=injected>'
    added = outbox.subscribe(url, name=MARKUP, tenant=MARKUP, filter=[MARKUP], max_attempts=1)
    outbox.admin.event_types.publish("a", description=MARKUP, example=[MARKUP])
    event_id = outbox.emit([MARKUP], key=MARKUP, tenant=MARKUP, metadata={MARKUP: MARKUP})
    outbox.db.execute(f"update outbox.events set traceparent = '00-{'a' * 32}-{'b' * 16}-01'")
    outbox.deliver()
    wait_until(lambda: outbox.count("outbox.dead"))
    page.set_viewport_size({"width": width, "height": 800})
    mine = f"/subscriptions/{added['id']}"
    paths = [
        "/",
        "/subscriptions",
        mine,
        f"{mine}/edit",
        f"{mine}/remove",
        "/events",
        "/event-types",
    ]
    paths += ["/deliveries", f"/deliveries/{event_id}/{added['id']}", "/dead-letters/discard?all=1"]
    for path in (*paths, "/dead-letters", f"/events/{event_id}"):
        page.goto(path)
        shows(page, MARKUP)
        expect(page.locator("#injected, main img, td:not(:visible)")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    trace = page.get_by_role("link", name="a" * 32)
    expect(trace).to_have_attribute("href", f"http://jaeger.test/trace/{'a' * 32}")
