"""Signing in and out, proxies, and a database that is away, in a browser."""

import ssl
from contextlib import closing

import aiohttp
import httpx
import trustme
from aiohttp import web
from playwright.sync_api import expect

from outbox_relay.testing import RecordingReceiver
from outbox_relay.web import console_app
from tests.support.browser import fill, follow, needs_browser, open_page, press, says, shows
from tests.support.outbox import wait_until
from tests.support.web import serving

pytestmark = needs_browser("sessions")


def sign_in(page, token="the-token"):
    page.get_by_label("Admin token").fill(token)
    press(page, "Sign in")


def test_signing_out_ends_the_session_on_every_process(outbox, page):
    cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
    page.goto("/sign-in")
    shows(page, "Overview")
    with (
        serving(console_app(outbox.admin, "the-token")) as second,
        serving(console_app(outbox.admin, "a new token")) as third,
    ):
        assert [httpx.get(url, cookies=cookies).status_code for url in (second, third)] == [
            200,
            401,
        ]
        press(page, "Sign out")
        expect(page.get_by_label("Admin token")).to_be_visible()
        assert httpx.get(second, cookies=cookies).status_code == 401
    page.goto("/events?text=a")
    sign_in(page, "wrong")
    shows(page, "That is not the token")
    sign_in(page)
    expect(page.get_by_label("Search")).to_have_value("a")


def test_what_was_typed_outlives_an_ended_session(outbox, page):
    form = page.context.new_page()
    form.goto("/subscriptions/new?kind=handler")
    fill(form, url="handler:h", description="two\nlines")
    outbox.db.execute("delete from outbox.passes")
    expect(page.get_by_role("alert")).to_contain_text("Your session has ended")
    press(form, "Create subscription")
    sign_in(form, "wrong")
    shows(form, "What you entered is kept")
    sign_in(form)
    press(form, "Send it again")
    says(form, "Created.")
    assert outbox.value("select description from outbox.subscriptions") == "two\nlines"


def test_a_database_that_hangs_or_stops_is_said_in_words(own_server, browser, monkeypatch):
    monkeypatch.setattr("outbox_relay.web.connections._READ_SECONDS", 2)
    outbox = own_server
    with serving(console_app(outbox.admin, "t")) as url, open_page(browser, base_url=url) as page:
        page.goto("/#token=t")
        shows(page, "Overview")
        form, warning = page.context.new_page(), page.get_by_role("alert")
        form.goto("/subscriptions/new")
        fill(form, url="handler:h")
        with closing(outbox.connect()) as blocker:
            blocker.execute("lock table outbox.tallies")
            expect(warning).to_contain_text("not being updated, and shows how things stood at 20")
            wait_until(lambda: not outbox.count("pg_locks where not granted"))
        expect(warning).to_be_hidden()

        outbox.server.stop()
        press(form, "Create subscription")
        shows(form, "The database failed")
        expect(warning).to_contain_text("The database failed")
        outbox.server.start()
        press(form, "Send it again")
        says(form, "Created.")
        expect(warning).to_be_hidden()


class StrippingProxy(RecordingReceiver):
    """Ends TLS, takes /ops/outbox off the path, and tells the server behind it nothing."""

    def __init__(self, behind):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
        super().__init__(tls=context)
        self._behind = behind

    async def _record(self, request):
        if not request.raw_path.startswith("/ops/outbox/"):
            return web.Response(status=404, text="outside the prefix")
        async with aiohttp.request(
            request.method,
            self._behind + request.raw_path.removeprefix("/ops/outbox"),
            headers={name: v for name, v in request.headers.items() if name != "Host"},
            data=await request.read(),
            allow_redirects=False,
        ) as answer:
            return web.Response(
                status=answer.status, headers=answer.headers, body=await answer.read()
            )


def test_behind_a_tls_proxy_and_under_a_prefix(outbox, console, browser):
    with (
        StrippingProxy(console) as proxy,
        serving(console_app(outbox.admin, "the-token"), "a/b/") as own,
    ):
        for name, base in (("proxied", f"{proxy.url}/ops/outbox"), ("mounted", own)):
            with open_page(browser, ignore_https_errors=True) as page:
                failed = []
                page.on(
                    "response", lambda r, failed=failed: r.status == 404 and failed.append(r.url)
                )
                page.goto(f"{base}/subscriptions/new")
                sign_in(page)
                fill(page, url="http://a.test", name=name)
                press(page, "Create subscription")
                press(page, "Pause")
                says(page, "Paused")
                for section in ("Events", "Deliveries", "Dead letters", "Event types", "Overview"):
                    follow(page, section)
                    expect(page.get_by_role("heading", level=1)).to_have_text(section)
                (cookie,) = page.context.cookies()
                assert cookie["path"] == httpx.URL(base).path
                assert (cookie["secure"], failed) == (name == "proxied", [])
                press(page, "Sign out")
                expect(page.get_by_label("Admin token")).to_be_visible()
