"""Cuts a file into the texts of its JSON values, holding little more than one at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO

from outbox_relay.errors import InvalidInput
from outbox_relay.producer.payload import MOST_BYTES, SCANNER, TOO_LARGE
from outbox_relay.values.text import decode_pieces

_PIECE_BYTES = 1024 * 1024
_LONGEST = MOST_BYTES + 64 * 1024  # characters: a payload, and the event around it
_SPACE = re.compile(r"\s*")
_AFTER_A_VALUE = re.compile(r"[ \t]*([\r\n,\]]|$)")


class JsonValues:
    def __init__(self, file: IO[bytes]) -> None:
        self._pieces = decode_pieces(iter(lambda: file.read(_PIECE_BYTES), b""), "the input")
        self._text, self._place = "", 0  # a window on the input, and how far it has been read
        self._origin = (1, 1)  # the line and column at which the window starts
        self._is_last_window = False

    def read(self, unpack_arrays: bool) -> Iterator[str]:
        while mark := self._next_mark():
            if not (unpack_arrays and mark == "["):
                yield from self._value()
                continue
            self._place += 1
            while self._next_mark() != "]":
                yield from self._value()
                if (mark := self._next_mark()) == ",":
                    self._place += 1
                elif mark != "]":
                    raise self.refusal("expected a comma or the end of the array")
            self._place += 1

    def refusal(self, reason: str) -> InvalidInput:
        """Names the line on which the present value starts."""
        line, _ = self._position(self._place)
        return InvalidInput(f"line {line}: {reason}; nothing was emitted")

    def _value(self) -> Iterator[str]:
        """Moves past the value only once the caller has finished with it."""
        end = self._end_of_value()
        if not _AFTER_A_VALUE.match(self._text, end, end + 200):  # 2027-01-02 is not 3 numbers
            self._place = end
            raise self.refusal("not JSON: there is more on the line after a value")
        yield self._text[self._place : end]
        self._place = end

    def _end_of_value(self) -> int:
        try:
            return SCANNER.raw_decode(self._text, self._place)[1]
        except json.JSONDecodeError as error:
            reached = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            if reached - self._place > MOST_BYTES:
                raise self.refusal(TOO_LARGE) from None
            line, column = self._position(error.pos)
            problem = error.msg.removesuffix(" at")
            raise self.refusal(f"not JSON: {problem} at line {line}, column {column}") from None
        except ValueError as error:
            raise self.refusal(str(error)) from None
        except RecursionError:
            raise self.refusal("nested too deep") from None

    def _next_mark(self) -> str:
        """Skips white space, and makes the window hold any value that starts there."""
        while True:
            space = _SPACE.match(self._text, self._place)
            assert space
            self._place = space.end()
            if self._is_last_window or len(self._text) - self._place >= _LONGEST:
                return self._text[self._place : self._place + 1]
            self._move_window()

    def _move_window(self) -> None:
        piece = next(self._pieces, None)
        self._is_last_window = piece is None
        cut = self._place - self._text.endswith("\r", 0, self._place)  # never inside a CRLF
        self._origin = self._position(cut)
        self._text, self._place = self._text[cut:] + (piece or ""), self._place - cut

    def _position(self, place: int) -> tuple[int, int]:
        (line, column), (*lines, last) = self._origin, re.split(r"\r\n?|\n", self._text[:place])
        return line + len(lines), len(last) + (1 if lines else column)
