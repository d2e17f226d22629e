"""Sums up attempts into what Postgres needs for circuits, and for disabling subscriptions."""

from msgspec import Struct

from outbox_relay.relay.settling.outcome_buffer import Attempt


class Health(Struct, gc=False):
    """Mirrors `outbox.health`."""

    subscription: int
    version: int
    succeeded: bool = False
    failures: int = 0  # since the last success
    several_failed: bool = False
    gone: str | None = None
    hold: float = 0
    event_seq: int = 0
    lease: int | None = None
    seconds: float = 0
    url: str | None = None  # that asked for the hold
    error: str | None = None  # of the last failure
    troubled: bool = False  # it has failed, even if it has succeeded since


class HealthReports:
    """One report for each version of each subscription."""

    def __init__(self) -> None:
        self._reports: dict[tuple[int, int], Health] = {}

    def __bool__(self) -> bool:
        return bool(self._reports)

    def note(self, attempt: Attempt) -> None:
        result, first = attempt.result, attempt.batch[0]
        key = first.subscription, attempt.subscription.version
        health = self._reports.get(key) or self._reports.setdefault(key, Health(*key))
        if result.is_failure:
            health.several_failed |= health.failures > 0 and health.event_seq != first.event_seq
            health.failures += 1
            health.troubled, health.error = True, result.error
            if result.hold_seconds > health.hold:
                health.hold, health.url = result.hold_seconds, attempt.subscription.settings["url"]
            if result.verdict == "gone":
                health.gone = result.summary or result.error
        else:
            health.succeeded, health.failures, health.several_failed = True, 0, False
        health.event_seq, health.seconds = first.event_seq, attempt.seconds
        health.lease = first.lease

    def take(self) -> list[Health]:
        taken, self._reports = list(self._reports.values()), {}
        return taken

    def put_back(self, reports: list[Health]) -> None:
        """Postgres did not take them. Nothing may have been noted since they were taken."""
        self._reports |= {(report.subscription, report.version): report for report in reports}
