import itertools
import re
import sys

import httpx
import jsonschema
import openapi_spec_validator
from aiohttp import web

from outbox_relay.subscriptions.model import FIELDS
from outbox_relay.subscriptions.signing import new_secret
from outbox_relay.testing.postgres import free_port
from outbox_relay.web import console_app
from tests.support.outbox import wait_until
from tests.support.web import routes_of


def test_every_page_and_call_needs_the_token(outbox, console):
    routes = routes_of(console_app(outbox.admin, "t"))
    assert len(routes) > 60
    portal_token = outbox.tenant("acme").portal_token()
    with httpx.Client(base_url=console) as client:
        for (method, path), token in itertools.product(routes, ("", "the-toke", portal_token)):
            headers = {
                "Authorization": f"Bearer {token}".strip(),
                "Cookie": f"outbox_session={token}",
            }
            response = client.request(method, path, headers=headers)
            assert response.status_code == 401, path
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]


def test_forms_resist_other_sites(outbox, console):
    outbox.subscribe(name="s")
    with httpx.Client(base_url=console) as browser:
        signed_in = browser.post("/sign-in", data={"token": "the-token", "next": "//other.test"})
        assert signed_in.headers["Location"] == "./"
        assert "HttpOnly" in signed_in.headers["Set-Cookie"]
        form = {"csrf": re.search(r'name="csrf" value="([\w.]+)"', browser.get("/").text)[1]}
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
        filled = path.format(id=id, name=id, event=id, subscription="s")
        response = api.request(method, filled, **options)
        assert response.status_code == status, response.text
        described = spec["paths"][path][method]
        for part, value in (
            (described["responses"][str(status)], response.json()),
            (described.get("requestBody"), options.get("json")),
        ):
            if value is not None and (status < 400 or "error" in value):
                jsonschema.validate(value, part["content"]["application/json"]["schema"] | spec)
        names = [*options.get("params", ()), *(options.get("json") or ())]
        tried.update((method, path, name) for name in (None, *names))
        return response.json()

    receiver.respond = 500
    new = {
        "url": receiver.url,
        "name": "s",
        "max_attempts": 1,
        "tenant": "*",
        "timeout": "5s",
        "headers": {"A": "hush"},
    }
    assert "secret" in call("post", "/api/subscriptions", status=201, json=new)
    ids = outbox.emit_many([1, 2], key=lambda _: "k", tenant="t")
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
    every_page = {"limit": 1, "since": "1h", "until": "0", "subscription": "s"}
    letters = every_page | {"error_code": "webhook_http_error", "through": newer["id"]}
    deliveries = every_page | {"status": "failed", "type": "order.*", "cursor": "2.1"}
    events = every_page | {"status": "failed", "type": "order.*", "key": "k", "tenant": "t"}
    theirs = {"search": "s", "tenant": "*", "health": "paused", "cursor": 0, "before": 9}
    for path, query, column, wanted in (
        ("dead-letters", letters | {"replayed": True, "cursor": newer["id"]}, "id", older["id"]),
        ("deliveries", deliveries, "event_id", str(ids[0])),
        ("events", events | {"text": "k", "cursor": 2}, "seq", 1),
        ("subscriptions", theirs | {"limit": 1}, "name", "s"),
    ):
        assert [row[column] for row in call("get", f"/api/{path}", params=query)["items"]] == [
            wanted
        ]
    assert call("get", "/api/status", params={"limit": 1})["troubled_count"] == 1
    delivery = "/api/deliveries/{event}/{subscription}"
    assert call("get", delivery, ids[0])["request"]["headers"]["A"] == "***"

    times, one, two = {"since": "1h", "until": "0"}, {"count": 1}, {"count": 2}
    dry = times | {"subscription": "s", "all": True, "dry_run": True}
    for action in ("replay", "discard"):
        body = dry | {"error_code": "WEBHOOK_HTTP_ERROR", "through": older["id"]}
        assert call("post", f"/api/dead-letters/{action}", json=body) == one
    body = {"since": "1h", "dry_run": True}
    assert call("post", "/api/subscriptions/{id}/recover", "s", json=body) == two
    assert call("post", "/api/dead-letters/replay", json={"ids": [older["id"]]}) == one
    assert call("post", "/api/dead-letters/discard", json={"ids": [newer["id"]]}) == one
    labels = {"key": "k", "tenant": "t", "dry_run": True}
    assert call("post", "/api/events/replay", json=dry | labels | {"type": "order.*"}) == two
    assert (
        call("post", "/api/events/replay", json={"ids": [newer["event_id"]], "new_ids": True})
        == one
    )
    waiting = call("post", f"{delivery}/resend", ids[0], json={"new_id": False})["waiting"]
    assert waiting == "the subscription is paused"
    assert call("post", "/api/events/erase", json=labels) == two
    assert call("post", "/api/events/erase", json={"ids": [newer["event_id"]]}) == one
    body = {"secret": "whsec_aHVzaA==", "grace": "1h"}
    assert (
        call("post", "/api/subscriptions/{id}/rotate-secret", "s", json=body)["secret"]
        == body["secret"]
    )
    assert (
        call("post", "/api/subscriptions/{id}/resume", "s", json={"skip_backlog": True})["pending"]
        == 0
    )
    assert call("post", "/api/pause-all") == call("post", "/api/resume-all") == one

    about = {"description": "Paid.", "schema": {"type": "object"}, "example": {"id": 1}}
    call("put", "/api/event-types/{name}", "order.paid", json=about)
    assert about.items() <= call("get", "/api/event-types")["items"][0].items()
    assert call("delete", "/api/event-types/{name}", "order.paid", params={"force": True}) == []
    assert call("post", "/api/portal-tokens", status=201, json={"tenant": "t", "ttl": "5m"})[
        "token"
    ]
    assert call("post", "/api/portal-tokens/revoke", json={"tenant": "t"}) == one

    as_they_are = {n: f.default for n, f in FIELDS.items()}
    as_they_are |= {"url": receiver.url, "name": "all", "secret": "hush"}
    assert call("post", "/api/subscriptions", status=201, json=as_they_are)["name"] == "all"
    change = as_they_are | {"signing": "ed25519", "grace": "1h", "secret": new_secret("ed25519")}
    assert call("patch", "/api/subscriptions/{id}", "all", json=change)["old_secrets_until"]
    call("post", "/api/subscriptions/{id}/pause", "s")
    outbox.emit()
    call("delete", "/api/subscriptions/{id}", "s", status=400)
    call("delete", "/api/subscriptions/{id}", "s", params={"force": True})
    call("get", "/api/subscriptions/{id}", "s", status=404)
    assert {*parameters_of(spec)} - tried == set()


def parameters_of(spec):
    """With None for each operation itself."""
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            names = [p["name"] for p in operation.get("parameters", ()) if p["in"] == "query"]
            if body := operation.get("requestBody"):
                shape = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                names += spec["components"]["schemas"][shape]["properties"]
            yield from ((method, path, name) for name in (None, *names))


def test_lists_are_paged_by_cursor(outbox, receiver, api):
    receiver.respond = 500
    for _ in range(5):
        outbox.subscribe(max_attempts=1)
    outbox.emit_many(range(2))
    outbox.deliver()
    for path, total in (
        ("subscriptions", 5),
        ("events", 12),
        ("dead-letters", 10),
        ("deliveries", 10),
    ):
        ids, query = [], {"limit": 2}
        while query.get("cursor", "first page"):
            page = api.get(f"/api/{path}", params=query).json()
            ids += [str(item) for item in page["items"]]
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


def test_a_hold_and_the_requests_allowed_show_in_status_the_console_and_metrics(
    outbox, receiver, api
):
    receiver.respond = lambda _: web.Response(status=429, headers={"Retry-After": "3000"})
    outbox.subscribe(name="s")
    outbox.emit()
    outbox.start(metrics_address=(address := f"127.0.0.1:{free_port()}"))
    wait_until(
        lambda: (row := outbox.admin.subscriptions.show("s"))["held_until"] and row["limited_by"]
    )
    (row,), page = api.get("/api/status").json()["subscriptions"], api.get("/subscriptions/s").text
    assert "Held by Retry-After" in page
    assert f'<b>{row["concurrency"]}</b><span class="sub">{row["limited_by"]}<' in page
    assert "webhook_held_subscriptions 1.0" in httpx.get(f"http://{address}/metrics").text
