"""Reads a subscription's fields as people write them. Their rules are the table's."""

import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError

from outbox_relay.admin.access import Row
from outbox_relay.errors import InvalidInput
from outbox_relay.jsonable import from_json, to_json
from outbox_relay.labels import label_text
from outbox_relay.settings import split_commas
from outbox_relay.times import parse_duration


def read_json(value: Any) -> Any:
    """Text is JSON, and anything else is the value itself."""
    try:
        return from_json(value if isinstance(value, str) else to_json(value))
    except RecursionError:
        raise InvalidInput("is nested too deep") from None
    except (ValueError, TypeError):
        raise InvalidInput('must be JSON, such as {"status": "paid"}') from None


def _from_header_lines(value: Any) -> Any:
    lines = value.splitlines() if isinstance(value, str) else value
    if not isinstance(lines, list | tuple):
        return value
    pairs = [str(line).partition(":") for line in lines if str(line).strip()]
    if not all(colon for _, colon, _ in pairs):
        raise InvalidInput("write each as Name: value")
    return {name.strip(): text.strip() for name, _, text in pairs}


Interval = Annotated[
    timedelta,
    BeforeValidator(parse_duration, json_schema_input_type=str | float),
    PlainSerializer(lambda duration: f"{duration.total_seconds():f} s"),
]
Names = Annotated[list[str], BeforeValidator(split_commas)]
Tenant = Annotated[str, BeforeValidator(lambda value: label_text("tenant", value))]


class SubscriptionFields(BaseModel):
    """Only the fields that are given are written. Null clears one."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    name: str | None = None
    description: str | None = None
    url: str | None = None
    event_types: Names | None = None
    filter: Annotated[Any, BeforeValidator(read_json)] = None
    tenant: Tenant | None = None
    self_service: bool | None = None
    starting_seq: int | None = None
    active: bool | None = None
    secret: str | None = None
    envelope: str | None = None
    body_signature: str | None = None
    header_prefix: str | None = None
    headers: Annotated[dict[str, str], BeforeValidator(_from_header_lines)] | None = None
    ordered: bool | None = None
    hold_on_dead_letter: bool | None = None
    batch_size: int | None = None
    timeout: Interval | None = None
    max_attempts: int | None = None
    retry_schedule: Annotated[list[Interval], BeforeValidator(split_commas)] | None = None
    retry_client_errors: bool | None = None
    rate_limit: float | None = None
    max_in_flight: int | None = None
    client_cert_pem: str | None = None
    client_key_ref: str | None = None
    client_key_ciphertext: str | None = None
    client_key_pem: str | None = Field(None, description="Encrypted with KMS, and never stored.")
    ca_pem: str | None = None
    pinned_cert_sha256: Names | None = None


def read_fields(given: Row) -> Row:
    try:
        parsed = SubscriptionFields(**given)
        fields = parsed.model_dump(mode="json", exclude_unset=True, exclude={"filter"})
    except ValidationError as error:
        first = error.errors()[0]
        unknown = first["type"] == "extra_forbidden"
        reason = "no such field" if unknown else first["msg"].removeprefix("Value error, ")
        raise InvalidInput(f"{first['loc'][0]}: {reason}") from None
    except ValueError:
        raise InvalidInput("a field holds a value that cannot be stored") from None
    # These reach the table sealed, so it cannot check them.
    if any(re.search(r"[\0-\x08\n-\x1f\x7f]", v) for v in (fields.get("headers") or {}).values()):
        raise InvalidInput("the values of headers must have no line breaks or control characters")
    return fields | ({"filter": parsed.filter} if "filter" in given else {})
