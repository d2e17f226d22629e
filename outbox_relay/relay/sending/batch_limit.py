"""How many events an endpoint takes in one request."""

_PATIENCE = 100  # batches that must succeed before a larger one is tried again


class BatchLimit:
    __slots__ = ("_most", "_successes", "size")

    def __init__(self, most: int) -> None:
        self.size = self._most = most
        self._successes = 0

    def halve(self, failed_size: int) -> None:
        self.size, self._successes = max(1, min(self.size, failed_size // 2)), 0

    def note_success(self) -> None:
        self._successes += 1
        if self._successes >= _PATIENCE:
            self.size, self._successes = min(self._most, 2 * self.size), 0
