"""The demo's parts: Postgres, a shop that emits, two relays, and a receiver with an inbox."""

import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any
from uuid import UUID

import psycopg

from outbox_relay.admin import Admin
from outbox_relay.db.connections import connect
from outbox_relay.db.queries import load_queries
from outbox_relay.errors import OutboxError
from outbox_relay.producer.emit import emit_in_tx
from outbox_relay.receiver.inbox import receive_in_tx
from outbox_relay.receiver.verification import verify
from outbox_relay.subscriptions.signing import new_secret
from outbox_relay.testing import RecordedRequest, RecordingReceiver, ThrowawayPostgres

_SQL = load_queries("demo")


class Stage:
    def __init__(self, stack: ExitStack) -> None:
        url = stack.enter_context(ThrowawayPostgres()).url
        self._settings = {
            "database_url": url,
            "encryption_key": secrets.token_hex(32),
            "allow_networks": "127.0.0.1/32",
            "lease": "2s",  # these three are shorter than usual, so that nobody has to wait
            "tick": "500ms",
            "retry_schedule": "300ms",
        }
        self.admin = Admin(None, **self._settings)
        self.admin.migrate()
        self.shop = stack.enter_context(connect(url))
        self.shop.execute(_SQL["tables"])
        self._warehouse = stack.enter_context(connect(url))
        self.secret = new_secret()
        self.failures_to_come, self.delay = 0, 0.0
        self.receiver = stack.enter_context(RecordingReceiver(self._receive))
        self._logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2)]  # noqa: SIM115
        self.relays = [self._start_relay(stack, log) for log in self._logs]
        _wait_until(self._relays_are_up, "the relays to start")

    def place_order(self, order_id: int, commit: bool = True) -> UUID:
        with self.shop.transaction(force_rollback=not commit):
            return _place(self.shop, order_id)

    def place_orders(self, order_ids: Iterable[int]) -> None:
        with self.shop.transaction():
            for order_id in order_ids:
                _place(self.shop, order_id)

    def requests_for(self, event_id: UUID) -> list[RecordedRequest]:
        return [r for r in self.receiver.requests if r.headers["webhook-id"] == str(event_id)]

    def count(self, what: str) -> int:
        return int(self.shop.execute(_SQL[what]).fetchall()[0][0])

    def wait_until_idle(self) -> None:
        _wait_until(lambda: not self.count("backlog"), "deliveries to finish")

    async def _receive(self, request: RecordedRequest) -> int:
        verify(request.body, request.headers, self.secret)
        if self.failures_to_come:
            self.failures_to_come -= 1
            return 503
        with self._warehouse.transaction():
            if receive_in_tx(self._warehouse, "warehouse", request.headers["webhook-id"]):
                self._warehouse.execute(_SQL["ship"], [request.json["data"]["id"]])
        await asyncio.sleep(self.delay)
        return 200

    def _start_relay(self, stack: ExitStack, log: IO[str]) -> subprocess.Popen[bytes]:
        environment = {f"OUTBOX_{name.upper()}": value for name, value in self._settings.items()}
        relay = subprocess.Popen(
            # -P, so that no file in the current directory stands in for a module.
            [sys.executable, "-P", "-m", "outbox_relay", "run"],
            env=dict(os.environ) | environment,
            stderr=log,
        )
        stack.callback(relay.wait)
        stack.callback(relay.kill)
        return relay

    def _relays_are_up(self) -> bool:
        for relay, log in zip(self.relays, self._logs, strict=True):
            if relay.poll() is not None:
                log.seek(0)
                last_line = log.read().strip().rpartition("\n")[2]
                raise OutboxError(f"a relay of the demo could not start: {last_line}")
        return len(self.admin.status()["relays"]) == len(self.relays)


@contextmanager
def set_stage() -> Iterator[Stage]:
    # The user's own settings must not lead the demo to their database or their collector.
    for name in list(os.environ):
        if name.upper().startswith(("OUTBOX_", "OTEL_", "PG")) and name != "OUTBOX_POSTGRES_BIN":
            del os.environ[name]
    with ExitStack() as stack:
        yield Stage(stack)


def _place(conn: psycopg.Connection[Any], order_id: int) -> UUID:
    conn.execute(_SQL["order"], [order_id])
    return emit_in_tx(conn, "order.paid", {"id": order_id}, key=f"order-{order_id}")


def _wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 20
    while not condition():
        if time.monotonic() > deadline:
            raise OutboxError(f"the demo gave up waiting for {what}")
        time.sleep(0.05)
