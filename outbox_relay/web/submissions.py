"""Makes a form take effect once, however often it is sent, and gives every sending the same answer.

The answer is kept sealed in Postgres, since it may hold a secret, and another process may get the
repeat. The page that the browser is sent to shows it.
"""

import asyncio
import hmac
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Literal

import msgspec
import psycopg
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute

from outbox_relay.admin.passes import digest
from outbox_relay.db.queries import load_queries
from outbox_relay.subscriptions.keyring import CannotOpen
from outbox_relay.web.errors import FAILURES, answer_failure, refuse
from outbox_relay.web.rendering import redirect
from outbox_relay.web.site import site_of

_SQL = load_queries("submissions")
_SHOWN_SECONDS = 120
_PATIENCE_SECONDS = 90  # with the first sending, whose process may have died
Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class Notice(msgspec.Struct):
    text: str
    tone: Literal["good", "warn", "bad"] = "good"
    quote: str | None = None  # an endpoint's own words
    to_copy: dict[str, str] = {}  # by label


_SENT_BEFORE = Notice("That form had been sent already, so nothing more was done.", "warn")


class Done(Response):
    """What a page's action returns once it has taken effect: where to go, and what to say there."""

    def __init__(self, path: str, text: str, *details: Any, **named: Any) -> None:
        super().__init__()
        self.path, self.notice = path, Notice(text, *details, **named)


def page_router(prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, route_class=_PageRoute)


async def is_own_form(request: Request) -> bool:
    sent = str((await request.form()).get("csrf", "")).encode(errors="replace")
    return not request.state.csrf or hmac.compare_digest(sent, request.state.csrf.encode())


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def handle_page(request: Request) -> Response:
            try:
                if request.method == "POST":
                    return await _carry_out_once(request, handle)
                request.state.notice = await _notice(request, request.query_params.get("done"))
                return await handle(request)
            except FAILURES as error:  # here, where the form can still be read
                return await answer_failure(request, error)

        return handle_page


async def _carry_out_once(request: Request, handle: Handler) -> Response:
    if not await is_own_form(request):
        whose = str((await request.form()).get("csrf", "")).partition(".")[0]
        if not request.state.csrf.startswith(f"{whose}."):
            message = "This form is of another account than the one that is now signed in"
            return await refuse(request, 403, message, keep=False)
        return await refuse(request, 403, "This form is from an earlier session")
    # Each form has a field `once`, which differs whenever its page is made.
    sent = [request.state.caller, str(request.url), (await request.form()).multi_items()]
    key = digest(repr(sent))
    while not await _run(request, "begin", digest=key):
        for first in await _run(request, "find", digest=key):
            if first["answer"]:
                path, _ = _open(request, first["answer"])
                return redirect(
                    request, path, done=key if first["age"] < _SHOWN_SECONDS else "before"
                )
            if first["age"] > _PATIENCE_SECONDS:
                message = "This form was sent before, and how that went is not known; look first"
                return await refuse(request, 400, message)
            await asyncio.sleep(0.1)
    response = None
    try:
        response = await handle(request)
    finally:
        if not isinstance(response, Done):
            with suppress(psycopg.Error):
                await _run(request, "forget", digest=key)
    if not isinstance(response, Done):
        return response
    answer = msgspec.json.encode([response.path, response.notice]).decode()
    sealed = site_of(request).keyring.seal(answer, request.state.caller)
    await _run(request, "finish", digest=key, answer=sealed)
    return redirect(request, response.path, done=key)


async def _notice(request: Request, key: str | None) -> Notice | None:
    if key == "before":
        return _SENT_BEFORE
    for found in await _run(request, "find", digest=key) if key else ():
        with suppress(CannotOpen):  # it is another session's
            if found["answer"] and found["age"] < _SHOWN_SECONDS:
                return _open(request, found["answer"])[1]
    return None


def _open(request: Request, sealed: str) -> tuple[str, Notice]:
    text = site_of(request).keyring.open(sealed, request.state.caller)
    return msgspec.json.decode(text, type=tuple[str, Notice])


async def _run(request: Request, query: str, **parameters: Any) -> list[Any]:
    def run() -> list[Any]:
        with site_of(request).reading.session(check_schema=False) as session:
            return session.rows(_SQL[query], **parameters)

    return await run_in_threadpool(run)
