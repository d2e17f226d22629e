"""Runs an ASGI application on an address."""

import asyncio
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import uvicorn
from starlette.routing import Mount, Router
from starlette.types import ASGIApp

from outbox_relay.runtime.serving import base_url, cannot_listen
from outbox_relay.settings import Address


@asynccontextmanager
async def serve_asgi(app: ASGIApp, address: Address, prefix: str = "") -> AsyncIterator[str]:
    """Yields the base URL. The server has a thread, so that it leaves signals to the caller."""
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise cannot_listen(address, error) from None
    if prefix := prefix.strip().strip("/"):
        app, prefix = Router([Mount(f"/{prefix}", app)]), f"/{prefix}"
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with listener, ThreadPoolExecutor(1) as thread:
        running = thread.submit(server.run, [listener])
        try:
            yield base_url(address, listener.getsockname()[1]) + prefix
        finally:
            server.should_exit = True
            await asyncio.wrap_future(running)
