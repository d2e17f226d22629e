"""Keeps other people's text harmless on terminals and in the database."""

import json
import re

from outbox_relay.errors import InvalidInput

# Control characters, lone surrogates, and the marks that reorder or break a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text on one line, with whatever a terminal would obey spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def excerpt(text: str, limit: int = 1000) -> str:
    return printable(" ".join(text[:limit].split()))[:limit]


def decode_file(data: bytes, name: str) -> str:
    """UTF-8, or UTF-16 or UTF-32 as some editors and shells save it."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"line {line} of {name} is not UTF-8; save it as UTF-8") from None
