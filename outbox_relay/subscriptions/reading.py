"""Reads a subscription's settings as people write them."""

import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, ConfigDict, PlainSerializer, ValidationError, create_model

from outbox_relay.errors import InvalidInput
from outbox_relay.settings import split_commas
from outbox_relay.subscriptions import model
from outbox_relay.subscriptions.transforms import Transform
from outbox_relay.values.jsonable import from_json, to_json
from outbox_relay.values.labels import label_text
from outbox_relay.values.times import parse_duration, split_durations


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


def _from_option_lines(value: Any) -> Any:
    if isinstance(value, str):
        if value.lstrip().startswith("{"):
            return read_json(value)
        value = value.splitlines()
    if not isinstance(value, list | tuple):
        return value
    pairs = [str(line).partition("=") for line in value if str(line).strip()]
    if not all(equals for _, equals, _ in pairs):
        raise InvalidInput("write each as name=value")
    return {name.strip(): text.strip() for name, _, text in pairs}


def _check_headers(headers: dict[str, str]) -> dict[str, str]:
    # They reach the table sealed, so it cannot check them.
    if any(re.search(r"[\0-\x08\n-\x1f\x7f]", value) for value in headers.values()):
        raise InvalidInput("values must have no line breaks or control characters")
    return headers


def _check_certificates(pem: str) -> str:
    from cryptography import x509

    try:
        if "PRIVATE KEY" not in pem:  # which the table refuses by name
            x509.load_pem_x509_certificates(pem.encode("ascii", "ignore"))
    except (ValueError, x509.InvalidVersion):
        raise InvalidInput("holds no readable PEM certificate") from None
    return pem


def _check_transform(expression: str) -> str:
    Transform(expression)
    return expression


_Interval = Annotated[
    timedelta,
    BeforeValidator(parse_duration, json_schema_input_type=str | float),
    PlainSerializer(lambda duration: f"{duration.total_seconds():f} s"),
]
_READERS: dict[Any, Any] = {
    model.Duration: _Interval,
    model.Durations: Annotated[list[_Interval], BeforeValidator(split_durations)],
    model.Names: Annotated[list[str], BeforeValidator(split_commas)],
    model.Tenant: Annotated[str, BeforeValidator(lambda value: label_text("tenant", value))],
    model.Headers: Annotated[
        dict[str, str], BeforeValidator(_from_header_lines), pydantic.AfterValidator(_check_headers)
    ],
    model.Options: Annotated[
        dict[str, str | bool | int | float | None], BeforeValidator(_from_option_lines)
    ],
    model.Client: Annotated[model.OAuth2, BeforeValidator(_from_option_lines)],
    model.Json: Annotated[Any, BeforeValidator(read_json)],
}
_CHECKED: dict[str, Any] = {
    "ca_pem": Annotated[str, pydantic.AfterValidator(_check_certificates)],
    "client_cert_pem": Annotated[str, pydantic.AfterValidator(_check_certificates)],
    "transform": Annotated[str, pydantic.AfterValidator(_check_transform)],
}
_DEFINITIONS: dict[str, Any] = {
    name: (
        _CHECKED.get(name, _READERS.get(field.kind, field.kind)) | None,
        pydantic.Field(None, description=field.setting.help),
    )
    for name, field in model.FIELDS.items()
}


def settings_model(name: str, fields: Iterable[str], **more: Any) -> Any:
    return create_model(
        name,
        __config__=ConfigDict(extra="forbid", allow_inf_nan=False),
        __doc__="Only the settings that are given are written. Null clears one.",
        **{field: _DEFINITIONS[field] for field in fields} | more,
    )


_GivenSettings = settings_model("GivenSettings", model.FIELDS)
_DOCUMENTS = {name for name, field in model.FIELDS.items() if field.kind is model.Json}


def read_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The given settings, as JSON for the table's columns."""
    try:
        parsed = _GivenSettings(**given)
        plain: dict[str, Any] = parsed.model_dump(
            mode="json", exclude_unset=True, exclude=_DOCUMENTS
        )
    except ValidationError as error:
        first = error.errors()[0]
        unknown = first["type"] == "extra_forbidden"
        reason = "no such field" if unknown else first["msg"].removeprefix("Value error, ")
        where = first["loc"][: 2 if first["loc"][0] == "oauth2" else 1]
        raise InvalidInput(f"{': '.join(map(str, where))}: {reason}") from None
    except ValueError:
        raise InvalidInput("a field holds a value that cannot be stored") from None
    # Pydantic would write a document's exact numbers as text.
    return plain | {name: getattr(parsed, name) for name in _DOCUMENTS & given.keys()}
