"""Answers a refusal that no field is to blame for: as JSON in the API, and as a page elsewhere."""

import logging
from typing import Any

import psycopg
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from outbox_relay.db.connections import describe
from outbox_relay.errors import InvalidInput, NotFound, OutboxError, RateLimited
from outbox_relay.web.rendering import render
from outbox_relay.web.site import own_path, site_of
from outbox_relay.web.wording import for_customers

log = logging.getLogger(__name__)
FAILURES = (OutboxError, psycopg.Error, HTTPException, RequestValidationError)
_WORTH_SENDING_AGAIN = (401, 403, 409, 429, 503)


def is_api(request: Request) -> bool:
    return own_path(request).split("/")[1:2] == ["api"]


async def refuse(request: Request, status: int, message: str, keep: bool = True) -> Response:
    """A page keeps the form that was sent, so that nothing has to be typed again."""
    if is_api(request):
        challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        message = for_customers(message) if site_of(request).is_portal else message
        return JSONResponse({"error": message.encode(errors="replace").decode()}, status, challenge)
    unsent = None
    if (
        keep
        and request.method == "POST"
        and status in _WORTH_SENDING_AGAIN
        and _is_from_here(request)
    ):
        unsent = await request.form() if not own_path(request).startswith("/sign-") else None
    page = "sign_in" if status == 401 else "error"
    return render(request, page, status=status, message=message, unsent=unsent)


async def answer_failure(request: Request, error: Exception) -> Response:
    status, message = _judge(error)
    if site_of(request).is_portal and status in (409, 503):  # the cause is the operator's business
        log.error("the portal could not answer: %s", message)
        status, message = 503, "this is unavailable for the moment; try again shortly"
    response = await refuse(request, status, message)
    if isinstance(error, RateLimited):
        response.headers["Retry-After"] = str(error.seconds)
    elif isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _judge(error: Exception) -> tuple[int, str]:
    match error:
        case RequestValidationError():
            first = error.errors()[0]
            if first["type"] == "json_invalid":
                return 400, "the body is not JSON"
            where = ".".join(map(str, first["loc"][1:])) or "the body"
            return 400, f"{where}: {first['msg'].removeprefix('Value error, ')}"
        case HTTPException():
            return error.status_code, error.detail
        case psycopg.Error():
            return 503, f"the database failed: {describe(error)}"
        case RateLimited():
            return 429, str(error)
        case InvalidInput() | NotFound():
            return 404 if isinstance(error, NotFound) else 400, str(error)
    return 409, str(error)


def _is_from_here(request: Request) -> bool:
    """Otherwise another site could have its own form offered for sending."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    return request.headers.get("Origin", "").partition("://")[2] == request.headers.get("Host")


HANDLERS: dict[Any, Any] = dict.fromkeys(FAILURES, answer_failure)
