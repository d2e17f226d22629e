"""A migrated database, with short ways to emit, subscribe and run relays."""

import asyncio
import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg
from psycopg.types.json import Json
from yarl import URL

from outbox_relay import Admin, NewEvent, Relay, emit_in_tx, emit_many_in_tx
from tests.support.forking import Forked, run_forked

ROOT = Path(__file__).parents[2]
KEY = "1f" * 32
_COMMAND = sys.executable, "-m", "outbox_relay"


def wait_until(condition, seconds=30):
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "the condition never held"
        time.sleep(min(0.02 + waited / 50, 0.2))  # a long wait must not take the work's CPU
    return result


def http(url, method="GET", data=None, **headers):
    """The status and body; or (None, "") if nothing listens there yet."""
    request = urllib.request.Request(url, data, headers, method=method)
    try:
        with urllib.request.urlopen(request, timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return None, ""


def data_of(requests):
    return [request.json["data"] for request in requests]


def data_at(receiver, path):
    return data_of(request for request in receiver.requests if request.path == path)


async def hang(_):
    await asyncio.Event().wait()


def _needs_a_fresh_interpreter(arguments, settings):
    """Other variables than the product's own may be read while it starts or imports."""
    return "--workers" in arguments or "demo" in arguments or any(map(str.isupper, settings))


class Gate:
    """A responder that holds every request until it is opened."""

    def __init__(self):
        self._opened = Future()

    def open(self, status=200):
        self._opened.set_result(status)

    async def __call__(self, _):
        return await asyncio.shield(asyncio.wrap_future(self._opened))


class Outbox(ExitStack):
    def __init__(self, url, receiver, directory):
        super().__init__()
        self.url, self.receiver, self.directory = url, receiver, directory
        self.settings = {
            "database_url": url,
            "encryption_key": KEY,
            "allow_networks": "127.0.0.0/8,::1/128",
            "retry_schedule": "30ms",
        }
        self.admin = Admin(**self.settings)
        self.db = self.connect(autocommit=True)
        self.log = directory / "processes.log"

    def connect(self, url=None, **options):
        conn = psycopg.connect(url or self.url, **options)
        self.callback(conn.close)
        return conn

    def rows(self, query, *parameters):
        return self.db.execute(query, parameters or None).fetchall()

    def value(self, query, *parameters):
        return self.rows(query, *parameters)[0][0]

    def count(self, what):
        return self.value(f"select count(*) from {what}")

    def emit(self, payload=None, type="order.paid", **labels):
        with self.db.transaction():
            return emit_in_tx(self.db, type, payload, **labels)

    def emit_many(self, payloads, type="order.paid", key=lambda payload: None, **labels):
        events = [NewEvent(type, payload, key=key(payload), **labels) for payload in payloads]
        with self.db.transaction():
            return emit_many_in_tx(self.db, events)

    def subscribe(self, url="/", **fields):
        url = self.receiver.url + url if url.startswith("/") else url
        return self.admin.subscriptions.add(url, **fields)

    def health(self, subscription):
        """As it would read while a relay runs that can serve it."""
        with psycopg.connect(self.url) as conn, conn.transaction(force_rollback=True):
            conn.execute(
                "insert into outbox.relays (id, host, pid, version, handlers, listening, "
                "abilities) select id, '', 0, '', '{}', true, needs from outbox.subscriptions"
            )
            return Admin(connection=conn).subscriptions.show(subscription["id"])["health"]

    def is_idle(self):
        """Nothing is left to route or send. A held dead letter may remain."""
        return not self.count(
            "(select from outbox.unrouted union all select from outbox.backfills "
            "union all select from outbox.pending where due is not null) work"
        )

    def violations(self):
        """The queue's broken invariants. Every test that has an outbox ends with none."""
        with psycopg.connect(self.url) as conn:
            return conn.execute("select rule, event_seq from outbox.violations()").fetchall()

    def wait_until_blocked(self, sessions=1):
        blocked = "pg_stat_activity where wait_event_type = 'Lock' and datname = current_database()"
        wait_until(lambda: self.count(blocked) >= sessions)

    def route(self):
        self.db.execute("select outbox.route(0)")

    def claim(self, count=100, conn=None, ability="webhook", subscriptions=(1,), large_bytes=0):
        """As a relay would, with the token 1. Returns the events' numbers."""
        wants = [
            {"subscription": s, "count": count, "bytes": 10**6, "floor": 0} for s in subscriptions
        ]
        request = {
            "token": 1,
            "relay": str(uuid.UUID(int=1)),
            "lease": "1h",
            "size_cap": 10**6,
            "abilities": [ability],
        }
        request |= {"wants": wants, "large_bytes": large_bytes, "timeout": "1h"}
        rows = (conn or self.db).execute("call outbox.poll(%s)", [Json(request)]).fetchone()[1]
        return [row[0] for row in json.loads(rows or "[]")]

    def tenant(self, name):
        return Admin(tenant=name, **self.settings)

    def role(self, name, grants=""):
        """The URL of a new login role, with a script's grants to `name`."""
        role = f"{name}_{uuid.uuid4().hex}"
        self.db.execute(f"create role {role} login password 'p'")
        self.db.execute(grants.replace(f"to {name};", f"to {role};"))
        return str(URL(self.url).with_user(role).with_password("p"))

    def wait_until_idle(self, seconds=30):
        wait_until(self.is_idle, seconds)

    def wait_until_routed(self):
        wait_until(lambda: not self.count("outbox.unrouted") and not self.count("outbox.backfills"))

    def wait_until_asleep(self):
        held = "locktype = 'advisory' and objid = 1 and mode = 'ExclusiveLock' and granted"
        here = "database = (select oid from pg_database where datname = current_database())"
        wait_until(lambda: self.count(f"pg_locks where {held} and {here}"))

    @contextmanager
    def running(self, relay=None, **settings):
        """A relay on a thread of this process."""
        relay = (relay or Relay()).with_settings(**self.settings | settings)
        started, stop = Future(), Future()

        async def run():
            async with relay:
                started.set_result(None)
                await asyncio.wrap_future(stop)

        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(asyncio.run, run())
            wait([started, done], return_when=FIRST_COMPLETED)
            if done.done():
                done.result()
            try:
                yield relay
            finally:
                if not stop.done():
                    stop.set_result(None)
                done.result()

    def start(self, relay=None, **settings):
        return self.enter_context(self.running(relay, **settings))

    def deliver(self, relay=None, **settings):
        with self.running(relay, **settings):
            self.wait_until_idle()

    def environment(self, **settings):
        """Names in capitals are passed as they are; None removes a setting."""
        variables = {
            name if name.isupper() else f"OUTBOX_{name.upper()}": str(value)
            for name, value in (self.settings | settings).items()
            if value is not None
        }
        return os.environ | {"PYTHONPATH": str(ROOT)} | variables

    def launch(self, *command, stdout=None, **settings):
        log = self.enter_context(self.log.open("a"))
        process = self.enter_context(
            subprocess.Popen(
                list(map(str, command)),
                env=self.environment(**settings),
                stdout=stdout or log,
                stderr=log,
                text=True,
            )
        )
        self.callback(process.kill)
        return process

    def spawn(self, *arguments, ready=True, **settings):
        """A relay in a process of its own."""
        if _needs_a_fresh_interpreter(arguments, settings):
            process = self.launch(*_COMMAND, "run", *arguments, **settings)
        else:
            self.log.touch()
            streams = os.devnull, self.log, self.log
            process = Forked(["run", *arguments], self.environment(**settings), streams)
            self.callback(process.wait)
            self.callback(process.kill)
        if ready:
            wait_until(lambda: self._is_up(process))
        return process

    def _is_up(self, process):
        assert process.poll() is None, self.log.read_text()
        with suppress(psycopg.OperationalError):
            return self.count(f"outbox.relays where pid = {process.pid}")

    def cli(self, *arguments, input=b"", **settings):
        environment = self.environment(**settings)
        if _needs_a_fresh_interpreter(arguments, settings):
            command = [*_COMMAND, *map(str, arguments)]
            result = subprocess.run(
                command, env=environment, input=input, capture_output=True, timeout=90
            )
        else:
            result = run_forked(arguments, environment, input, timeout=90)
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        return result

    def ok(self, *arguments, **options):
        result = self.cli(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout
