"""The API takes a bearer token. A browser trades the token for a signed cookie, once."""

import hmac
import re
import secrets
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from outbox_relay.console.api import is_api
from outbox_relay.console.rendering import CSRF, render

TOKEN = web.AppKey("token", str)
_COOKIE = "outbox_session"
_SESSION_SECONDS = 12 * 3600
_OTHER_SITES = ("cross-site", "same-site")
routes = web.RouteTableDef()


@web.middleware
async def require_token(request: web.Request, handler: Handler) -> web.StreamResponse:
    signing_in = (request.method, request.path) == ("POST", "/sign-in")
    if request.path.startswith("/static/"):  # the sign-in page needs its styles
        return await handler(request)
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer" and _same(request, bearer.strip(), request.app[TOKEN]):
        request[CSRF] = "bearer"  # no other site can make a browser send this header
        return await handler(request)

    if request.method == "POST" and request.headers.get("Sec-Fetch-Site") in _OTHER_SITES:
        raise web.HTTPForbidden(reason="This form was sent from another site")
    if not signing_in:
        session = request.cookies.get(_COOKIE, "")
        if is_api(request) or not _is_valid(request, session):
            raise web.HTTPUnauthorized(reason="The admin token is needed")
        request[CSRF] = _sign(request, f"form {session}")
        if request.method == "POST":
            sent = str((await request.post()).get("csrf", ""))
            if not _same(request, sent, request[CSRF]):
                raise web.HTTPForbidden(reason="This form is stale; reload its page")
    return await handler(request)


@routes.post("/sign-in")
async def sign_in(request: web.Request) -> web.Response:
    form = await request.post()
    wanted = str(form.get("next", ""))
    if not re.fullmatch(r"/(?![/\\]|sign-)[!-~]*", wanted):  # a path here, never another site
        wanted = "/"
    if not _same(request, str(form.get("token", "")).strip(), request.app[TOKEN]):
        return render(request, "sign_in", status=401, refused=True, next=wanted)
    claim = f"{int(time.time()) + _SESSION_SECONDS}.{secrets.token_hex(8)}"
    response = web.Response(status=303, headers={"Location": wanted})
    response.set_cookie(
        _COOKIE,
        f"{claim}.{_sign(request, claim)}",
        max_age=_SESSION_SECONDS,
        httponly=True,
        samesite="Lax",
        secure=request.secure or request.headers.get("Origin", "").startswith("https:"),
    )
    return response


@routes.post("/sign-out")
async def sign_out(_: web.Request) -> web.Response:
    response = web.Response(status=303, headers={"Location": "/"})
    response.del_cookie(_COOKIE)
    return response


def _is_valid(request: web.Request, session: str) -> bool:
    parts = re.fullmatch(r"(([0-9]{1,12})\.\w+)\.(\w+)", session)
    if not parts or not _same(request, parts[3], _sign(request, parts[1])):
        return False
    return int(parts[2]) > time.time()


def _sign(request: web.Request, text: str) -> str:
    return hmac.digest(request.app[TOKEN].encode(), text.encode(errors="replace"), "sha256").hex()


def _same(request: web.Request, given: str, expected: str) -> bool:
    """In constant time, whatever their lengths."""
    return hmac.compare_digest(_sign(request, given), _sign(request, expected))
