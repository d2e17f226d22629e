"""Finds the verdict in an answer that breaks HTTP's rules, such as by a wrong Content-Length."""

import re

from outbox_relay.destinations.contract import Result
from outbox_relay.destinations.webhook import failures

_ANSWER = re.compile(
    rb"""
    \s*+ (?: HTTP/1\.\d \ 1\d\d .*+\n (?:[^\r\n].*+\n)*+ \r?\n )*+  # interim answers
    HTTP/1\.\d \ (?P<status>[2-5]\d\d) (?P<reason>\ [^\r\n]*+)? \r?\n
    (?P<headers> (?:[^\r\n].*+\n)*+ ) \r?\n
    """,
    re.VERBOSE,
)
_RETRY_AFTER = re.compile(rb"^retry-after:(.*)", re.IGNORECASE | re.MULTILINE)


def read_sloppy_answer(received: bytes) -> Result | None:
    """Nothing, unless the bytes start with a whole head."""
    if not (head := _ANSWER.match(received)):
        return None
    if (status := int(head["status"])) < 300:
        return Result("done", status)
    retry_after = _RETRY_AFTER.search(head["headers"])
    return failures.from_status(
        status,
        (head["reason"] or b"").decode(errors="replace"),
        retry_after[1].decode(errors="replace") if retry_after else "",
        received[head.end() :],
    )
