import httpx
import pytest

from outbox_relay import Admin
from outbox_relay.web import console_app, portal_app
from tests.support.browser import open_browser, open_page, shows
from tests.support.web import TOKEN, serving


@pytest.fixture
def console(outbox):
    """The address of a console whose token is "the-token"."""
    admin = Admin(**outbox.settings, trace_url="http://jaeger.test/trace/{trace_id}")
    with serving(console_app(admin, "the-token")) as url:
        yield url


@pytest.fixture
def portal(outbox):
    with serving(portal_app(outbox.admin)) as url:
        yield url


@pytest.fixture
def api(console):
    with httpx.Client(base_url=console, headers=TOKEN, timeout=30) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture
def page(browser, console):
    """Signed in to the console."""
    with open_page(browser, base_url=console) as opened:
        opened.goto("/#token=the-token")
        shows(opened, "Overview")
        yield opened
