"""Serves `/metrics`, `/healthz` and `/readyz`."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import psycopg
from aiohttp import web
from psycopg.rows import dict_row

from outbox_relay.db.connections import connect_async
from outbox_relay.db.deadlines import Deadline
from outbox_relay.db.queries import load_queries
from outbox_relay.runtime.serving import serve
from outbox_relay.settings import Settings
from outbox_relay.telemetry.metrics import Metrics
from outbox_relay.telemetry.stats import Report


class _Gauges:
    """Counting a large backlog is slow, so it gets at most a hundredth of the time."""

    def __init__(self, settings: Settings) -> None:
        self._url, self._retention = settings.database_url, settings.retention
        self.abandoned: dict[str, float] = {}
        self._values: dict[str, float] = {}
        self._fresh_until = 0.0
        self._lock = asyncio.Lock()

    async def read(self) -> dict[str, float]:
        async with self._lock:
            if time.monotonic() >= self._fresh_until:
                self._values, self.abandoned = {}, {}  # no figure is better than a stale one
                with suppress(psycopg.Error):
                    await self._refresh()
            return self._values

    async def _refresh(self) -> None:
        async with await connect_async(self._url) as conn:
            started = time.monotonic()
            async with Deadline(conn, 5):
                cursor = conn.cursor(row_factory=dict_row)
                await cursor.execute(load_queries("relay")["gauges"], binary=True)
                query = load_queries("relay")["abandoned"]
                abandoned = await conn.execute(query, [self._retention], binary=True)
            self.abandoned = dict(await abandoned.fetchall())
            self._values = {name: float(n) for name, n in (await cursor.fetchall())[0].items()}
            self._fresh_until = started + min(60, 100 * (time.monotonic() - started))


@asynccontextmanager
async def serve_telemetry(
    settings: Settings, reports: Callable[[], list[Report]]
) -> AsyncIterator[None]:
    if (address := settings.metrics_address) is None:
        yield
        return
    gauges = _Gauges(settings)

    async def metrics(_: web.Request) -> web.Response:
        values = await gauges.read()
        body = Metrics(reports(), values, gauges.abandoned).render()
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4"})

    async def healthz(_: web.Request) -> web.Response:
        alive = not any(report.stuck for report in reports())
        return web.json_response({"alive": alive}, status=200 if alive else 503)

    async def readyz(_: web.Request) -> web.Response:
        current = reports()
        ready = all(report.ready and not report.stuck for report in current)
        state = {"ready": ready, "listening": all(report.listening for report in current)}
        return web.json_response(state, status=200 if ready else 503)

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", metrics), web.get("/healthz", healthz), web.get("/readyz", readyz)]
    )
    async with serve(app, address):
        yield
