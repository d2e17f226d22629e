"""What the API and the pages take."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.datastructures import FormData
from pydantic import BaseModel, ConfigDict, Field, model_validator

from outbox_relay.admin import Admin
from outbox_relay.subscriptions.reading import GivenSettings


async def _admin(request: Request) -> Admin:
    admin: Admin = request.app.state.admin
    return admin


async def _form(request: Request) -> FormData:
    return await request.form()


FormFields = Annotated[FormData, Depends(_form)]
TheAdmin = Annotated[Admin, Depends(_admin)]


def keywords(given: BaseModel) -> Any:
    """For `Admin`: what was given, and those defaults that are not None."""
    return {k: v for k, v in given if v is not None or k in given.model_fields_set}


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid")


class FromSearchForm(BaseModel):
    """A form sends its empty fields too, and a page's address may have more than its search."""

    @model_validator(mode="before")
    @classmethod
    def _keep_filled_fields(cls, given: dict[str, Any]) -> dict[str, Any]:
        known = {k: str(v).strip() for k, v in given.items() if k in cls.model_fields}
        return {name: value for name, value in known.items() if value}


class Paging(Shape):
    cursor: int | None = Field(None, ge=0, lt=2**63, description="A page's `next_cursor`.")
    limit: int = Field(50, ge=1, le=1000)

    def fetch(self, search: Callable[..., Sequence[Any]], cursor_column: str) -> dict[str, Any]:
        rows = search(**keywords(self) | {"limit": self.limit + 1})
        next_cursor = rows[self.limit - 1][cursor_column] if len(rows) > self.limit else None
        return {"items": rows[: self.limit], "next_cursor": next_cursor}


class SubscriptionQuery(Paging):
    search: str | None = None


class EventQuery(Paging):
    text: str | None = Field(None, description="An id, type, key, tenant or idempotency key.")
    type: str | None = None
    key: str | None = None
    tenant: str | None = None


class DeadLetterFilters(Shape):
    subscription: str | None = None
    error_code: str | None = None
    since: str | None = Field(None, description="2027-01-31T09:00Z, or 6h for six hours ago.")
    until: str | None = None


class DeadLetterQuery(Paging, DeadLetterFilters):
    replayed: bool = False


class DeadLetterChoice(DeadLetterFilters):
    ids: list[int | str] | None = None
    all: bool = False
    dry_run: bool = False


class Erasure(Shape):
    ids: list[str] | None = None
    key: str | None = None
    tenant: str | None = None
    dry_run: bool = False


class Replay(Erasure):
    subscription: str | None = None
    type: str | None = None
    since: str | None = None
    until: str | None = None
    all: bool = False
    new_ids: bool = False


_Settings: Any = GivenSettings  # made at run time, so a type checker cannot extend it


class NewSubscription(_Settings):  # type: ignore[misc]
    url: str


class SubscriptionChange(_Settings):  # type: ignore[misc]
    grace: str | None = Field(None, description="How long an old certificate stays a fallback.")


class Rotation(Shape):
    secret: str | None = None
    grace: str = "24h"


class Removal(Shape):
    force: bool = False
