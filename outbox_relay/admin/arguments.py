"""Reads the arguments that several operations take."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any, TypeAlias
from uuid import UUID

from outbox_relay.errors import InvalidInput
from outbox_relay.values.times import parse_moment

Moment: TypeAlias = str | datetime | timedelta
NO_CURSOR = 2**63 - 1


def as_uuid(value: object) -> UUID | None:
    try:
        return UUID(str(value).strip())
    except ValueError:
        return None


def time_range(since: Moment | None, until: Moment | None) -> dict[str, Any]:
    moments: dict[str, Any] = {}
    for name, moment in (("since", since), ("until", until)):
        with naming(name):
            moments[name] = None if moment is None else parse_moment(moment)
    if since is not None and until is not None and moments["since"] > moments["until"]:
        raise InvalidInput("since is later than until")
    return moments


@contextmanager
def naming(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{field}: {error}") from None


def one_of(field: str, given: str | None, choices: Sequence[str]) -> str | None:
    """In any letter case, and with a space, a hyphen or an underscore between words."""
    choice = None if given is None else re.sub("[-_ ]+", " ", given.strip().lower())
    if choice is not None and choice not in choices:
        raise InvalidInput(f"{field} must be one of: {', '.join(choices)}")
    return choice


def page_size(limit: int) -> int:
    if not 1 <= limit <= 10_000:
        raise InvalidInput("limit must be 1 to 10000")
    return limit
