"""Who may come in. The API takes a bearer token, and a browser trades one for a session."""

import hmac
import re
from contextlib import AsyncExitStack
from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.middleware.base import RequestResponseEndpoint

from outbox_relay.admin.passes import digest
from outbox_relay.web.errors import FAILURES, answer_failure, is_api, refuse
from outbox_relay.web.rendering import redirect, render
from outbox_relay.web.site import own_path, site_of
from outbox_relay.web.submissions import is_own_form

_CONSOLE_SESSION = timedelta(hours=12)
_COOKIE_SECONDS = 7 * 86400  # the session itself ends when Postgres says so
_NO_SESSION = "none"
_OTHER_SITES = ("cross-site", "same-site")
router = APIRouter()


async def admit(request: Request, proceed: RequestResponseEndpoint) -> Response:
    """Before routing, so that no route can be added without it."""
    site, path = site_of(request), own_path(request)
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    bearer = bearer.strip() if scheme.lower() == "bearer" else ""
    if (
        not bearer
        and request.method == "POST"
        and request.headers.get("Sec-Fetch-Site") in _OTHER_SITES
    ):
        return await refuse(request, 403, "This form was sent from another site", keep=False)
    if path.startswith("/static/") or (request.method, path) == ("POST", "/sign-in"):
        return await proceed(request)
    if bearer and site.admin_token and _is_same(bearer, site.admin_token):
        return await proceed(_let_in(request, "", bearer, has_cookie=False))

    # A page goes by its cookie, since a proxy in front may add a bearer token of its own.
    cookie = "" if is_api(request) else _cookie(request)
    passes = site.sessions() if cookie or not site.is_portal else site.portal_tokens
    text = cookie or (bearer if site.is_portal else "")
    try:
        async with AsyncExitStack() as stack:
            tenant = None if text in site.ended else passes.holder(text)
            if tenant:
                await stack.enter_async_context(site.turns.take(tenant))
            if tenant is not None and await run_in_threadpool(passes.stands, text):
                return await proceed(_let_in(request, tenant, text, has_cookie=bool(cookie)))
            if tenant:
                site.ended.append(text)
    except FAILURES as error:
        return await answer_failure(request, error)
    return await refuse(request, 401, "the token is missing, wrong, expired or revoked")


def _let_in(request: Request, tenant: str, credential: str, has_cookie: bool) -> Request:
    request.state.tenant, request.state.caller = tenant, digest(f"caller {credential}")
    # No other site can make a browser send a bearer token.
    request.state.csrf = (
        f"{digest(tenant)[:16]}.{digest(f'form {credential}')}" if has_cookie else ""
    )
    return request


@router.get("/sign-in")
def signed_in_already(request: Request) -> Response:
    return redirect(request, "")


@router.post("/sign-in")
async def sign_in(
    request: Request,
    token: Annotated[str, Form()] = "",
    next: Annotated[str, Form()] = "",
    unsent: Annotated[bool, Form()] = False,
) -> Response:
    """With `unsent`, the other fields are of a form that was sent after its session had ended."""
    if not re.fullmatch(r"/(?![/\\]|sign-)[!-~]*", next):  # a path here, never another site
        next = "/"
    if not (session := await _open_session(request, token.strip())):
        form = await request.form() if unsent else None
        refused = render(request, "sign_in", status=401, refused=True, next=next, unsent=form)
        _set_cookie(request, refused, "")  # it may be another tenant's
        return refused
    response = redirect(request, next[1:], status=307 if unsent else 303)
    _set_cookie(request, response, session)
    return response


async def _open_session(request: Request, token: str) -> str | None:
    site = site_of(request)
    if site.admin_token:
        is_right = _is_same(token, site.admin_token)
        return (
            await run_in_threadpool(site.sessions().issue, _CONSOLE_SESSION) if is_right else None
        )
    if token in site.ended or not (tenant := site.portal_tokens.holder(token)):
        return None
    async with site.turns.take(tenant):
        if not (session := await run_in_threadpool(site.sessions(tenant).issue, parent=token)):
            site.ended.append(token)
        return session


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    if not await is_own_form(request):
        return await refuse(request, 403, "This page is from an earlier session")
    site, response = site_of(request), redirect(request, "")
    await run_in_threadpool(site.sessions().end, _cookie(request))
    _set_cookie(request, response, "")
    return response


def _cookie(request: Request) -> str:
    """The first of that name, which is this site's if another is at a shorter path of the host."""
    sent = "; ".join(request.headers.getlist("Cookie"))
    found = re.search(rf"(?:^|; *){site_of(request).cookie}=([^;]*)", sent)
    return found[1] if found and found[1] != _NO_SESSION else ""


def _set_cookie(request: Request, response: Response, session: str) -> None:
    response.set_cookie(
        site_of(request).cookie,
        session
        or _NO_SESSION,  # not deleted, or that of a site at a shorter path would take its place
        max_age=_COOKIE_SECONDS,
        path=None,  # so the browser takes this page's directory, whatever prefix that has
        httponly=True,
        samesite="lax",
        secure="https" in (request.url.scheme, request.headers.get("Origin", "")[:5]),
    )


def _is_same(given: str, expected: str) -> bool:
    """In constant time, whatever their lengths."""
    return hmac.compare_digest(digest(given), digest(expected))
