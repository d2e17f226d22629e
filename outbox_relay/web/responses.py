"""How the API's JSON is read and written, and the shapes that only the API has."""

import json
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar, get_type_hints

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, create_model

from outbox_relay.admin import records
from outbox_relay.subscriptions import model
from outbox_relay.values.jsonable import from_json, to_json
from outbox_relay.web.numbering import without_numbers
from outbox_relay.web.site import site_of

T = TypeVar("T")


class Json(JSONResponse):
    """The same JSON as the commands print."""

    def render(self, content: Any) -> bytes:
        self.content = content
        return to_json(content).encode()


class _JsonRequest(Request):
    async def body(self) -> bytes:
        return await super().body() or b"{}"

    async def json(self) -> Any:
        try:
            return from_json(await self.body())
        except (ValueError, RecursionError) as error:
            raise json.JSONDecodeError(str(error), "", 0) from None


class JsonRoute(APIRoute):
    """Reads any body as JSON, as `curl -d` needs, and keeps all the digits of its numbers."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            headers = [(b"content-type", b"application/json"), *request.scope["headers"]]
            response = await handle(
                _JsonRequest({**request.scope, "headers": headers}, request.receive)
            )
            if site_of(request).is_portal and isinstance(response, Json):
                return Json(without_numbers(response.content), response.status_code)
            return response

        return handle_as_json


class Page(BaseModel, Generic[T]):
    items: list[T]
    next_cursor: int | str | None


class Token(BaseModel):
    token: str


class Count(BaseModel):
    count: int


class Error(BaseModel):
    error: str


def _in_json(name: str, hint: Any) -> tuple[Any, Any]:
    forms: dict[Any, Any] = {
        model.Duration: float,  # seconds
        model.Durations: list[float],
        model.Names: list[str],
        model.Tenant: str,
        model.Client: model.OAuth2,
    }
    if variables := getattr(hint, "__parameters__", ()):
        hint = hint[tuple(forms[variable] for variable in variables)]
    return hint, None if name in ("secret", "starting_seq", "cursor") else ...


_FIELDS: Any = {
    name: _in_json(name, hint) for name, hint in get_type_hints(records.Subscription).items()
}
Subscription: Any = create_model("Subscription", **_FIELDS)


class SubscriptionPage(Page[Subscription]):
    previous_cursor: int | str | None
    total: int
