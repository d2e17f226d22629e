"""Puts `Admin`'s messages into a page's words, beside the field that they are about."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from outbox_relay.errors import InvalidInput, NotFound, RateLimited

T = TypeVar("T")
_QUOTED = re.compile(r"""((?<!\w)'[^']*'|"[^"]*"|“[^”]*”)""")
_FOR_CUSTOMERS = {
    "a tenant cannot": "you cannot",
    "an operator": "the sender",
    "a subscription": "an endpoint",
    "a dead letter": "a failed delivery",
    "dead letters": "failed deliveries",
    "dead letter": "failed delivery",
    "subscription": "endpoint",
    "the circuit is open": "the endpoint is being tried only now and then,",
    "its deliver_at": "its time",
    "is not published": "is not offered",
    "the relay sets": "is always sent",
    ", handler:NAME, or begin with kafka://, amqp://, nats://, redis:// or sqs://": "",
    "be HTTP for self_service: you cannot have a handler or a broker": "begin with https://",
    "; a broker's TLS goes in options": "",
    ": it was never committed, or it was cancelled, pruned or erased": "",
}


class Problem(NamedTuple):
    field: str | None
    text: str


def for_customers(text: str) -> str:
    def reword(part: str) -> str:
        for ours, theirs in _FOR_CUSTOMERS.items():
            part = part.replace(ours, theirs).replace(sentence(ours, ""), sentence(theirs, ""))
        return part

    return _outside_quotes(text, reword)


def sentence(text: str, end: str = ".") -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?")) else end)


def attempt(labels: Mapping[str, str], work: Callable[[], T]) -> T | Problem:
    """`labels` has the fields of the form that `work` reads."""
    try:
        return work()
    except RateLimited:
        raise
    except (InvalidInput, NotFound) as error:
        return _problem(str(error), labels)


def _problem(message: str, labels: Mapping[str, str]) -> Problem:
    """It is about the first field that it names."""
    message = re.sub(r"^oauth2(:| needs its) (?=token_url|client_|scope|audience)", "", message)
    message = "client_secret is needed" if message == "client_secret" else message
    spellings = {name.rpartition(".")[2]: name for name in labels}
    if "event_types" in labels:
        spellings |= {"event type": "event_types", "event types": "event_types"}
    names = re.compile(rf"\b({'|'.join(map(re.escape, spellings))})\b")
    first = names.search(_QUOTED.sub("", message))
    if first and message.startswith(f"{first[0]}: "):
        message = message.removeprefix(f"{first[0]}: ")
        message = f"this {message}" if re.match("(must|is|holds) ", message) else message

    def label(found: re.Match[str]) -> str:
        is_column = "_" in found[0] or found[0] in ("url", "oauth2") or not found.start()
        return f"“{labels[spellings[found[0]]]}”" if is_column else found[0]

    return Problem(
        first and spellings[first[0]], _outside_quotes(message, lambda t: names.sub(label, t))
    )


def _outside_quotes(text: str, change: Callable[[str], str]) -> str:
    """What is quoted is the user's own."""
    return "".join(
        part if place % 2 else change(part) for place, part in enumerate(_QUOTED.split(text))
    )
