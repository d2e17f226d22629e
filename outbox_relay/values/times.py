"""Durations and moments, as people write them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import pairwise

from outbox_relay.errors import InvalidInput

_UNITS = {
    0.001: "ms msec millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w week weeks",
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_PART = r"(\d{1,9}(?:\.\d+)?) *([a-z]+) *"
_LONGEST = timedelta(days=36500)


def parse_duration(value: str | float | timedelta) -> timedelta:
    """`500ms`, `1h30m`, `7 days`. A number in code is seconds; in text it needs a unit."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float):
        seconds = value
    elif (text := str(value).strip().lower()) == "0":
        seconds = 0
    else:
        parts = re.findall(_PART, text) if re.fullmatch(f"({_PART})+", text) else []
        if not parts or any(unit not in _SECONDS for _, unit in parts):
            raise InvalidInput(f"{value!r} is not a duration; write it like 500ms, 10s, 5m or 7d")
        seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    if not 0 <= seconds <= _LONGEST.total_seconds():
        raise InvalidInput("a duration must be between 0 and 100 years")
    return timedelta(seconds=seconds)


def split_durations(value: object) -> object:
    """Commas or spaces part them. Units that only go down, as in `1m 30s`, are of one duration."""
    if not isinstance(value, str):
        return value
    durations: list[str] = []
    for piece in filter(None, map(str.strip, value.split(","))):
        words = re.split(r"(?<=[A-Za-z])\s+|(?<=\b0)\s+(?=\d)", piece)
        units = [_SECONDS.get(unit, 0) for _, unit in re.findall(_PART, piece.lower())]
        is_one = "0" not in words and all(a > b for a, b in pairwise(units))
        durations += [piece] if is_one else words
    return durations


def parse_timestamp(value: str | datetime) -> datetime:
    """ISO 8601, or the form in mail and HTTP headers. Without a zone it would be ambiguous."""
    if isinstance(value, str):
        text = re.sub(r" ?(UTC|GMT)$", "Z", value.strip().upper())
        try:
            value = datetime.fromisoformat(re.sub(r" ([+-]\d\d(:?\d\d)?)$", r"\1", text))
        except ValueError:
            from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

            try:
                value = parsedate_to_datetime(str(value))
            except (ValueError, OverflowError):
                raise InvalidInput(f"{value!r} is not a time like 2027-01-31T09:00Z") from None
    if value.utcoffset() is None:
        raise InvalidInput(f"{value.isoformat()} has no time zone; add Z or an offset like +01:00")
    return value


def parse_moment(value: str | datetime | timedelta) -> datetime:
    """A timestamp, or a duration that means so long ago."""
    if isinstance(value, str):
        with suppress(InvalidInput):
            value = parse_duration(value.strip().lower().removesuffix("ago"))
    if isinstance(value, timedelta):
        return datetime.now(UTC) - value
    if not 1 < (moment := parse_timestamp(value)).year < 9999:  # or UTC could be out of range
        raise InvalidInput(f"the year {moment.year} is out of range")
    return moment


def format_duration(seconds: float) -> str:
    """Roughly, for people: `12ms`, `3.5s`, `4m 10s`, `2d 3h`."""
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms" if seconds else "0s"
    if seconds < 60:
        return f"{round(seconds, 1):g}s"
    units = [("d", 86400), ("h", 3600), ("m", 60), ("s", 1)]
    first = next(place for place, (_, size) in enumerate(units) if seconds >= size)
    (unit, size), (next_unit, next_size) = units[first : first + 2]
    whole, rest = int(seconds // size), int(seconds % size // next_size)
    return f"{whole}{unit} {rest}{next_unit}" if rest else f"{whole}{unit}"


def exact_duration(duration: timedelta) -> str:
    """As `parse_duration` reads it: `1h30m`, `250ms`."""
    left, text = duration // timedelta(microseconds=1), ""
    for unit in ("d", "h", "m", "s"):
        whole, left = divmod(left, int(_SECONDS[unit]) * 10**6)
        text += f"{whole}{unit}" if whole else ""
    return text + (f"{left / 1000:g}ms" if left else "") or "0s"
