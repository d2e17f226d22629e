"""What the API takes."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from outbox_relay.subscriptions.model import FIELDS
from outbox_relay.subscriptions.reading import settings_model

_TIME = "2027-01-31T09:00Z, or 6h for six hours ago."


def keywords(given: BaseModel) -> Any:
    """For `Admin`: what was given, and those defaults that are not None."""
    return {k: v for k, v in given if v is not None or k in given.model_fields_set}


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Paging(Shape):
    limit: int = Field(50, ge=1, le=1000)
    cursor: str | None = Field(None, description="A page's `next_cursor`.")


class Times(Shape):
    since: str | None = Field(None, description=_TIME)
    until: str | None = Field(None, description=_TIME)


class StatusQuery(Shape):
    limit: int | None = Field(None, ge=1, le=1000, description="Of the worst subscriptions.")


class SubscriptionQuery(Paging):
    before: str | None = Field(None, description="A page's `previous_cursor`.")
    search: str | None = None
    tenant: str | None = None
    health: str | None = None


class EventQuery(Paging, Times):
    text: str | None = Field(None, description="An id, type, key, tenant or idempotency key.")
    type: str | None = None
    key: str | None = None
    tenant: str | None = None
    subscription: str | None = None
    status: str | None = None


class DeliveryQuery(Paging, Times):
    subscription: str | None = None
    status: str | None = Field(None, description="Or `retrying`: pending, and has failed.")
    type: str | None = None


class DeadLetterFilters(Times):
    subscription: str | None = None
    error_code: str | None = None
    through: int | None = Field(None, ge=0, lt=2**63, description="The newest id to include.")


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


class Replay(Erasure, Times):
    subscription: str | None = None
    type: str | None = None
    all: bool = False
    new_ids: bool = False


def subscription_shapes(for_tenants: bool) -> tuple[Any, Any]:
    """Of a new one, and of a change."""
    names = [name for name, field in FIELDS.items() if field.setting.for_tenants or not for_tenants]
    grace = Field(None, description="For an old client certificate, or kind of signature.")
    return (
        settings_model("NewSubscription", names, url=(str, ...)),
        settings_model("SubscriptionChange", names, grace=(str | None, grace)),
    )


class Rotation(Shape):
    secret: str | None = None
    grace: str = "24h"


class Resumption(Shape):
    skip_backlog: bool = False


class Recovery(Shape):
    since: str = Field(description=_TIME)
    dry_run: bool = False


class Resending(Shape):
    new_id: bool = False


class Removal(Shape):
    force: bool = False


class Publication(Shape):
    description: str | None = None
    json_schema: Any = Field(None, alias="schema")
    example: Any = None


class OfTenant(Shape):
    tenant: str


class PortalTokenRequest(OfTenant):
    ttl: str = "1h"
