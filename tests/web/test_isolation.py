"""Whatever a tenant passes, to any route or method, it learns and changes nothing of another's."""

import inspect
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import httpx
import pytest
from aiohttp import web

from outbox_relay import Admin, InvalidInput, OutboxError, RateLimited
from outbox_relay.admin import access
from outbox_relay.web import fairness, portal_app
from tests.support.outbox import Gate, data_at, wait_until
from tests.support.web import routes_of, serving

MARK = "forbidden"  # is in everything that acme must not see
LISTS = ("/api/subscriptions", "/api/events", "/api/deliveries", "/api/dead-letters", "/deliveries")
THEIRS = f"""
select (select json_agg(s order by number) from outbox.subscriptions s where name like '{MARK}%%'),
       (select json_agg(d order by event_seq, subscription) from outbox.delivery_states d
        where subscription in (select number from outbox.subscriptions where name like '{MARK}%%')),
       (select json_agg(t) from outbox.event_types t),
       (select count(*) from outbox.events
        where payload::text like '%%{MARK}%%' and not outbox.is_hidden(id)),
       (select count(*) from outbox.passes where tenant = '{MARK}-tenant')
"""


@pytest.fixture
def foreign(outbox, receiver):
    """For each name of a parameter, the values to try. An unknown name fails the test."""
    outbox.admin.event_types.publish("order.*")
    receiver.respond = lambda r: web.Response(status=500, text="no" if r.path == "/own" else MARK)
    rival, once = outbox.tenant(f"{MARK}-tenant"), {"max_attempts": 1}
    rival.portal_token()
    subscriptions = [
        rival.subscriptions.add(f"{receiver.url}/{MARK}", name=f"{MARK}-rival", **once),
        outbox.subscribe(f"/{MARK}", name=f"{MARK}-ours", tenant="acme", **once),
        outbox.subscribe(f"/{MARK}", name=f"{MARK}-all", tenant="*", **once),
    ]
    own = outbox.tenant("acme").subscriptions.add(
        f"{receiver.url}/own", name="own", event_types="order.*, outbox.*", **once
    )
    events = [
        outbox.emit(MARK, key=f"{MARK}-key", tenant=f"{MARK}-tenant"),
        outbox.emit(MARK, key=f"{MARK}-key"),
        outbox.emit(MARK, f"{MARK}.reset", key="shared", tenant="acme"),
    ]
    seen = outbox.emit("fine", key="shared", tenant="acme", metadata={"note": MARK})
    outbox.deliver()
    outbox.ids = [str(s["id"]) for s in subscriptions] + [*map(str, events)]
    theirs = [*outbox.ids[:3], f"{MARK}-ours"]
    letters = [
        str(id) for (id,) in outbox.rows("select id from outbox.dead where subscription <> 4")
    ]
    return {
        "subscription": [*theirs, str(own["id"])],
        "event": [*outbox.ids[3:], str(seen)],
        "letter": letters[:3],
        "tenant": [f"{MARK}-tenant", "*"],
        "key": [f"{MARK}-key", "shared"],
        "type": [f"{MARK}.reset", "*", "outbox.*"],
        "status": ["failed", "delivered", "unmatched", "unrouted"],
        "since": ["1h"],
    }


def assert_unrevealed(outbox, answer, asked):
    """An answer may repeat what it was asked for, and nothing more."""
    for echo in sorted(map(str, asked), key=len, reverse=True):
        answer = answer.replace(echo, "")
    assert [word for word in (MARK, *outbox.ids) if word in answer] == []


def assert_nothing_reaches_its_endpoint(outbox):
    with suppress(OutboxError):
        outbox.tenant("acme").subscriptions.resume("own")
    outbox.deliver()
    for request in outbox.receiver.requests:
        if request.path == "/own":
            assert_unrevealed(outbox, request.body.decode(), [])


def test_no_portal_route_reveals_or_changes_what_is_not_the_tenants(outbox, foreign, monkeypatch):
    monkeypatch.setattr(fairness, "_GAP_SECONDS", 0)
    acme, app, before = outbox.tenant("acme"), portal_app(outbox.admin), outbox.rows(THEIRS)
    everything = foreign["subscription"] + foreign["event"] + foreign["letter"]
    in_path = {"id": everything, "event": foreign["event"], "subscription": foreign["subscription"]}
    filters = [
        {n: v} for n in ("subscription", "tenant", "key", "type", "status") for v in foreign[n]
    ]
    filters += [
        {n: v} for n in ("text", "search") for v in (*everything[:5], *foreign["key"], MARK)
    ]
    bodies = [{"ids": [id], "subscription": "own"} for id in foreign["event"] + foreign["letter"]]
    bodies += [{"all": True, "subscription": id} for id in foreign["subscription"]]
    bodies += [{"ids": [id]} for id in foreign["event"][:3]] + [
        {"tenant": t} for t in foreign["tenant"]
    ]
    bodies += [{"url": f"{outbox.receiver.url}/own", "starting_seq": 0}]
    routes = sorted(
        routes_of(app), key=lambda route: route[0] == "DELETE"
    )  # last, as it works once
    served = set()

    def ways_to_call(method, template):
        if template.endswith("/remove"):  # it shows that subscription, and asks again
            return [{}]
        if method == "DELETE":
            return [{"params": {"force": True}}]
        if method == "PATCH" or template.endswith("/recover"):
            return [{"json": {"starting_seq": 0} if method == "PATCH" else {"since": "1h"}}]
        if method == "GET" and template in LISTS:
            return [{"params": query} for query in ({}, *filters)]
        if method == "POST" and "{" not in template and template.startswith("/api"):
            return [{"json": body} for body in bodies]
        return [{} if template.startswith("/api") else {"params": {"shown": 9}}]

    with serving(app) as url, httpx.Client(base_url=url, follow_redirects=True) as client:
        client.headers["Authorization"] = f"Bearer {acme.portal_token()}"
        for method, template in routes:
            names = [part[1:-1] for part in template.split("/") if part.startswith("{")]
            if method == "DELETE":
                assert_nothing_reaches_its_endpoint(outbox)
            for values, given in itertools.product(
                itertools.product(*(in_path[name] for name in names)),
                ways_to_call(method, template),
            ):
                outbox.db.execute("delete from outbox.allowances")
                path = template.format(**dict(zip(names, values, strict=True)))
                answer = client.request(method, path, **given)
                assert answer.status_code < 500, (method, path, answer.text)
                sent = given.get("params") or given.get("json") or {}
                assert_unrevealed(
                    outbox, answer.text, [*values, *sent.values(), *sent.get("ids", ())]
                )
                served |= {template} if answer.is_success else set()
    assert {template for _, template in routes} - served <= {"/sign-in", "/api/dead-letters/{id}"}
    assert outbox.rows(THEIRS) == before
    assert data_at(outbox.receiver, "/own")


def test_the_portal_shows_no_number_that_counts_other_tenants_events(outbox, receiver, portal):
    outbox.db.execute("alter table outbox.events alter seq restart with 7654300")
    outbox.db.execute("select setval('outbox.subscription_numbers', 7654300)")
    outbox.db.execute("alter table outbox.dead alter id restart with 7654300")
    outbox.admin.event_types.publish("*")
    receiver.respond, acme = 500, outbox.tenant("acme")
    for name in "abc":
        acme.subscriptions.add(receiver.url, name=name, max_attempts=1)
    event_id, *_ = outbox.emit_many(range(20), tenant="acme")
    outbox.deliver(failure_threshold=1000)
    headers = {"Authorization": f"Bearer {acme.portal_token()}"}
    with httpx.Client(base_url=portal, headers=headers) as client:

        def get(path, **query):
            answer = client.get(path, params=query).raise_for_status()
            assert "76543" not in re.sub(r"[-0-9a-f]{36}|\.[0-9]{6}|sealed[-.\w]+", "", answer.text)
            return answer

        for path, limit, total in (
            ("subscriptions", 2, 3),
            ("events", 50, 80),
            ("deliveries", 40, 60),
        ):
            first = get(f"/api/{path}", limit=limit).json()
            rest = get(f"/api/{path}", limit=limit, cursor=first["next_cursor"]).json()
            assert len({str(item) for item in first["items"] + rest["items"]}) == total
            assert client.get(f"/api/{path}", params={"cursor": "7654310"}).status_code == 400
        for path in ("subscriptions/a", "deliveries", f"deliveries/{event_id}/a"):
            get(f"/{path}"), get(f"/api/{path}")
        get(f"/api/events/{event_id}"), get(f"/api/dead-letters/{event_id}")
        assert len(get("/api/dead-letters").json()["items"]) == 50
        for guess in (
            client.get("/api/dead-letters/7654300"),
            client.get("/api/dead-letters?through=7654300"),
            client.patch("/api/subscriptions/a", json={"starting_seq": 7654310}),
            client.post("/api/subscriptions", json={"url": receiver.url, "starting_seq": 7654310}),
            client.post("/api/dead-letters/replay", json={"ids": [7654300], "dry_run": True}),
            client.post("/api/dead-letters/discard", json={"ids": [7654300], "dry_run": True}),
        ):
            assert guess.status_code == 400
        chosen = {"ids": [str(event_id)], "subscription": "a"}
        assert client.post("/api/dead-letters/replay", json=chosen).json() == {"count": 1}
        older = re.search(r'rel="next" href="([^"]+)"', get("/deliveries").text)[1]
        assert str(event_id) in client.get(httpx.URL("/deliveries").join(older)).text


def test_no_portal_route_takes_a_token_that_does_not_stand(outbox, monkeypatch):
    monkeypatch.setattr(fairness, "_GAP_SECONDS", 0)
    acme, other = outbox.tenant("acme"), outbox.tenant("globex")
    revoked, good = other.portal_token(), acme.portal_token()
    app = portal_app(Admin(**outbox.settings, admin_token="the-token"))
    with serving(app) as url, httpx.Client(base_url=url) as client:
        session = client.post("/sign-in", data={"token": revoked}).cookies["outbox_portal"]
        assert client.get("/subscriptions").status_code == 200
        assert other.revoke_portal_tokens() == 2
        flipped = good[:-9] + ("A" if good[-9] != "A" else "B") + good[-8:]
        bad = [
            "",
            "the-token",
            revoked,
            session,
            acme.portal_token("1ms"),
            flipped,
            good + "A",
            good[:-1],
        ]
        for (method, template), token in itertools.product(routes_of(app), bad):
            client.cookies.clear()
            headers = {
                "Authorization": f"Bearer {token}".strip(),
                "Cookie": f"outbox_portal={token}",
            }
            answer = client.request(method, template, headers=headers, data={"token": token})
            assert answer.status_code == 401, (template, token)
        assert client.get("/api/status", headers={"Authorization": f"Bearer {good}"}).is_success
    assert good[4:] not in str(outbox.rows("select * from outbox.passes"))


def methods_of(admin):
    parts = [
        admin,
        *(part for name, part in vars(admin).items() if name[0] != "_" and name != "settings"),
    ]
    found = [
        m for part in parts for n, m in inspect.getmembers(part, inspect.ismethod) if n[0] != "_"
    ]
    return sorted(found, key=lambda method: method.__name__ in ("remove", "erase"))


def test_no_method_of_a_tenant_reveals_or_changes_what_is_not_its_own(outbox, foreign):
    events, letters, before = foreign["event"], foreign["letter"], outbox.rows(THEIRS)
    tried = foreign | {
        "event_id": events,
        "id": events + letters,
        "ids": [[id] for id in events[:3] + letters],
        "reference": events + foreign["key"],
        "text": events + foreign["key"] + foreign["type"] + foreign["tenant"],
        "search": [MARK],
        "name": ["order.*", f"{MARK}.*"],
        "url": [f"{outbox.receiver.url}/own"],
        "wanted": [{"event_types": ["*"]}],
        "older_than": ["0"],
    }
    flags = {"all": True, "force": True}
    harmless = """cursor before limit progress dry_run until grace secret new_id new_ids ttl span
        prune replace replayed description schema example long_transaction inbox_only skip_backlog
    """
    with outbox.connect(autocommit=True) as conn:
        acme = outbox.tenant("acme")
        acme._access.connect = lambda _: nullcontext(conn)  # far quicker
        for method in methods_of(acme):
            if method.__name__ in ("remove", "erase"):
                assert_nothing_reaches_its_endpoint(outbox)
            parameters = inspect.signature(method).parameters
            needed = [
                n for n, p in parameters.items() if p.default is p.empty and p.kind != p.VAR_KEYWORD
            ]
            optional = parameters.keys() - {
                *needed,
                *flags,
                *harmless.split(),
                "filters",
                "settings",
            }
            if "filters" in parameters:
                optional |= (
                    parameters["filters"].annotation.__args__[0].__annotations__.keys()
                    & tried.keys()
                )
            extras = [{}] + [{name: value} for name in sorted(optional) for value in tried[name]]
            extras += [{"starting_seq": 0}, {"tenant": "*"}, {"self_service": False}] * (
                "settings" in parameters
            )
            for values, extra in itertools.product(
                itertools.product(*(tried[n] for n in needed)), extras
            ):
                given = dict(zip(needed, values, strict=True)) | extra
                given |= {name: value for name, value in flags.items() if name in parameters}
                if method.__qualname__ == "Events.replay":
                    given.setdefault("subscription", "own")
                first = [given.pop("subscription")] if method.__name__ == "update" else []
                outbox.db.execute("delete from outbox.allowances")
                try:
                    answer = method(*first, **given)
                    answer = next(answer) if inspect.isgenerator(answer) else answer
                except OutboxError as error:
                    answer = error
                assert not isinstance(answer, Admin)
                assert_unrevealed(
                    outbox, repr(answer), [*values, *extra.values(), *extra.get("ids", ())]
                )
    assert outbox.rows(THEIRS) == before


def test_a_tenants_allowances_and_its_number_of_endpoints(outbox, receiver):
    outbox.admin.event_types.publish("*")
    acme, other = (
        Admin(**outbox.settings, tenant=t, endpoints_per_tenant=3) for t in ("acme", "other")
    )

    def add(_):
        with suppress(InvalidInput):
            return acme.subscriptions.add(receiver.url)["id"]

    with ThreadPoolExecutor(8) as threads:
        added = [*filter(None, threads.map(add, range(8)))]
    assert len(added) == outbox.count("outbox.subscriptions") == 3
    theirs, event_id = other.subscriptions.add(receiver.url)["id"], outbox.emit(tenant="acme")
    outbox.route()
    for calls, call in (
        ("tests", lambda: acme.subscriptions.test(added[0])),
        ("backfills", lambda: acme.subscriptions.update(added[0], starting_seq=0)),
        ("replays", lambda: acme.events.replay(all=True, subscription=added[0])),
        ("replays", lambda: acme.subscriptions.recover(added[0], since="1h")),
        ("resends", lambda: acme.deliveries.resend(event_id, added[0])),
    ):
        outbox.db.execute("delete from outbox.allowances")
        call()
        outbox.db.execute("update outbox.allowances set spent_until = now() + '2 minutes'")
        with pytest.raises(RateLimited, match=f"too many {calls}"):
            call()
        assert other.subscriptions.test(theirs)["delivered"]
    outbox.db.execute("delete from outbox.allowances")
    for _ in range(10):
        acme.subscriptions.update(added[0], starting_seq=0)
    with pytest.raises(RateLimited):
        [acme.subscriptions.update(added[0], starting_seq=0) for _ in range(10)]


@pytest.mark.parametrize("calls", ["replays", "backfills"])
def test_a_call_that_sends_many_events_counts_as_several(outbox, receiver, monkeypatch, calls):
    monkeypatch.setattr(access, "_EVENTS_A_CALL", 10)
    outbox.admin.event_types.publish("*")
    outbox.emit_many(range(450), tenant="acme")
    outbox.route()
    acme = outbox.tenant("acme")
    acme.subscriptions.add(receiver.url, name="s")
    call = {
        "replays": lambda: acme.events.replay(all=True, subscription="s"),
        "backfills": lambda: acme.subscriptions.update("s", starting_seq=0),
    }[calls]
    call()
    with pytest.raises(RateLimited, match=f"too many {calls}") as refusal:
        call()
    assert 120 < refusal.value.seconds <= (1 + 45 + 1) * 6 - 60
    outbox.deliver()
    assert sorted(data_at(receiver, "/")) == list(range(450))


def test_a_tenant_who_floods_the_portal_takes_only_its_own_share(outbox, receiver, portal):
    outbox.admin.event_types.publish("*")
    receiver.respond = gate = Gate()
    outbox.tenant("noisy").subscriptions.add(receiver.url, name="s", timeout="1m")
    noisy, quiet = (
        {"Authorization": f"Bearer {outbox.tenant(name).portal_token()}"}
        for name in ("noisy", "quiet")
    )
    with httpx.Client(base_url=portal, timeout=60) as client, ThreadPoolExecutor(50) as threads:
        flood = [
            threads.submit(client.post, "/api/subscriptions/s/test", headers=noisy)
            for _ in range(50)
        ]
        try:
            receiver.wait_for(3)
            assert client.get("/subscriptions", headers=quiet).status_code == 200
            wait_until(lambda: sum(call.done() for call in flood) == 47)
        finally:
            gate.open()
    statuses = [call.result().status_code for call in flood]
    assert (statuses.count(200), statuses.count(429), len(receiver.requests)) == (3, 47, 3)
