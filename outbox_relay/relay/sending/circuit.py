"""The relay's half of a circuit breaker."""

from outbox_relay.destinations.contract import Result


class Circuit:
    """Stops this relay from sending in the moments before Postgres has heard of failures or a hold.

    The circuit that all relays see, with its probes, is in `sql/functions/circuits.sql`.
    """

    __slots__ = ("_failures", "_threshold", "is_tripped")

    def __init__(self, threshold: int) -> None:
        self._threshold, self._failures = threshold, 0
        self.is_tripped = False

    def note(self, result: Result) -> None:
        if not result.is_failure:
            self._failures = 0
            return
        self._failures += 1
        if self._failures >= self._threshold or result.verdict == "gone" or result.hold_seconds:
            self.is_tripped = True

    def reset(self) -> None:
        """Postgres has heard, and from now on decides what may be claimed."""
        self.is_tripped = False

    def forget_failures(self) -> None:
        self._failures = 0
