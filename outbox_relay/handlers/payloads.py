"""Validates payloads as the type that a handler's annotation names."""

import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, Json, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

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
    with suppress(Exception):  # a validator that expects aliases may raise anything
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
    """Undoes a dump's aliases and parsed JSON, and drops its computed fields."""
    origin, inner = get_origin(hint), get_args(hint)
    if _is_model(hint) and hint.__pydantic_root_model__:
        return _by_field_names(data, hint.model_fields["root"].annotation)
    if _is_model(hint) and isinstance(data, dict):
        return {
            name: _of_field(data[stored_as], hint.model_fields[name])
            for name, stored_as in _stored_names(hint).items()
            if stored_as in data
        }
    if dataclasses.is_dataclass(hint) and isinstance(hint, type) and isinstance(data, dict):
        hints = get_type_hints(hint)
        return {name: _by_field_names(item, hints.get(name)) for name, item in data.items()}
    if origin is tuple and isinstance(data, list) and ... not in inner:
        return [_by_field_names(item, member) for item, member in zip(data, inner, strict=True)]
    if isinstance(origin, type) and issubclass(origin, Iterable) and inner:
        if isinstance(data, list):
            return [_by_field_names(item, inner[0]) for item in data]
        if isinstance(data, dict):
            return {key: _by_field_names(item, inner[-1]) for key, item in data.items()}
    if origin is Annotated:
        return _by_field_names(data, inner[0])
    if origin in (Union, UnionType):
        return _by_field_names(data, max(inner, key=partial(_likeness, data)))
    return data


def _of_field(data: Any, field: FieldInfo) -> Any:
    if field.annotation is Json or any(type(mark) is Json for mark in field.metadata):
        return json.dumps(data)
    return _by_field_names(data, field.annotation)


def _is_model(hint: Any) -> bool:
    return not get_args(hint) and isinstance(hint, type) and issubclass(hint, BaseModel)


def _stored_names(model: type[BaseModel]) -> dict[str, str]:
    aliased = model.model_config.get("serialize_by_alias")
    fields = model.model_fields.items()
    return {name: (aliased and field.serialization_alias) or name for name, field in fields}


def _likeness(data: Any, member: Any) -> float:
    """How well a member of a union explains the data."""
    if _is_model(member) and isinstance(data, dict):
        names = set(_stored_names(member).values())
        return 1 + len(names & data.keys()) - len(names - data.keys()) / (1 + len(names))
    return bool(get_args(member))
