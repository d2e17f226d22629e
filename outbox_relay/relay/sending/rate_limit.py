"""Spaces one subscription's requests evenly."""


class RateLimit:
    __slots__ = ("_gap", "_next_start", "is_set")

    def __init__(self) -> None:
        self._gap = self._next_start = 0.0
        self.is_set = False

    def change(self, per_second: float | None, now: float) -> None:
        """A looser limit applies at once, even in the middle of a long wait."""
        self._gap, self.is_set = 1 / per_second if per_second else 0, bool(per_second)
        self._next_start = min(self._next_start, now + self._gap)

    def wait(self, now: float) -> float:
        """Seconds until the next request may start."""
        return max(0, self._next_start - now)

    def note_start(self, now: float) -> None:
        # Timers run late by a millisecond or so. At high rates, that is made up for.
        slack = 0.002 if self._gap < 0.02 else 0
        self._next_start = max(self._next_start, now - slack) + self._gap
