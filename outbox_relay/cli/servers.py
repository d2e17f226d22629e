"""The servers behind `listen`, `console` and `portal`."""

import asyncio
import secrets
import sys
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

import click
from aiohttp import web

from outbox_relay.cli import output
from outbox_relay.cli.output import say
from outbox_relay.errors import InvalidSignature
from outbox_relay.receiver.verification import verify
from outbox_relay.runtime.loops import on_stop_signals
from outbox_relay.runtime.serving import serve
from outbox_relay.settings import parse_address
from outbox_relay.subscriptions.signing import checker, new_secret
from outbox_relay.telemetry.logs import configure_logging
from outbox_relay.values.jsonable import to_json

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from outbox_relay.admin import Admin


def serve_listener(address: str, given_secret: str | None, status: int, as_json: bool) -> None:
    secret = given_secret or new_secret()
    checker(secret)  # refuses a malformed one

    async def receive(request: web.Request) -> web.Response:
        body, problem = await request.read(), None
        try:
            verify(body, request.headers, secret)
        except InvalidSignature as error:
            problem = str(error)
        message_id, text = request.headers.get("webhook-id"), body.decode(errors="replace")
        if as_json:
            click.echo(to_json({"id": message_id, "verified": not problem, "body": text}))
        else:
            verdict = f"REFUSED ({problem})" if problem else "verified"
            say(f"{time.strftime('%H:%M:%S')} {verdict} {message_id} {text}")
        return web.Response(status=401 if problem else status, text=problem)

    def announce(url: str) -> None:
        click.echo(f"Listening on {url}", err=True)
        if not given_secret:
            command = f"outbox-relay subscription add {url} --secret {secret}"
            click.echo(f"Subscribe with: {command}", err=True)

    app = web.Application(client_max_size=64 * 1024 * 1024)
    app.router.add_post("/{path:.*}", receive)
    asyncio.run(_serve_until_signalled(serve(app, parse_address(address)), announce))


def serve_console(address: str, prefix: str) -> None:
    from outbox_relay.web import console_app

    admin = _checked_admin()
    token = admin.settings.admin_token or secrets.token_urlsafe(24)

    def announce(url: str) -> None:
        say(f"The console is at {url}")
        if admin.settings.admin_token:
            return
        if sys.stdout.isatty():
            say(f"Sign in with this token: {token}")
        else:
            say("Its token is shown only on a terminal; set OUTBOX_ADMIN_TOKEN to sign in.")

    _serve_pages(console_app(admin, token), address, prefix, announce)


def serve_portal(address: str, prefix: str) -> None:
    from outbox_relay.web import portal_app

    def announce(url: str) -> None:
        say(f"The portal is at {url}; `outbox-relay portal-token issue TENANT` lets a customer in.")

    _serve_pages(portal_app(_checked_admin()), address, prefix, announce)


def _checked_admin() -> "Admin":
    configure_logging("info")
    admin = output.admin()
    admin.settings.encryption_keys()
    admin.event_types.list()  # fails now, and clearly, if the database is not right
    return admin


def _serve_pages(
    app: "ASGIApp", address: str, prefix: str, announce: Callable[[str], None]
) -> None:
    from outbox_relay.web.server import serve_asgi

    server = serve_asgi(app, parse_address(address), prefix)
    asyncio.run(_serve_until_signalled(server, announce))


async def _serve_until_signalled(
    server: AbstractAsyncContextManager[str], announce: Callable[[str], None]
) -> None:
    stop = asyncio.Event()
    on_stop_signals(stop.set)
    async with server as url:
        announce(url)
        await stop.wait()
