"""What the relay is compared with. Both send the relay's own signed request.

`pgqueuer DATABASE URL BATCH TASKS`: a PgQueuer worker.
`inserting DATABASE "" BATCH TASKS`: one whose job inserts a row, outside any transaction.
`bare COUNT URL`: aiohttp with no database.
"""

import asyncio
import gc
import sys
import time
import uuid
from datetime import UTC, datetime

import aiohttp
import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Queries, QueueManager
from yarl import URL

from benchmarks.open_files import raise_open_files_limit
from outbox_relay.subscriptions.signing import new_secret, signer

sign = signer(new_secret())


def make_session():
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=10, connect=5),
    )


async def post(session, url, message_id, created_at, payload):
    head = f'{{"id":"{message_id}","type":"order.paid","timestamp":"{created_at}","data":'
    body, now = head.encode() + payload + b"}", str(int(time.time()))
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "peer/1.0",
        "webhook-id": message_id,
        "webhook-timestamp": now,
        "webhook-signature": sign(message_id, now, body),
        "webhook-attempt": "1",
    }
    async with session.post(url, data=body, headers=headers, allow_redirects=False) as response:
        response.raise_for_status()


async def pgqueuer(database_url, url, batch_size, tasks):
    manager = QueueManager(Queries(AsyncpgDriver(await asyncpg.connect(database_url))))
    async with make_session() as session:

        @manager.entrypoint("webhook")
        async def deliver(job):
            await post(session, url, f"{job.id:036}", job.created.isoformat(), job.payload)

        await manager.run(batch_size=int(batch_size), max_concurrent_tasks=int(tasks))


async def inserting(database_url, _, batch_size, tasks):
    manager = QueueManager(Queries(AsyncpgDriver(await asyncpg.connect(database_url))))
    async with asyncpg.create_pool(database_url, reset=_keep_as_it_is) as pool:

        @manager.entrypoint("webhook")
        async def store(job):
            await pool.execute("insert into effects values ($1)", f"{job.id:036}")

        await manager.run(batch_size=int(batch_size), max_concurrent_tasks=int(tasks))


async def _keep_as_it_is(conn):
    """asyncpg's own reset would cost the peer a round trip for each job."""


async def bare(count, url):
    left = iter(range(int(count)))
    message_id, now = str(uuid.uuid4()), datetime.now(UTC).isoformat()
    payload = b'{"pad":"%b"}' % (b"x" * 490)

    async def send(session):
        for _ in left:
            await post(session, url, message_id, now, payload)

    async with make_session() as session:
        await asyncio.gather(*(send(session) for _ in range(32)))


async def install_pgqueuer(database_url):
    conn = await asyncpg.connect(database_url)
    await Queries(AsyncpgDriver(conn)).install()
    await conn.close()


if __name__ == "__main__":
    raise_open_files_limit()
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)  # as `outbox-relay run` does
    name, source, url, *tuning = sys.argv[1:]
    uvloop.run(
        {"pgqueuer": pgqueuer, "inserting": inserting, "bare": bare}[name](
            source, URL(url), *tuning
        )
    )
