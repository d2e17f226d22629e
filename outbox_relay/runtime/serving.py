"""Runs an aiohttp application on an address."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ssl import SSLContext

from aiohttp import web
from yarl import URL

from outbox_relay.errors import OutboxError
from outbox_relay.settings import Address


@asynccontextmanager
async def serve(
    app: web.Application, address: Address, tls: SSLContext | None = None
) -> AsyncIterator[str]:
    """Yields the base URL, which holds the real port if port 0 was asked for."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *address, ssl_context=tls, backlog=1024).start()
        except OSError as error:
            raise cannot_listen(address, error) from None
        yield base_url(address, runner.addresses[0][1], is_secure=bool(tls))
    finally:
        await runner.cleanup()


def cannot_listen(address: Address, error: OSError) -> OutboxError:
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return OutboxError(f"cannot listen on {address.host}:{address.port}: {reason}")


def base_url(address: Address, port: int, is_secure: bool = False) -> str:
    return str(URL.build(scheme="https" if is_secure else "http", host=address.host, port=port))
