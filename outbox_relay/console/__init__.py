"""The web console and its JSON API: fronts on `Admin`, with no logic of their own."""

from pathlib import Path

import psycopg
from aiohttp import web
from aiohttp.typedefs import Handler

from outbox_relay.admin import Admin
from outbox_relay.connections import describe
from outbox_relay.console import api, auth, pages, subscription_pages
from outbox_relay.console.rendering import ADMIN, render
from outbox_relay.errors import InvalidInput, NotFound, OutboxError

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def make_app(admin: Admin, token: str) -> web.Application:
    app = web.Application(middlewares=[_explain_errors, auth.require_token])
    app[ADMIN], app[auth.TOKEN] = admin, token
    for routes in (auth.routes, api.routes(), pages.routes, subscription_pages.routes):
        app.add_routes(routes)
    app.router.add_static("/static", Path(__file__).parent / "static")
    app.on_response_prepare.append(_add_headers)
    return app


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


@web.middleware
async def _explain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPClientError as error:
        status, message = error.status, error.reason
    except OutboxError as error:
        status = {NotFound: 404, InvalidInput: 400}.get(type(error), 409)
        message = str(error)
    except psycopg.Error as error:
        status, message = 503, f"the database failed: {describe(error)}"
    if api.is_api(request):
        challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        return web.json_response({"error": message}, status=status, headers=challenge)
    return render(request, "sign_in" if status == 401 else "error", status=status, message=message)
