"""Answers a refusal: as JSON in the API, and as a page elsewhere."""

from typing import Any

import psycopg
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from outbox_relay.db.connections import describe
from outbox_relay.errors import InvalidInput, NotFound, OutboxError
from outbox_relay.web.rendering import render


def is_api(request: Request) -> bool:
    return request.url.path.split("/")[1] == "api"


def refuse(request: Request, status: int, message: str) -> Response:
    if is_api(request):
        challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        return JSONResponse({"error": message.encode(errors="replace").decode()}, status, challenge)
    return render(request, "sign_in" if status == 401 else "error", status=status, message=message)


def _invalid_request(request: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return refuse(request, 400, "the body is not JSON")
    where = ".".join(map(str, first["loc"][1:])) or "the body"
    return refuse(request, 400, f"{where}: {first['msg'].removeprefix('Value error, ')}")


HANDLERS: dict[Any, Any] = {
    RequestValidationError: _invalid_request,
    HTTPException: lambda request, error: refuse(request, error.status_code, error.detail),
    InvalidInput: lambda request, error: refuse(request, 400, str(error)),
    NotFound: lambda request, error: refuse(request, 404, str(error)),
    OutboxError: lambda request, error: refuse(request, 409, str(error)),
    psycopg.Error: lambda request, e: refuse(request, 503, f"the database failed: {describe(e)}"),
}
