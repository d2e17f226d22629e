"""A subscription as relays and destinations use it, from the `subscriptions` query."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast

from outbox_relay.settings import Settings
from outbox_relay.subscriptions.keyring import Keyring
from outbox_relay.subscriptions.model import OpenedSettings
from outbox_relay.subscriptions.sealing import open_row


@dataclass(frozen=True, slots=True)
class Subscription:
    id: str
    number: int  # stands in for the id in the queue's tables
    version: int  # changes whenever a setting does
    kind: str  # of destination
    settings: OpenedSettings
    operator_limits: dict[str, float]
    source: str  # of its CloudEvents
    # The relay's defaults are filled into these three.
    timeout: float
    max_attempts: int
    retry_schedule: list[float]
    batch_size: int  # the most deliveries that its destination is given at a time
    # What was replaced and is still in its grace, with `until` on this machine's clock.
    old_secrets: list[dict[str, Any]]
    old_clients: list[dict[str, Any]]

    @property
    def name(self) -> str:
        return self.settings["name"] or self.id

    def __repr__(self) -> str:
        return f"<Subscription {self.id}>"


def subscription_defaults(settings: Settings) -> list[Any]:
    """The parameters of the query that follow the list of numbers."""
    retries = settings.max_attempts, list(settings.retry_schedule)
    return [settings.total_timeout, *retries, settings.source]


def read_subscription(row: Mapping[str, Any], keyring: Keyring | None) -> Subscription:
    """From a row that was read a moment ago. Without a keyring, its secrets stay sealed."""
    row = {**row, "old_secrets": _in_grace(row["old_secrets"], row["now"])}
    opened = open_row(row, keyring) if keyring else row
    return Subscription(
        id=row["id"],
        number=row["number"],
        version=row["version"],
        kind=row["kind"],
        settings=cast(OpenedSettings, opened),
        operator_limits=row["operator_limits"],
        source=row["source"],
        timeout=float(row["timeout"]),
        max_attempts=row["max_attempts"],
        retry_schedule=[float(step) for step in row["retry_schedule"]],
        batch_size=row["publish_size"] or row["batch_size"],
        old_secrets=opened["old_secrets"],
        old_clients=_in_grace([row["old_client"]] if row["old_client"] else [], row["now"]),
    )


def _in_grace(replaced: list[dict[str, Any]], database_now: str) -> list[dict[str, Any]]:
    now = datetime.fromisoformat(database_now)
    left = [(datetime.fromisoformat(old["until"]) - now).total_seconds() for old in replaced]
    return [
        old | {"until": time.time() + seconds}
        for old, seconds in zip(replaced, left, strict=True)
        if seconds > 0
    ]
