import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


expect.set_options(timeout=20_000)


def needs_browser(group):
    """A module's tests run together, so that they share one browser."""
    missing = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
    return [missing, pytest.mark.slow, pytest.mark.xdist_group(group)]


@contextmanager
def open_browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@contextmanager
def open_page(browser, **options):
    """It fails on an error in a script, or a breach of the content security policy."""
    with browser.new_context(**options) as context:
        page, complaints = context.new_page(), []
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda m: "Security Policy" in m.text and complaints.append(m.text))
        yield page
        assert complaints == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def fill(page, **by_name):
    for name, text in by_name.items():
        page.locator(f'[name="{name}"]').fill(text)


def says(page, text):
    expect(page.get_by_role("status")).to_contain_text(text)


def shows(page, text):
    expect(page.locator("main")).to_contain_text(text)


def unfold(page):
    expect(page.locator("summary").first).to_be_visible()
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
