"""A relay's counters, as plain numbers: cheap to bump, and to add up across workers."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

from msgspec import Struct, field

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60, 600, 3600)
BYTES = (256, 1024, 4096, 16384, 65536, 262144, 1048576, 8388608)
MOST_SUBSCRIBERS = 100  # the rest share one label, so the number of series is bounded


class Histogram(Struct):
    bounds: tuple[float, ...]
    counts: list[int]
    total: float = 0

    @classmethod
    def over(cls, bounds: tuple[float, ...]) -> "Histogram":
        return cls(bounds, [0] * (len(bounds) + 1))

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Stats(Struct):
    duration: Histogram = field(default_factory=lambda: Histogram.over(SECONDS))
    latency: Histogram = field(default_factory=lambda: Histogram.over(SECONDS))
    payload_bytes: dict[str, Histogram] = {}
    mtls_failures: dict[tuple[str, str], int] = {}
    outcomes: dict[str, int] = field(
        default_factory=lambda: {"delivered": 0, "retry": 0, "dead": 0}
    )
    concurrency: dict[tuple[str, str], int] = {}  # by subscriber, and why it is no higher
    timeouts: int = 0
    unmatched: int = 0

    def subscriber(self, subscription_id: str) -> str:
        """The label for a subscription's series."""
        if subscription_id not in self.payload_bytes:
            if len(self.payload_bytes) >= MOST_SUBSCRIBERS:
                subscription_id = "other"
            self.payload_bytes.setdefault(subscription_id, Histogram.over(BYTES))
        return subscription_id

    def count_request(
        self, subscriber: str, seconds: float, timed_out: bool, tls_reason: str | None
    ) -> None:
        self.duration.observe(seconds)
        self.timeouts += timed_out
        if tls_reason:
            series = subscriber, tls_reason
            self.mtls_failures[series] = self.mtls_failures.get(series, 0) + 1

    def count_outcome(self, subscriber: str, verdict: str, size: int, age: float) -> None:
        if verdict == "later":
            return
        self.outcomes[verdict if verdict in self.outcomes else "retry"] += 1
        self.payload_bytes[subscriber].observe(size)
        if verdict == "delivered":
            self.latency.observe(age)


class RecentRates:
    """Each count's growth a second, between its last reading and one of about a minute before."""

    def __init__(self, now: float, totals: Sequence[int]) -> None:
        self._readings = deque([(now, totals)])

    def note(self, now: float, totals: Sequence[int]) -> list[float]:
        self._readings.append((now, totals))
        while self._readings[1][0] <= now - 60:
            self._readings.popleft()
        then, earlier = self._readings[0]
        return [(b - a) / max(now - then, 1) for a, b in zip(earlier, totals, strict=True)]


class Report(Struct):
    """What one relay says of itself."""

    stats: Stats
    ready: bool  # it has started, is not stopping, and reaches the database
    listening: bool
    stuck: bool
