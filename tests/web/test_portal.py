"""The portal, as a customer's developer uses it."""

import re

import pytest
from aiohttp import web
from fastapi import FastAPI
from playwright.sync_api import expect

from outbox_relay import verify
from outbox_relay.web import portal_app
from tests.support.browser import fill, follow, needs_browser, open_page, press, says, shows, unfold
from tests.support.outbox import data_at, wait_until
from tests.support.web import serving

pytestmark = needs_browser("portal")
OUR_WORDS = re.compile(
    r"relay|\blane|tenant|subscription|operator|dead letter|circuit|OUTBOX_|handler|broker",
    re.I,
)


def in_their_words(page):
    """But for the request itself, which is shown as it is sent."""
    text = page.locator("body").text_content() + page.title()
    for request in page.locator(".payload").all_text_contents():
        text = text.replace(request, "")
    assert not OUR_WORDS.findall(text)


@pytest.mark.parametrize("mounted", [False, True])
def test_a_customer_adds_an_endpoint_and_recovers_from_an_outage(
    outbox, receiver, browser, mounted
):
    for name in ("invoice.paid", "invoice.void", "order.*"):
        outbox.admin.event_types.publish(name, description=f"About {name}", example={"id": 1})
    app, prefix = portal_app(outbox.admin), ""
    if mounted:
        inner, app, prefix = app, FastAPI(), "/settings/webhooks"
        app.mount(prefix, inner)
    broken = web.Response, {"status": 404, "text": "no such route"}
    receiver.respond = lambda request: broken[0](**broken[1]) if request.path == "/typo" else 200
    with serving(app) as url, open_page(browser) as page:
        page.on("load", lambda _: visited.append(page.url))
        visited = []
        page.goto(f"{url}{prefix}#token={outbox.tenant('acme').portal_token()}")
        follow(page, "Event types")
        page.get_by_text("Example").first.click()
        expect(page.get_by_text('"id": 1').first).to_be_visible()
        follow(page, "Endpoints")
        follow(page, "New endpoint")
        unfold(page)
        page.get_by_label("invoice.paid").check()
        fill(page, url="kafka://a:1", event_types="order.paid", max_attempts="1")
        press(page, "Create endpoint")
        expect(page.get_by_role("alert")).to_contain_text("must begin with https://")
        in_their_words(page)
        fill(page, url=f"{receiver.url}/typo")
        press(page, "Create endpoint")
        old_secret = page.locator(".secret code").inner_text()
        shows(page, "delayed")
        in_their_words(page)
        press(page, "Send a test event")
        says(page, "no such route")

        outbox.start()
        for number, kind in enumerate(("invoice.paid", "invoice.void", "order.paid")):
            outbox.emit({"n": number}, kind, tenant="acme")
        wait_until(lambda: outbox.count("outbox.dead") == 2)
        follow(page, "Deliveries")
        page.get_by_label("Status").select_option("failed")
        page.get_by_label("Endpoint").select_option(index=1)
        fill(page, type="invoice.*", since="1h")
        press(page, "Filter")
        expect(page.locator("tbody tr")).to_have_count(1)
        in_their_words(page)
        follow(page, "invoice.paid")
        for words in (f"POST {receiver.url}/typo", '"n": 0', "HTTP 404", "no such route"):
            shows(page, words)
        in_their_words(page)

        page.locator("main a.name").click()
        follow(page, "Edit")
        expect(page.get_by_label("invoice.paid")).to_be_checked()
        fill(page, url=f"{receiver.url}/mended")
        press(page, "Save")
        fill(page, since="10m")
        press(page, "Recover")
        shows(page, "sends again 2 deliveries")
        in_their_words(page)
        press(page, "Recover")
        wait_until(lambda: len(data_at(receiver, "/mended")) == 2)

        press(page, "Rotate the secret")
        shows(page, "Replace the signing secret")
        press(page, "Rotate the secret")
        new_secret = page.locator(".secret code").inner_text()
        follow(page, "All its deliveries")
        follow(page, "order.paid")
        press(page, "Resend")
        wait_until(lambda: len(data_at(receiver, "/mended")) == 3)
        for secret in (old_secret, new_secret):
            verify(receiver.requests[-1].body, receiver.requests[-1].headers, secret)
        assert all(seen.startswith(url + prefix) for seen in visited)
        assert "token" not in page.url


def test_a_link_replaces_the_session_and_revoking_ends_it(outbox, portal, browser):
    outbox.admin.event_types.publish("*")
    for tenant in ("acme", "globex"):
        outbox.tenant(tenant).subscriptions.add("http://a.test", name=f"of {tenant}")
    with open_page(browser, base_url=portal) as page:
        page.goto(f"/#token={outbox.tenant('acme').portal_token()}")
        shows(page, "of acme")
        form = page.context.new_page()
        form.goto("/subscriptions/new")
        fill(form, url="http://b.test")
        page.goto(f"/#token={outbox.tenant('globex').portal_token()}")
        shows(page, "of globex")
        press(form, "Create endpoint")
        shows(form, "of another account")
        expect(form.get_by_role("button", name="Send it again")).to_have_count(0)
        assert outbox.count("outbox.subscriptions") == 2

        page.goto("/#token=obx_not.a-token")
        shows(page, "This link has expired")
        page.goto("/subscriptions")
        shows(page, "You need a new link")
        page.goto(f"/#token={outbox.tenant('acme').portal_token()}")
        shows(page, "of acme")
        outbox.tenant("acme").revoke_portal_tokens()
        follow(page, "Deliveries")
        shows(page, "You need a new link")
        in_their_words(page)


def test_two_portals_on_one_host_keep_their_sessions_apart(outbox, portal, browser):
    outbox.admin.event_types.publish("*")
    with serving(portal_app(outbox.admin), "inner") as inner, open_page(browser) as page:
        for tenant, url in (("acme", portal), ("globex", inner)):
            outbox.tenant(tenant).subscriptions.add("http://a.test", name=f"of {tenant}")
            page.goto(f"{url}/#token={outbox.tenant(tenant).portal_token()}")
            shows(page, f"of {tenant}")
        press(page, "Sign out")
        shows(page, "You need a new link")
