"""The API takes a bearer token. A browser trades the token for a signed cookie, once."""

import hmac
import re
import secrets
import time
from typing import Annotated

from fastapi import APIRouter, Depends, Form, HTTPException, Request, Response
from starlette.middleware.base import RequestResponseEndpoint

from outbox_relay.web.errors import is_api, refuse
from outbox_relay.web.rendering import redirect, render

_COOKIE = "outbox_session"
_SESSION_SECONDS = 12 * 3600
_OTHER_SITES = ("cross-site", "same-site")
_BEARER = "bearer"  # in place of a form's token: no other site can make a browser send that header
router = APIRouter()


async def require_token(request: Request, proceed: RequestResponseEndpoint) -> Response:
    """Before routing, so that no route can be added without it."""
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    session, path = request.cookies.get(_COOKIE, ""), request.scope["path"]
    if scheme.lower() == "bearer" and _same(request, bearer.strip(), request.app.state.token):
        request.state.csrf = _BEARER
    elif request.method == "POST" and request.headers.get("Sec-Fetch-Site") in _OTHER_SITES:
        return refuse(request, 403, "This form was sent from another site")
    elif path.startswith("/static/") or (request.method, path) == ("POST", "/sign-in"):
        pass
    elif not is_api(request) and _is_valid(request, session):
        request.state.csrf = _sign(request, f"form {session}")
    else:
        return refuse(request, 401, "The admin token is needed")
    return await proceed(request)


async def check_form(request: Request) -> None:
    if request.method == "POST" and request.state.csrf != _BEARER:
        sent = str((await request.form()).get("csrf", ""))
        if not _same(request, sent, request.state.csrf):
            raise HTTPException(403, "This form is stale; reload its page")


@router.post("/sign-in")
def sign_in(
    request: Request, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = ""
) -> Response:
    if not re.fullmatch(r"/(?![/\\]|sign-)[!-~]*", next):  # a path here, never another site
        next = "/"
    if not _same(request, token.strip(), request.app.state.token):
        return render(request, "sign_in", status=401, refused=True, next=next)
    claim = f"{int(time.time()) + _SESSION_SECONDS}.{secrets.token_hex(8)}"
    response = redirect(next)
    response.set_cookie(
        _COOKIE,
        f"{claim}.{_sign(request, claim)}",
        max_age=_SESSION_SECONDS,
        httponly=True,
        samesite="lax",
        secure="https" in (request.url.scheme, request.headers.get("Origin", "")[:5]),
    )
    return response


@router.post("/sign-out", dependencies=[Depends(check_form)])
def sign_out() -> Response:
    response = redirect("/")
    response.delete_cookie(_COOKIE)
    return response


def _is_valid(request: Request, session: str) -> bool:
    parts = re.fullmatch(r"(([0-9]{1,12})\.\w+)\.(\w+)", session)
    if not parts or not _same(request, parts[3], _sign(request, parts[1])):
        return False
    return int(parts[2]) > time.time()


def _sign(request: Request, text: str) -> str:
    key = request.app.state.token.encode()
    return hmac.digest(key, text.encode(errors="replace"), "sha256").hex()


def _same(request: Request, given: str, expected: str) -> bool:
    """In constant time, whatever their lengths."""
    return hmac.compare_digest(_sign(request, given), _sign(request, expected))
