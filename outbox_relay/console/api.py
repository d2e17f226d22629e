"""The JSON API. One table gives both the routes and their OpenAPI description."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from aiohttp import web
from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from outbox_relay.admin import Admin
from outbox_relay.console import shapes as s
from outbox_relay.console.rendering import ADMIN
from outbox_relay.errors import InvalidInput
from outbox_relay.jsonable import from_json, to_json
from outbox_relay.version import VERSION


@dataclass(frozen=True)
class Operation:
    request: str  # method and path
    name: str  # of the method of `Admin` that does the work
    takes: type[BaseModel]
    gives: type[BaseModel]
    cursor: str | None = None  # for a list: the column that the next page starts from
    status: int = 200

    @property
    def method(self) -> str:
        return self.request.split()[0]

    @property
    def path(self) -> str:
        return f"/api{self.request.split()[1]}"

    @property
    def has_body(self) -> bool:
        return self.method in ("POST", "PATCH")


# fmt: off
OPERATIONS = [
    Operation("GET /status", "status", s.Nothing, s.Status),
    Operation("GET /subscriptions", "subscriptions.list", s.SubscriptionQuery,
              s.Page[s.Subscription], "cursor"),
    Operation("POST /subscriptions", "subscriptions.add", s.NewSubscription, s.Subscription,
              status=201),
    Operation("GET /subscriptions/{id}", "subscriptions.show", s.Nothing, s.Subscription),
    Operation("PATCH /subscriptions/{id}", "subscriptions.update", s.SubscriptionChange,
              s.Subscription),
    Operation("DELETE /subscriptions/{id}", "subscriptions.remove", s.Removal, s.Subscription),
    Operation("POST /subscriptions/{id}/pause", "subscriptions.pause", s.Nothing, s.Subscription),
    Operation("POST /subscriptions/{id}/resume", "subscriptions.resume", s.Nothing, s.Subscription),
    Operation("POST /subscriptions/{id}/retry", "subscriptions.retry", s.Nothing, s.Subscription),
    Operation("POST /subscriptions/{id}/rotate-secret", "subscriptions.rotate_secret", s.Rotation,
              s.Subscription),
    Operation("POST /subscriptions/{id}/test", "subscriptions.test", s.Nothing, s.TestResult),
    Operation("GET /events", "events.search", s.EventQuery, s.Page[s.Event], "seq"),
    Operation("POST /events/replay", "events.replay", s.Replay, s.Count),
    Operation("POST /events/erase", "events.erase", s.Erasure, s.Count),
    Operation("GET /events/{id}", "events.story", s.Nothing, s.Story),
    Operation("GET /dead-letters", "dead_letters.list", s.DeadLetterQuery,
              s.Page[s.DeadLetter], "id"),
    Operation("POST /dead-letters/replay", "dead_letters.replay", s.DeadLetterChoice, s.Count),
    Operation("POST /dead-letters/discard", "dead_letters.discard", s.DeadLetterChoice, s.Count),
    Operation("GET /dead-letters/{id}", "dead_letters.show", s.Nothing, s.DeadLetterStory),
]
# fmt: on
_FAILURES = {
    "400": "The request was refused.",
    "401": "The token is missing or wrong.",
    "404": "Nothing has that name or id.",
    "default": "The database or a key is not right.",
}


def is_api(request: web.Request) -> bool:
    return request.path.split("/")[1] == "api"


def routes() -> list[web.RouteDef]:
    return [
        web.get("/api/openapi.json", _describe),
        *(web.route(op.method, op.path, partial(_perform, op)) for op in OPERATIONS),
    ]


async def fetch_page(
    search: Callable[..., list[dict[str, Any]]], column: str, limit: int, **query: Any
) -> dict[str, Any]:
    rows = await asyncio.to_thread(search, limit=limit + 1, **query)
    next_cursor = rows[limit - 1][column] if len(rows) > limit else None
    return {"items": rows[:limit], "next_cursor": next_cursor}


async def _perform(operation: Operation, request: web.Request) -> web.Response:
    try:
        given = from_json(await request.read() or "{}") if operation.has_body else {**request.query}
    except (ValueError, RecursionError):
        raise InvalidInput("the body is not JSON") from None
    arguments = s.read(operation.takes, given)
    work = attrgetter(operation.name)(request.app[ADMIN])
    if operation.cursor:
        result = await fetch_page(work, operation.cursor, **arguments)
    else:
        result = await asyncio.to_thread(work, *request.match_info.values(), **arguments)
    body = {"count": result} if operation.gives is s.Count else result
    return web.json_response(body, status=operation.status, dumps=to_json)


async def _describe(request: web.Request) -> web.Response:
    return web.json_response(openapi(request.app[ADMIN]))


def openapi(admin: Admin) -> dict[str, Any]:
    mode: JsonSchemaMode = "validation"
    shapes: list[type[BaseModel]] = [
        s.Error,
        *(op.gives for op in OPERATIONS),
        *(op.takes for op in OPERATIONS),
    ]
    references, definitions = models_json_schema(
        [(shape, mode) for shape in shapes], ref_template="#/components/schemas/{model}"
    )

    def content(shape: type[BaseModel]) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": references[shape, mode]}}}

    paths: dict[str, dict[str, Any]] = {}
    for op in OPERATIONS:
        summary = (attrgetter(op.name)(admin).__doc__ or op.name).partition("\n")[0]
        responses = {
            code: {"description": why} | content(s.Error) for code, why in _FAILURES.items()
        }
        responses[str(op.status)] = {"description": "Done."} | content(op.gives)
        described = {"operationId": op.name, "summary": summary, "parameters": _parameters(op)}
        body = {"requestBody": content(op.takes)} if op.has_body else {}
        paths.setdefault(op.path, {})[op.method.lower()] = (
            described | body | {"responses": responses}
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "outbox-relay", "version": VERSION},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _parameters(operation: Operation) -> list[dict[str, Any]]:
    fields = {} if operation.has_body else operation.takes.model_json_schema()["properties"]
    parameters = [{"name": name, "in": "query", "schema": field} for name, field in fields.items()]
    if "{id}" in operation.path:
        parameters.append(
            {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
        )
    return parameters
