"""Keeps other people's text harmless on terminals and in the database."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import chain

from outbox_relay.errors import InvalidInput

# Control characters, lone surrogates, and the marks that reorder or break a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text on one line, with whatever a terminal would obey spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def excerpt(text: str, limit: int = 1000) -> str:
    return printable(" ".join(text[:limit].split()))[:limit]


def decode_file(data: bytes, name: str) -> str:
    return "".join(decode_pieces(iter([data]), name))


def decode_pieces(pieces: Iterator[bytes], name: str) -> Iterator[str]:
    """UTF-8, or UTF-16 or UTF-32 as some editors and shells save it."""
    first, line = next(pieces, b""), 1
    decoder = codecs.getincrementaldecoder(json.detect_encoding(first))()
    try:
        for piece in chain([first], pieces, [b""]):
            yield decoder.decode(piece, final=not piece)
            line += piece.count(b"\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise InvalidInput(f"line {line} of {name} is not UTF-8; save it as UTF-8") from None


def counted(number: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + "s"
    return f"{number:,} {noun if number == 1 else plural}"
