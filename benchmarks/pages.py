"""Every page and list, with a million deliveries kept and 10,000 subscriptions; and a flood."""

import asyncio
import statistics
import time
from contextlib import contextmanager, suppress
from functools import partial

import aiohttp
import httpx

from benchmarks.operations import HISTORY, timed
from benchmarks.rig import KEY, wait_until
from outbox_relay.testing.postgres import free_port

# A third of the events go to `main`, and the rest to 10,000 customers, of which t1 is a large one.
CUSTOMERS = """
insert into outbox.event_types (name) values ('*');
insert into outbox.subscriptions (url, name, tenant, self_service)
select 'https://shop.test/' || n, 'shop-' || n, 't' || n, true from generate_series(1, 10000) n
"""
LATENCY = """
select max(finished_at - created_at) from outbox.events, outbox.attempt_log
where id = '{}' and event_seq = seq
"""
TENANT = "case mod(n, 3) when 1 then 't' || (1 + mod(n, 10000)) when 2 then 't1' end"


@contextmanager
def serving(rig, command):
    address = f"127.0.0.1:{free_port()}"
    env = {"OUTBOX_DATABASE_URL": rig.url, "OUTBOX_ENCRYPTION_KEY": KEY, "OUTBOX_ADMIN_TOKEN": "t"}
    with (
        rig.process("outbox_relay", command, "--address", address, **env),
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
    ):

        def is_up():
            with suppress(httpx.TransportError):
                return client.get("/")

        wait_until(is_up)
        yield client


def milliseconds(client, path, token):
    """The median of three."""
    headers = {"Authorization": f"Bearer {token}"}
    runs = [timed(lambda: client.get(path, headers=headers).raise_for_status()) for _ in range(3)]
    return 1000 * statistics.median(seconds for _, seconds in runs)


def list_paths(subscription):
    filters = ["", f"subscription={subscription}", "since=0", "until=30d", "since=1h"]
    filters += [f"status={status}" for status in ("delivered", "failed", "retrying", "discarded")]
    filters += [
        f"subscription={subscription}&status={status}" for status in ("delivered", "failed")
    ]
    return [f"/{name}?{query}" for name in ("deliveries", "api/events") for query in filters] + [
        *(
            "/deliveries?type=nothing",
            "/deliveries?type=order.*",
            "/api/deliveries",
            "/event-types",
        ),
        *(
            "/subscriptions",
            "/subscriptions?search=shop-77",
            "/api/subscriptions",
            "/api/dead-letters",
        ),
        *(f"/subscriptions/{subscription}{page}" for page in ("", "/edit", "/recover", "/remove")),
    ]


def pages(rig):
    rig.subscribe(name="main")
    rig.db.execute(CUSTOMERS)
    rig.fill(rig.scaled(1_000_000), key="'order-' || n / 3", tenant=TENANT)
    rig.db.execute(HISTORY)
    event_id = rig.value("select id from outbox.events where seq = 10")
    paths = ["/", "/api/status?limit=50", "/api/status", "/events", "/events?text=order-2"]
    paths += ["/events?text=nothing", f"/events/{event_id}", f"/deliveries/{event_id}/main"]
    paths += ["/dead-letters", "/dead-letters/discard?all=1", "/subscriptions?health=paused"]
    paths += list_paths("main") + list_paths("shop-77")
    with serving(rig, "console") as client:
        times = {
            f"console {path}": milliseconds(client, path, "t") for path in dict.fromkeys(paths)
        }
    with serving(rig, "portal") as client:
        for number in (77, 1):
            token = rig.admin.for_tenant(f"t{number}").portal_token()
            for path in list_paths(f"shop-{number}"):
                times[f"portal of t{number} {path}"] = milliseconds(client, path, token)
                time.sleep(0.3)  # within the tenant's allowance
    for name, taken in sorted(times.items(), key=lambda item: -item[1]):
        if taken > 150:
            print(f"  {taken:6.0f} ms  {name}")
    result = {"pages": len(times), "median ms": statistics.median(times.values())}
    for place in ("console", "portal of t77", "portal of t1"):
        result[f"{place}, slowest ms"] = max(
            t for name, t in times.items() if name.startswith(f"{place} ")
        )
    return result


def flood(rig):
    """One customer's page and delivery, alone and while another calls from 64 connections."""
    rig.admin.event_types.publish("*")
    for name in ("quiet", "noisy"):
        rig.subscribe(name=name, tenant=name, self_service=True)
    rig.fill(rig.scaled(20_000), tenant="'noisy'")
    quiet, noisy = (rig.admin.for_tenant(name).portal_token() for name in ("quiet", "noisy"))

    def measure(client):
        page, delivery = [], []
        for _ in range(60):
            page.append(milliseconds(client, "/subscriptions/quiet", quiet))
            event_id = rig.value("select outbox.emit('bench.one', '{}', tenant => 'quiet')")
            time.sleep(0.3)
            wait_until(taken := partial(rig.value, LATENCY.format(event_id)))
            delivery.append(1000 * taken().total_seconds())
        return [figure(times) for times in (page, delivery) for figure in (statistics.median, max)]

    async def pester(session, number):
        calls = [
            ("GET", "/deliveries", None),
            ("POST", "/api/events/replay", {"all": True, "subscription": "noisy"}),
            ("PATCH", "/api/subscriptions/noisy", {"starting_seq": 0}),
            ("POST", "/api/subscriptions/noisy/test", None),
        ]
        method, path, body = calls[number % len(calls)]
        while True:
            async with session.request(method, path, json=body) as answer:
                await answer.read()

    async def beside_flood(client):
        async with aiohttp.ClientSession(
            str(client.base_url), headers={"Authorization": f"Bearer {noisy}"}
        ) as session:
            callers = [asyncio.create_task(pester(session, number)) for number in range(64)]
            measured = await asyncio.to_thread(measure, client)
            for caller in callers:
                caller.cancel()
        return measured

    with serving(rig, "portal") as client, rig.relay():
        wait_until(
            lambda: rig.value("select count(*) from outbox.attempt_log") >= rig.scaled(20_000)
        )
        figures = (*measure(client), *asyncio.run(beside_flood(client)))
    names = [
        f"{what}{where}, {figure} ms"
        for where in ("", " beside it")
        for what in ("page", "delivery")
        for figure in ("p50", "worst")
    ]
    return dict(zip(names, figures, strict=True))
