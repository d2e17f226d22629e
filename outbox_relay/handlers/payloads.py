"""Validates payloads as the type that a handler's annotation names."""

import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from outbox_relay.errors import InvalidInput
from outbox_relay.handlers.event import Event
from outbox_relay.handlers.signals import Reject

Reader = Callable[[bytes], Any]


class InvalidPayload(Reject):
    error_code = "INVALID_PAYLOAD"


def payload_reader(function: Callable[..., Any], annotation: Any) -> Reader | None:
    """For `Event[Model]`, or a list of those. None if the annotation names no model."""
    try:
        model = _model_in(_resolved(function, annotation))
        if model is None or model is Any:
            return None
        adapter = TypeAdapter(model)
        adapter.rebuild()
    except (NameError, PydanticUserError) as error:
        if isinstance(annotation, str) and not re.search(r"Event\[(?!Any\])", annotation):
            return None  # such as a plain Event that is imported only for type checkers
        reason = str(error).partition("\n")[0]
        raise InvalidInput(f"its payload's type cannot be used: {reason}") from None
    return partial(_read, adapter, model)


def _resolved(function: Callable[..., Any], annotation: Any) -> Any:
    """This one alone, since the others may name what is imported only for type checkers."""
    function = inspect.unwrap(getattr(function, "func", function))
    names = getattr(function, "__globals__", None) or vars(inspect.getmodule(type(function)))
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    return get_type_hints(holder, names, include_extras=True)["hint"]


def _model_in(hint: Any) -> Any:
    if get_origin(hint) is Event:
        return get_args(hint)[0]
    return next(filter(None, map(_model_in, get_args(hint))), None)


def _read(adapter: TypeAdapter[Any], model: Any, raw: bytes) -> Any:
    # An emit stores a model as it dumps itself, which need not be how it reads input.
    with suppress(ValueError, TypeError, RecursionError):
        stored = json.loads(raw)
        text = json.dumps(_by_field_names(stored, model))
        value = adapter.validate_json(text, by_alias=False, by_name=True)
        if adapter.dump_python(value, mode="json", warnings=False) == stored:
            return value
    try:
        return adapter.validate_json(raw, by_alias=True, by_name=True)
    except ValidationError as error:
        found = error.errors()[:5]
        faults = (f"{'.'.join(map(str, e['loc'])) or 'payload'}: {e['msg']}" for e in found)
        problem = f"the payload is not a valid {error.title}: {'; '.join(faults)}"
        raise InvalidPayload(problem) from None


def _by_field_names(data: Any, hint: Any) -> Any:
    """Undoes a dump's aliases, and drops its computed fields."""
    inner = get_args(hint)
    if not inner and isinstance(hint, type) and issubclass(hint, BaseModel):
        if hint.__pydantic_root_model__:
            return _by_field_names(data, hint.model_fields["root"].annotation)
        if not isinstance(data, dict):
            return data
        aliased = hint.model_config.get("serialize_by_alias")
        return {
            name: _by_field_names(data[stored_as], field.annotation)
            for name, field in hint.model_fields.items()
            if (stored_as := (aliased and field.serialization_alias) or name) in data
        }
    if get_origin(hint) in (list, set, frozenset, tuple) and isinstance(data, list) and inner:
        return [_by_field_names(item, inner[0]) for item in data]
    if get_origin(hint) is dict and isinstance(data, dict) and inner:
        return {key: _by_field_names(item, inner[1]) for key, item in data.items()}
    if len(inner) == 2 and type(None) in inner:
        return _by_field_names(data, inner[inner[0] is type(None)])
    return data
