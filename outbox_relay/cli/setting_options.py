"""An option for each setting of a subscription, made from its field."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from outbox_relay.subscriptions.model import FIELDS, Client, Field, Headers, Names, Options
from outbox_relay.values.text import decode_file

Command = Callable[..., None]
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def setting_options(command: Command) -> Command:
    for field in reversed(FIELDS.values()):
        command = _option(field)(command)
    return command


def read_options(options: dict[str, Any]) -> Any:
    """The settings that were given, as `Admin` takes them."""
    given = {name: value for name, value in options.items() if value is not None and value != ()}
    return {name: _read(FIELDS.get(name), value) for name, value in given.items()}


def _option(field: Field) -> Callable[[Command], Command]:
    setting, flag = field.setting, field.name.replace("_", "-")
    if field.kind is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=setting.help)
    usual = "N" if field.kind in (int, float) else field.name.rpartition("_")[2].upper()
    return click.option(
        *(setting.flags or f"--{flag}").split(),
        field.name,
        metavar=setting.metavar or "|".join(setting.choices) or usual,
        help=setting.help + (" Give - to read standard input." if _is_piped(field) else ""),
        multiple=field.kind in (Names, Headers, Options, Client),
        type=_FILE if setting.metavar == "FILE" else str,
    )


def _is_piped(field: Field) -> bool:
    """So that a secret need not stand in the list of processes."""
    return field.kind is str and field.setting.sealed == "values"


def _read(field: Field | None, value: Any) -> Any:
    if isinstance(value, Path):
        return decode_file(value.read_bytes(), str(value))
    if field and field.kind is Names:
        return ",".join(value)
    if field and _is_piped(field) and value == "-":
        return sys.stdin.readline().rstrip("\r\n")
    return value
