"""Webhook endpoints with an inbox, in a database that no failover of the outbox takes back."""

import asyncio
import json
import random
import threading
from collections import Counter
from concurrent.futures import Future

import psycopg
from aiohttp import web

from outbox_relay import receive_in_tx
from tests.faults.actors import effects


class Receiver:
    """Fails, stalls, and loses answers after it has applied them. Serves from its own thread."""

    def __init__(self, database_url, seed, use_inbox):
        self._database_url, self._use_inbox = database_url, use_inbox
        self._pick, self._conn = random.Random(seed), None
        self.consumers = {}
        self.applied = Counter()  # effects, by consumer
        self.requests = self.largest_batch = self.on_stale_terms = 0

    def __enter__(self):
        started, self._stop = Future(), Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(started)])
        self._thread.start()
        self._port = started.result(30)
        return self

    def __exit__(self, *_):
        self._stop.set_result(None)
        self._thread.join()
        if self._conn:
            self._conn.close()

    def url_of(self, consumer):
        return f"http://127.0.0.1:{self._port}/{consumer.name}/{consumer.terms.path}"

    async def _serve(self, started):
        app = web.Application()
        app.router.add_post("/{consumer}/{path}", self._handle)
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        started.set_result(runner.addresses[0][1])
        await asyncio.wrap_future(self._stop)
        await runner.cleanup()

    async def _handle(self, request):
        try:
            body = await request.read()
        except ConnectionError:  # the relay was killed, or gave up
            return web.Response(status=400)
        consumer, dice = self.consumers[request.match_info["consumer"]], self._pick.random()
        events = parsed if isinstance(parsed := json.loads(body), list) else [parsed]
        self._inspect(consumer, request, body, events)
        if dice < 0.02:
            return web.Response(status=500)
        if dice < 0.022:
            await asyncio.sleep(self._pick.uniform(0, 3))
        try:
            self._apply(consumer.name, events)
        except psycopg.OperationalError:
            self._conn = None
            return web.Response(status=503)
        await self._before_answering(events)
        if dice > 0.99 and request.transport:
            request.transport.abort()
        return web.Response(status=204)

    def _inspect(self, consumer, request, body, events):
        newest = max(event["data"]["emitted_at"] for event in events)
        sent = (int(request.match_info["path"]), len(events), body, request.headers)
        self.on_stale_terms += not any(terms.allow(*sent) for terms in consumer.terms_since(newest))
        self.requests += 1
        self.largest_batch = max(self.largest_batch, len(events))

    def _apply(self, name, events):
        conn = self._conn = self._conn or psycopg.connect(self._database_url, autocommit=True)
        with conn.transaction():
            new = [e for e in events if not self._use_inbox or receive_in_tx(conn, name, e["id"])]
            effects.record(conn, name, [(event["id"], event["data"]) for event in new])
        self.applied[name] += len(new)

    async def _before_answering(self, events):
        pass


class GatheringReceiver(Receiver):
    """Answers its batches all at once, when none has come for a while.

    By then the relay is renewing their leases, and it has more outcomes than one call can settle.
    """

    _latest = None

    async def _before_answering(self, events):
        if len(events) > 1:
            self._latest = asyncio.create_task(asyncio.sleep(self._pick.uniform(0.6, 1)))
            while not self._latest.done():
                await self._latest
