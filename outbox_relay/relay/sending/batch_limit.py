"""How many events an endpoint takes in one request."""

_PATIENCES = (4, 20, 100)  # batches that must succeed before a larger one is tried again


class BatchLimit:
    """Recovers quickly from a bad spell, and seldom tries a size that keeps failing."""

    __slots__ = ("_has_grown", "_most", "_relapses", "_successes", "size")

    def __init__(self, most: int) -> None:
        self.size = self._most = most
        self._successes = self._relapses = 0
        self._has_grown = False

    def halve(self, failed_size: int) -> None:
        self.size, self._successes = max(1, min(self.size, failed_size // 2)), 0
        self._relapses = min(self._relapses + self._has_grown, len(_PATIENCES) - 1)
        self._has_grown = False

    def note_success(self) -> None:
        self._successes += 1
        if self._successes >= _PATIENCES[self._relapses]:
            self._has_grown = self.size < self._most
            self._relapses *= self._has_grown
            self.size, self._successes = min(self._most, 2 * self.size), 0
