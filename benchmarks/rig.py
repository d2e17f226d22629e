"""One Postgres with fsync on, one receiver, and the means to start and watch a sender."""

import asyncio
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import psycopg
import trustme

from benchmarks.peers import install_pgqueuer
from outbox_relay import Admin
from outbox_relay.testing.postgres import ThrowawayPostgres, free_port

KEY = "ab" * 32
# Incompressible enough to be realistic, and exactly `size` bytes long.
PAYLOAD = """'{"pad":"' || left((select string_agg(md5(i::text), '')
    from generate_series(1, %(size)s / 32 + 1) i), %(size)s - 10) || '"}'"""
# A bare insert: PgQueuer's own enqueue also writes to its log table.
PEER_INSERT = (
    "insert into pgqueuer (priority, status, entrypoint, payload) select 0, 'queued', 'webhook', "
)


class Unavailable(Exception):
    """This machine lacks something that a case needs."""


class Rig:
    def __init__(self, stack: ExitStack, scale: float, wal_level: str = "replica"):
        self.scale = scale
        self.brokers, self.broker_stack = {}, stack.enter_context(ExitStack())
        self.postgres = stack.enter_context(
            ThrowawayPostgres(
                shared_buffers="512MB",
                max_wal_size="8GB",
                checkpoint_timeout="1h",
                wal_level=wal_level,
            )
        )
        self.url = self.postgres.url
        self.db = stack.enter_context(psycopg.connect(self.url, autocommit=True))
        self.admin = Admin(database_url=self.url, encryption_key=KEY)
        self.files = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.ca = trustme.CA()
        self.ca.cert_pem.write_to_path(self.files / "ca.pem")
        server = self.ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        server.write_to_path(self.files / "server.pem")
        self.port, tls_port = free_port(), free_port()
        self.http, self.https = f"http://127.0.0.1:{self.port}", f"https://127.0.0.1:{tls_port}"
        files = [self.files / "server.pem", self.files / "ca.pem"]
        stack.enter_context(self.process("benchmarks.receiver", self.port, tls_port, *files))
        wait_until(self._receiver_is_up)

    def stop_brokers(self):
        self.brokers.clear()
        self.broker_stack.close()

    def scaled(self, count):
        return max(10, round(count * self.scale))

    def scaled_seconds(self, seconds):
        return max(3, seconds * self.scale)

    def reset(self):
        # A sender that was stopped at its time limit can leave a long statement running.
        self.db.execute(
            "select pg_terminate_backend(pid) from pg_stat_activity "
            "where backend_type = 'client backend' and state = 'active' and pid <> pg_backend_pid()"
        )
        self.db.execute("drop schema if exists outbox, graphile_worker, public cascade")
        self.db.execute("create schema public")
        self.admin.migrate()
        asyncio.run(install_pgqueuer(self.url))
        self.db.execute("checkpoint")
        self.ask("/reset")

    def subscribe(self, path="/ok", **fields):
        return self.admin.subscriptions.add(path if ":" in path else self.http + path, **fields)

    def subscribe_many(self, count, event_type):
        """`event_type` is SQL, in which `n` counts from 0."""
        self.db.execute(
            "insert into outbox.subscriptions (url, event_types) "
            f"select %s, array[{event_type}] from generate_series(0, %s - 1) n",
            [self.http + "/ok", count],
        )

    def fill(
        self, count, size=500, event_type="'order.paid'", key="null", payload=PAYLOAD, trace="null",
        tenant="null",
    ):  # fmt: skip
        """All but `count` and `size` are SQL, in which `n` counts from 0."""
        self.db.execute(
            "insert into outbox.events (type, key, tenant, traceparent, payload) "
            f"select {event_type}, {key}, {tenant}, {trace}, ({payload})::json "
            "from generate_series(0, %(count)s - 1) n",
            {"count": count, "size": size},
        )

    def fill_peer(self, count, size=500):
        self.db.execute(
            f"{PEER_INSERT} convert_to({PAYLOAD}, 'UTF8') from generate_series(1, %(count)s)",
            {"count": count, "size": size},
        )
        self.db.execute("analyze pgqueuer")

    def process(self, module, *arguments, **environment):
        return self.program(sys.executable, "-m", module, *arguments, **environment)

    @contextmanager
    def program(self, *command, **environment):
        clean = {k: v for k, v in os.environ.items() if not k.startswith(("OUTBOX_", "OTEL_"))}
        with (self.files / "log").open("a") as log:
            command = list(map(str, command))
            child = subprocess.Popen(command, env=clean | environment, stdout=log, stderr=log)
        try:
            yield child
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(2)
            child.kill()
            child.wait()

    def relay(self, *arguments, **environment):
        """At default settings, but for loopback being allowed."""
        usual = {
            "OUTBOX_DATABASE_URL": self.url,
            "OUTBOX_ENCRYPTION_KEY": KEY,
            "OUTBOX_ALLOW_NETWORKS": "127.0.0.0/8",
        }
        return self.process("outbox_relay", "run", *arguments, **usual | environment)

    def peer(self, path="/ok", batch_size=50, tasks=200):
        url = self.http + path
        return self.process("benchmarks.peers", "pgqueuer", self.url, url, batch_size, tasks)

    def ask(self, path="/stats"):
        connection = HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request("GET", path)
            return json.load(connection.getresponse())
        finally:
            connection.close()

    def rate(self, expected, limit=None, clock_starts_by=math.inf):
        """Events a second from the first arrival to the last, so start-up counts for nobody.

        With a `limit` in seconds, a sender that is not done by then gets the rate it has reached.
        """
        wait = partial(holds_within, seconds=limit) if limit else wait_until
        is_done = wait(lambda: self.ask()["events"] >= expected)
        tally = self.ask()
        ended = tally["last"] if is_done else time.time()
        began = min(tally["first"], clock_starts_by)
        return (tally["events"] - tally["first_events"]) / (ended - began)

    def check_running(self, child):
        if child.poll() is not None:
            raise RuntimeError(f"a sender has exited:\n{(self.files / 'log').read_text()[-2000:]}")

    def value(self, query):
        return self.db.execute(query).fetchone()[0]

    def postgres_cpu_seconds(self):
        master = int((self.postgres.data / "postmaster.pid").read_text().split()[0])
        return sum(map(cpu_seconds, with_children(master)))

    def _receiver_is_up(self):
        with suppress(OSError):
            return self.ask()


def holds_within(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def wait_until(condition, seconds=900):
    if not holds_within(condition, seconds):
        raise TimeoutError("the benchmark is stuck")
    return True


def with_children(pid):
    return [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def cpu_seconds(pid):
    """Its own, and that of its finished children."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return 0
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
