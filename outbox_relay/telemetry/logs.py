"""Logs for people on a terminal, and JSON lines anywhere else."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

from outbox_relay.values.text import printable

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_ForPeople() if sys.stderr.isatty() else _AsJson())
    # Only our own logger follows `level`: at debug, botocore's prints keys.
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("outbox_relay").setLevel(level.upper())
    logging.getLogger("psycopg").setLevel(logging.ERROR)  # the relay reports outages itself


def hide_exception_message(record: logging.LogRecord) -> bool:
    """A filter. The message may quote a payload, so formatters get only the frames and the class.

    Error trackers still find the exception itself on the record.
    """
    if record.exc_info and (error := record.exc_info[1]):
        record.exc_text = f"{frames_of(error)}{type(error).__name__}"
    return True


def frames_of(error: BaseException) -> str:
    """Where it was raised, without its message."""
    return "".join(traceback.format_tb(error.__traceback__))


class _Formatter(logging.Formatter):
    def fields(self, record: logging.LogRecord) -> dict[str, Any]:
        fields = {k: v for k, v in vars(record).items() if k not in _STANDARD and v is not None}
        if record.exc_info:
            fields["frames"] = record.exc_text or self.formatException(record.exc_info)
        return fields


class _AsJson(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        head = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "pid": record.process,
        }
        return json.dumps(head | self.fields(record), default=str)


class _ForPeople(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        frames = fields.pop("frames", "").splitlines()
        details = "".join(f"  {name}={value}" for name, value in fields.items())
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {record.getMessage()}"
        return "\n".join(map(printable, [line + details, *frames]))
