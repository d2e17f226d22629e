"""A subscription's `transform`: a JMESPath expression that makes a body of an envelope."""

from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError, JMESPathTypeError, ParseError
from jmespath.functions import Functions, signature

from outbox_relay.errors import InvalidInput
from outbox_relay.values.jsonable import from_json, to_json


class TransformFailed(Exception):
    """On one event. The message quotes none of it."""


class _Functions(Functions):
    @signature({"types": []})
    def _func_to_string(self, value: Any) -> str:
        """The library's own would put quotes around a number that is too long for a float."""
        return value if isinstance(value, str) else to_json(value, ascii_only=False)


_OPTIONS = jmespath.Options(custom_functions=_Functions())


class Transform:
    def __init__(self, expression: str) -> None:
        try:
            self._compiled = jmespath.compile(expression)
            _check_calls(self._compiled.parsed)
        except ParseError as error:
            where = f"at character {getattr(error, 'lex_position', 0) + 1}"
            raise InvalidInput(f"is not a JMESPath expression; the mistake is {where}") from None
        except (JMESPathError, RecursionError):
            raise InvalidInput("is not a JMESPath expression") from None

    def __call__(self, envelope: bytes) -> bytes:
        try:
            if (body := self._compiled.search(from_json(envelope), _OPTIONS)) is not None:
                return to_json(body).encode()
            reason = "its result is null"
        except JMESPathTypeError as error:
            reason = f"{error.function_name}() needs {' or '.join(error.expected_types)}"
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            reason = type(error).__name__
        raise TransformFailed(f"the transform failed on this event: {reason}")


def _check_calls(node: Any) -> None:
    """The library would find these mistakes only on an event that reaches them."""
    if not isinstance(node, dict):
        return
    if node["type"] == "function_expression":
        if not (function := Functions.FUNCTION_TABLE.get(node["value"])):
            raise InvalidInput(f"JMESPath has no function {node['value']}()")
        wanted, given = function["signature"], len(node["children"])
        if given < len(wanted) or (given > len(wanted) and not wanted[-1].get("variadic")):
            raise InvalidInput(f"{node['value']}() has the wrong number of arguments")
    for child in node["children"]:
        _check_calls(child)
