"""Serves a console or a portal from a thread of the test's own process."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from fastapi.routing import iter_route_contexts

from outbox_relay.settings import Address
from outbox_relay.web.server import serve_asgi

TOKEN = {"Authorization": "Bearer the-token"}


@contextmanager
def serving(app, prefix=""):
    started, stop = Future(), Future()

    async def serve():
        async with serve_asgi(app, Address("127.0.0.1", 0), prefix) as url:
            started.set_result(url)
            await asyncio.wrap_future(stop)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, serve())
        try:
            yield started.result(30)
        finally:
            stop.set_result(None)


def routes_of(app):
    """Every method and path template, but for the static files."""
    found = [route for route in iter_route_contexts(app.routes) if route.path != "/static"]
    return [(method, r.path_format) for r in found for method in sorted(r.methods - {"HEAD"})]
