import re
import sys

import httpx
import jsonschema
import openapi_spec_validator
import pytest
from fastapi.routing import iter_route_contexts

from outbox_relay.web import console_app
from tests.support.outbox import wait_until

TOKEN = {"Authorization": "Bearer the-token"}


@pytest.fixture
def api(console):
    with httpx.Client(base_url=console, headers=TOKEN) as client:
        yield client


def test_every_page_and_call_needs_the_token(outbox, console):
    found = iter_route_contexts(console_app(outbox.admin, "t").routes)
    routes = [(min(r.methods), r.path_format) for r in found if r.path != "/static"]
    assert len(routes) > 30
    for method, template in routes:
        path = template.format(id="x", action="replay" if "dead" in template else "pause")
        for headers in (
            {},
            {"Authorization": "Bearer the-toke"},
            {"Cookie": "outbox_session=9999999999.a.b"},
        ):
            response = httpx.request(method, console + path, headers=headers)
            assert response.status_code == 401, path
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]


def test_forms_resist_other_sites(outbox, console):
    outbox.subscribe(name="s")
    with httpx.Client(base_url=console) as browser:
        signed_in = browser.post("/sign-in", data={"token": "the-token", "next": "//other.test"})
        assert signed_in.headers["Location"] == "/"
        assert "HttpOnly" in signed_in.headers["Set-Cookie"]
        form = {"csrf": re.search(r'name="csrf" value="(\w+)"', browser.get("/").text)[1]}
        pause = "/subscriptions/s/pause"
        assert browser.post(pause).status_code == 403
        assert (
            browser.post(pause, data=form, headers={"Sec-Fetch-Site": "same-site"}).status_code
            == 403
        )
        assert browser.post(f"/api{pause}").status_code == 401
        assert outbox.admin.subscriptions.show("s")["active"]
        assert browser.post(pause, data=form).status_code == 303
    assert not outbox.admin.subscriptions.show("s")["active"]


def test_the_openapi_description_is_true_of_every_operation(outbox, receiver, api):
    spec, tried = api.get("/api/openapi.json").json(), set()
    openapi_spec_validator.validate(spec)

    def call(method, path, id="", status=200, **options):
        response = api.request(method, path.format(id=id), **options)
        assert response.status_code == status, response.text
        described = spec["paths"][path][method]
        for part, value in (
            (described["responses"][str(status)], response.json()),
            (described.get("requestBody"), options.get("json")),
        ):
            if value is not None and (status < 400 or "error" in value):
                jsonschema.validate(value, part["content"]["application/json"]["schema"] | spec)
        tried.add((method, path))
        return response.json()

    receiver.respond = 500
    new = {
        "url": receiver.url,
        "name": "s",
        "max_attempts": 1,
        "timeout": "5s",
        "headers": {"A": "hush"},
    }
    assert "secret" in call("post", "/api/subscriptions", status=201, json=new)
    ids = outbox.emit_many([1, 2])
    outbox.start()
    wait_until(lambda: call("get", "/api/status")["dead_letters"] == 2)
    for action in ("pause", "resume", "retry", "rotate-secret", "test"):
        call("post", f"/api/subscriptions/{{id}}/{action}", "s")
    assert (
        call("patch", "/api/subscriptions/{id}", "s", json={"active": False})["health"] == "paused"
    )
    shown = [call("get", "/api/subscriptions/{id}", "s"), call("get", "/api/subscriptions")]
    assert not re.search("hush|sealed|whsec", str(shown))
    assert len(call("get", "/api/events", params={"type": "order.paid"})["items"]) == 2
    assert call("get", "/api/events/{id}", ids[0])["payload"] == "1"
    newer, older = call("get", "/api/dead-letters")["items"]
    assert call("get", "/api/dead-letters/{id}", older["id"])["event"]["status"] == "failed"
    assert call("post", "/api/dead-letters/replay", json={"ids": [older["id"]]}) == {"count": 1}
    assert call("post", "/api/dead-letters/discard", json={"all": True}) == {"count": 1}
    assert call("post", "/api/events/replay", json={"ids": [newer["event_id"]]}) == {"count": 1}
    assert call("post", "/api/events/erase", json={"ids": [newer["event_id"]]}) == {"count": 1}
    call("delete", "/api/subscriptions/{id}", "s", status=400)
    call("delete", "/api/subscriptions/{id}", "s", params={"force": True})
    call("get", "/api/subscriptions/{id}", "s", status=404)
    assert tried == {
        (method, path) for path, methods in spec["paths"].items() for method in methods
    }


def test_lists_are_paged_by_cursor(outbox, receiver, api):
    receiver.respond = 500
    for _ in range(5):
        outbox.subscribe(max_attempts=1)
    outbox.emit_many(range(2))
    outbox.deliver()
    for path, total in (("subscriptions", 5), ("events", 12), ("dead-letters", 10)):
        ids, query = [], {"limit": 2}
        while query.get("cursor", "first page"):
            page = api.get(f"/api/{path}", params=query).json()
            ids += [item["id"] for item in page["items"]]
            query["cursor"] = page["next_cursor"]
        assert len(ids) == len(set(ids)) == total


def test_bad_requests_are_named(api):
    for response, cause in (
        (api.post("/api/subscriptions", content="{"), "not JSON"),
        (api.post("/api/subscriptions", json=[]), "the body"),
        (api.post("/api/subscriptions", json={"url": "http://a.test", "name": "\0"}), "Unicode"),
        (api.post("/api/dead-letters/discard", json={"subscripton": "typo"}), "subscripton"),
        (api.get("/api/events?limit=0"), "limit"),
        (api.get("/api/events?text=%00"), "NUL"),
        (api.get("/api/subscriptions?cursor=x"), "cursor"),
    ):
        assert response.status_code == 400
        assert cause in response.json()["error"]


def test_a_generated_token_is_not_written_to_a_log(outbox):
    outbox.launch(sys.executable, "-m", "outbox_relay", "console", "--address", "127.0.0.1:0")
    wait_until(lambda: "shown only on a terminal" in outbox.log.read_text())
    assert "Sign in with" not in outbox.log.read_text()


def test_a_body_is_json_whatever_its_type_and_keeps_its_digits(outbox, api):
    body = '{"url": "handler:h", "name": "a/b", "filter": {"n": 12345678901234567890.5}}'
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    assert api.post("/api/subscriptions", content=body, headers=as_curl_sends_it).status_code == 201
    assert "12345678901234567890.5" in api.get("/api/subscriptions/a%2Fb").text
    assert "secret" in api.post("/api/subscriptions/a%2Fb/rotate-secret").json()
    assert api.post("/api/subscriptions", content=b" " * 2_000_000).status_code == 413


def test_subscriptions_are_searched_in_the_api_and_on_the_page(outbox, api):
    for name in ("billing", "shipping"):
        outbox.subscribe(name=name)
    (found,) = api.get("/api/subscriptions?search=BILL").json()["items"]
    page = api.get("/subscriptions?search=BILL&cursor=").text
    assert (found["name"], "billing" in page, "shipping" in page) == ("billing", True, False)
