"""Reads the YAML that `apply` takes.

YAML would guess at types: `no` is false, `0123` is 83, `1.10` is 1.1. So values stay text, which
each field reads in its own way. Only JSON documents have numbers and booleans, by JSON's rules.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml.nodes import MappingNode, Node, ScalarNode

from outbox_relay.errors import InvalidInput
from outbox_relay.values.jsonable import from_json

_DOCUMENTS = ("filter", "schema", "example")
_VARIABLE = re.compile(r"\$(\$?)(?:\{([^{}]*)\}|([A-Z][A-Z0-9_]{2,})\b)")
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[+-]?[0-9]+)?", re.IGNORECASE)


def read_manifest(text: str) -> dict[str, Any]:
    """Several documents add up. Top-level keys that begin with x- are for anchors."""
    manifest: dict[str, Any] = {}
    try:
        for root in yaml.compose_all(text, yaml.SafeLoader):
            for name, node in _fields(root, "the file") if not _is_null(root) else ():
                if not name.startswith("x_"):
                    manifest[name] = manifest.get(name, []) + _entries(name, node)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = text.splitlines()[mark.line :][:1] if mark else []
        problem = "indent with spaces, not tabs" if "\t" in "".join(line) else _mend(error, line)
        raise InvalidInput(f"line {mark.line + 1 if mark else 1}: {problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise InvalidInput("the file is not YAML, or refers to itself") from None
    if not manifest:
        raise InvalidInput("the file has neither subscriptions nor event_types")
    return manifest


def _mend(error: yaml.MarkedYAMLError, line: list[str]) -> str:
    if re.search(r"[:,\[-] *\*|[\[{].*\$\{", "".join(line)):
        return "put quotes around a value that begins with *, and around ${…} inside [] or {}"
    return f"not YAML: {error.problem}"


def _entries(name: str, node: Node) -> list[Any]:
    if _is_null(node):
        return []
    if isinstance(node, ScalarNode | MappingNode):
        raise InvalidInput(f"{name} must be a list, with a dash before each entry")
    return [_entry(item, f"{name}, entry {place}") for place, item in enumerate(node.value, 1)]


def _entry(node: Node, where: str) -> Any:
    if not isinstance(node, MappingNode):
        return _value(node, where, is_json=False)
    fields = dict(_fields(node, where))
    if isinstance(fields.get("name"), ScalarNode):
        where += f" ({fields['name'].value})"
    return {
        name: _value(
            value, f"{where}: {name}", name in _DOCUMENTS and not isinstance(value, ScalarNode)
        )
        for name, value in fields.items()
    }


def _fields(node: Node, where: str) -> Iterator[tuple[str, Node]]:
    for name, value in _pairs(node, where).items():
        yield name.strip().lower().replace("-", "_"), value


def _pairs(node: Node, where: str) -> dict[str, Node]:
    if not isinstance(node, MappingNode):
        raise InvalidInput(f"{where}: line {node.start_mark.line + 1} should have names and values")
    merged: dict[str, Node] = {}
    own: dict[str, Node] = {}
    for key, value in node.value:
        if key.tag.endswith(":merge"):
            for other in [value] if isinstance(value, MappingNode) else value.value:
                merged = _pairs(other if isinstance(other, Node) else value, where) | merged
        elif not isinstance(key, ScalarNode):
            raise InvalidInput(
                f"{where}: line {key.start_mark.line + 1} has a name that is not text"
            )
        elif key.value in own:
            raise InvalidInput(
                f"{where}: {key.value}: given twice, again on line {key.start_mark.line + 1}"
            )
        else:
            own[key.value] = value
    return merged | own


def _value(node: Node, where: str, is_json: bool) -> Any:
    if not node.tag.startswith("tag:yaml.org"):
        raise InvalidInput(f"{where}: put quotes around a value that begins with !")
    if isinstance(node, MappingNode):
        return {name: _value(item, where, is_json) for name, item in _pairs(node, where).items()}
    if not isinstance(node, ScalarNode):
        return [_value(item, where, is_json) for item in node.value]
    if _is_null(node):
        return None
    text = _VARIABLE.sub(lambda found: _variable(found, where), node.value)
    if node.value and not text.strip() and _VARIABLE.search(node.value):
        raise InvalidInput(
            f"{where}: {node.value.strip()} is empty"
        )  # as a missing secret is in CI
    is_typed = is_json and not node.style and _JSON_SCALAR.fullmatch(text)
    return from_json(text.lower()) if is_typed else text


def _variable(found: re.Match[str], where: str) -> str:
    if found[1]:
        return found[0][1:]
    if found[3]:
        raise InvalidInput(
            f"{where}: write a variable as ${{NAME}}, and a plain $ before capitals as $$"
        )
    if not re.fullmatch(r"\w+", found[2]):
        raise InvalidInput(f"{where}: ${{…}} takes only a variable's name, and no default")
    if found[2] not in os.environ:
        raise InvalidInput(f"{where}: the variable {found[2]} is not set")
    return os.environ[found[2]].rstrip("\r\n")


def _is_null(node: Node) -> bool:
    return bool(node.tag.endswith(":null"))
