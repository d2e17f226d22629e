"""The rule for keys, tenants and the other labels that callers choose."""

from typing import TypeAlias
from uuid import UUID

from outbox_relay.errors import InvalidInput

Label: TypeAlias = str | int | UUID


def label_text(name: str, value: Label, error: type[Exception] = InvalidInput) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise error(f"{name} must be text, an int or a UUID, not {type(value).__name__}")
    try:
        if isinstance(value, str):
            text = str.__str__(value)
        else:
            text = int.__repr__(value) if isinstance(value, int) else str(value)
        if 1 <= len(text[:256].encode()) <= 255 and "\0" not in text:
            return text
    except ValueError:  # a lone surrogate, or thousands of digits
        pass
    raise error(f"{name} must be 1 to 255 bytes of UTF-8, with no NUL")
