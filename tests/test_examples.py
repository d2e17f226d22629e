"""Runs the examples in docs/, and the README's."""

import hashlib
import hmac
import json
import re
import runpy
import shutil
import subprocess
import sys
from itertools import pairwise

import httpx
import psycopg
import pytest
import trustme

from outbox_relay import NewEvent, emit_in_tx, emit_many_in_tx
from outbox_relay.testing.postgres import free_port
from tests.support.outbox import ROOT, data_of, wait_until
from tests.support.pgbouncer import is_open
from tests.support.tls import TlsReceiver, client_fields

EXAMPLES = ROOT / "docs" / "examples"


def uvicorn(outbox, module, **environment):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        f"{module}:app",
        "--app-dir",
        EXAMPLES,
        "--port",
        port,
    ]
    process = outbox.launch(*command, **environment)
    wait_until(lambda: is_open(port))
    return process, f"http://127.0.0.1:{port}"


def test_the_readmes_code(outbox, receiver):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    outbox.db.execute("create table orders as select 42 as id, false as paid")
    outbox.subscribe()
    exec(code, {"conn": outbox.db})
    outbox.deliver()
    assert (data_of(receiver.requests), outbox.value("select paid from orders")) == (
        [{"id": 42}],
        True,
    )


def test_the_docs_link_only_to_what_exists():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    links = [
        (page, link)
        for page in pages
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_fastapi_with_an_embedded_relay(outbox, receiver):
    outbox.subscribe()
    server, url = uvicorn(outbox, "fastapi_shop")
    assert httpx.post(f"{url}/orders?item=tea").json() == {"id": 1}
    assert data_of(receiver.wait_for(1)) == [{"id": 1, "item": "tea"}]
    wait_until(lambda: outbox.value("select packed from orders"))
    server.terminate()
    server.wait(20)
    assert outbox.count("outbox.relays") == 0


def test_a_trigger_captures_the_changes_of_a_writer_who_has_no_grants(outbox, receiver):
    outbox.db.execute("create table customers (id serial, email text, password text, extra json)")
    outbox.db.execute((EXAMPLES / "capture_changes.sql").read_text())
    outbox.subscribe()
    legacy = outbox.role("legacy", "grant all on customers, customers_id_seq to legacy;")
    with psycopg.connect(legacy) as conn:
        conn.execute("insert into customers (email, password) values ('a', 'secret')")
        conn.execute("update customers set email = 'b'; update customers set email = 'b'")
        conn.execute("update customers set id = 2; delete from customers")
    outbox.deliver()
    events = sorted((request.json for request in receiver.requests), key=lambda event: event["key"])
    assert [(event["type"], event["data"]) for event in events] == [
        (f"customer.{change}", {"id": id, "email": email})
        for change, id, email in [
            ("insert", 1, "a"), ("update", 1, "b"), ("delete", 1, "b"),
            ("update", 2, "b"), ("delete", 2, "b"),
        ]
    ]  # fmt: skip


@pytest.mark.parametrize("batch_size", [1, 5])
def test_a_receiver_with_an_inbox(outbox, empty_url, batch_size):
    outbox.ok("migrate", "--inbox", database_url=empty_url)
    theirs = outbox.connect(empty_url, autocommit=True)
    theirs.execute("create table revenue (amount integer)")
    _, url = uvicorn(outbox, "inbox_receiver", DATABASE_URL=empty_url, WEBHOOK_SECRET="s")
    outbox.subscribe(f"{url}/webhooks", secret="s", batch_size=batch_size)
    outbox.emit_many([{"amount": 1}, {"amount": 10}])
    totals = []
    for replay in ([], ["replay", "--all"], ["replay", "--all", "--new-ids"]):
        if replay:
            assert outbox.ok(*replay) == "Queued 2 deliveries.\n"
        outbox.deliver()
        totals += theirs.execute("select sum(amount) from revenue").fetchone()
    assert totals == [11, 11, 22]
    assert httpx.post(f"{url}/webhooks", content="{}").status_code == 401


def test_customers_manage_their_own_endpoints(outbox, receiver):
    outbox.ok("event-type", "publish", "order.*")
    _, url = uvicorn(outbox, "saas_endpoints")
    acme, globex, nobody = (
        outbox.enter_context(httpx.Client(base_url=url, headers={"X-Api-Key": f"key-of-{name}"}))
        for name in ("acme", "globex", "nobody")
    )
    added = acme.post("/endpoints", json={"url": receiver.url}).json()
    assert acme.post("/endpoints", json={"url": "handler:pack"}).status_code == 400
    assert (len(acme.get("/endpoints").json()), globex.get("/endpoints").json()) == (1, [])
    assert globex.post(f"/endpoints/{added['id']}/replay").status_code == 404
    assert nobody.get("/endpoints").status_code == 400
    for tenant in ("acme", "globex"):
        outbox.emit(tenant, tenant=tenant)
    outbox.deliver()
    assert data_of(receiver.requests) == ["acme"]


def role_with_grants(outbox, name, file):
    return outbox.role(name, (EXAMPLES / file).read_text())


def test_the_documented_grants_are_enough_and_no_more(outbox, receiver):
    outbox.db.execute("revoke execute on all routines in schema outbox from public")
    as_relay = {"database_url": role_with_grants(outbox, "relay", "relay_grants.sql")}
    outbox.ok("subscription", "add", receiver.url, "--max-attempts", 1, **as_relay)
    shop = outbox.connect(role_with_grants(outbox, "shop", "producer_grants.sql"), autocommit=True)
    shop.execute("select outbox.emit('a', '1', key => 7)")
    shop.execute("insert into outbox.events (type, payload, key) values ('a', '2', '7')")
    with shop.transaction():
        assert len({emit_in_tx(shop, "a", 3, key=7, idempotency_key="i") for _ in "12"}) == 1
        emit_many_in_tx(shop, [NewEvent("a", 4, key=7)])
    for forbidden in (
        "table outbox.subscriptions",
        "select payload from outbox.events",
        "delete from outbox.events",
        "select outbox.route(0)",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            shop.execute(forbidden)
    outbox.deliver(**as_relay)
    assert data_of(receiver.requests) == [1, 2, 3, 4]


@pytest.mark.skipif(not shutil.which("node"), reason="Node is not installed")
def test_the_contract_indexer(outbox, postgres):
    recipe, port = EXAMPLES / "contract_indexer", free_port()
    indexer = runpy.run_path(recipe / "indexer.py")
    node = outbox.launch(
        "node", recipe / "receiver.js", stdout=subprocess.PIPE, PORT=port, WEBHOOK_SECRET="s"
    )
    wait_until(lambda: is_open(port))
    for secret, contract in (("s", "C1"), ("wrong", "C2")):
        variables = [
            f"-vurl=http://127.0.0.1:{port}",
            f"-vsecret={secret}",
            f"-vcontract={contract}",
        ]
        script = ["-XqvON_ERROR_STOP=1", "-f", recipe / "subscriptions.sql"]
        subprocess.run([postgres.bin / "psql", *variables, *script, outbox.url], check=True)
    outbox.db.execute(indexer["TABLES"])

    event = {
        "event_id": "e1", "contract_id": "C1", "ledger": 7, "event_name": "transfer",
        "decoded_value": {"amount": "5"}, "tx_hash": "ab",
    }  # fmt: skip
    unwanted = [event | {"event_id": f"r{n}", "contract_id": "C2"} for n in range(3)]
    for seen in (event, event, event | {"event_id": "e2", "event_name": "mint"}, *unwanted):
        indexer["index_event"](outbox.db, seen)
    for wasm_hash, functions in (("h1", ["a", "b"]), ("h1", ["a", "b"]), ("h2", ["a", "c"])):
        indexer["observe_code"](outbox.db, "C1", wasm_hash, functions)
    outbox.spawn(**dict(line.split("=") for line in (recipe / "relay.env").read_text().split()))

    printed = sorted((json.loads(node.stdout.readline()) for _ in "12"), key=len)
    assert printed[0] == event
    assert printed[1].pop("observed_at")
    assert printed[1] == {
        "type": "contract.upgraded", "contract_id": "C1", "version": 2, "wasm_hash": "h2",
        "previous_wasm_hash": "h1", "breaking": True, "diff": {"added": ["c"], "removed": ["b"]},
    }  # fmt: skip
    wait_until(lambda: outbox.count("outbox.subscriptions where not active"))
    assert dict(outbox.rows("select status, count(*) from outbox.attempts group by 1")) == {
        204: 2,
        401: 10,
    }
    assert outbox.rows("select attempts from outbox.dead_letters") == [(6,)]


def test_the_bond_ledger(outbox, tmp_path):
    ledger, clients = runpy.run_path(EXAMPLES / "bond_ledger.py"), trustme.CA()
    server = outbox.enter_context(TlsReceiver(clients))
    server.respond = lambda request: 422 if request.json["event"] == "score.updated" else 200
    tls = client_fields(clients, tmp_path / "key") | {"ca_pem": server.ca_pem, "pin": server.pin}
    ledger["subscribe"](outbox.admin, server.url, secret="s", **tls)
    outbox.db.execute(ledger["TABLE"])
    many = [f"attestation-{number:06}" for number in range(8000)]
    for state in (
        (True, 100, many),
        (True, 100, many),
        (True, 60, many[1:], 5),
        (False, 0, many[1:], 5),
    ):
        ledger["save"](outbox.db, "G1", ledger["State"](*state))
    outbox.deliver()

    assert [request.json["event"] for request in server.requests] == [
        "bond.created", "attestation.added", "attestation.added", "bond.slashed",
        "attestation.revoked", "score.updated", "bond.withdrawn",
    ]  # fmt: skip
    assert [item["id"] for data in data_of(server.requests[1:3]) for item in data] == many
    for request in server.requests:
        signature = hmac.new(b"s", request.body, hashlib.sha256).hexdigest()
        assert request.headers["X-Webhook-Signature"] == signature
    gaps = [b.received_at - a.received_at for a, b in pairwise(server.requests)]
    assert sum(gaps) > 0.4
    assert outbox.rows("select attempts, error_code from outbox.dead_letters") == [
        (1, "WEBHOOK_HTTP_ERROR")
    ]
