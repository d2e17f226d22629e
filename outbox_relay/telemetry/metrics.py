"""Reports and database gauges, as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from outbox_relay.telemetry.stats import Histogram, Report, Stats

_GAUGES = {
    "backlog": ("webhook_backlog", "Unrouted events and pending deliveries."),
    "dead_letters": ("webhook_dlq_size", "Dead letters that are not replayed or discarded."),
    "oldest_due_seconds": ("webhook_oldest_due_seconds", "Age of the oldest due delivery."),
    "open_circuits": ("webhook_open_circuits", "Subscriptions that get only probes."),
    "held": ("webhook_held_subscriptions", "Subscriptions that wait out a Retry-After."),
    "disabled": ("webhook_disabled_subscriptions", "Subscriptions that the relay has disabled."),
    "faulty": ("webhook_faulty_subscriptions", "Subscriptions whose secrets or keys won't open."),
}


class Metrics(Collector):
    """The sum over a process's workers. The gauges describe the database, so replicas agree."""

    def __init__(
        self, reports: Sequence[Report], gauges: Mapping[str, float], abandoned: Mapping[str, float]
    ) -> None:
        self._reports, self._gauges, self._abandoned = reports, gauges, abandoned

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for column, value in self._gauges.items():
            yield GaugeMetricFamily(*_GAUGES[column], value=value)
        abandoned = GaugeMetricFamily(
            "webhook_abandoned_seconds",
            "Age of the queue of each inactive subscription that holds back pruning.",
            labels=["subscriber"],
        )
        for subscriber, seconds in self._abandoned.items():
            abandoned.add_metric([subscriber], seconds)
        yield abandoned
        listening = bool(self._reports) and all(report.listening for report in self._reports)
        yield GaugeMetricFamily("webhook_listener_up", "1 if LISTEN works.", value=listening)
        stats = [report.stats for report in self._reports] or [Stats()]
        limits = GaugeMetricFamily(
            "webhook_concurrency_limit",
            "Requests allowed at once.",
            labels=["subscriber", "reason"],
        )
        for labels, limit in sum((Counter(s.concurrency) for s in stats), Counter()).items():
            limits.add_metric(labels, limit)
        yield limits
        yield from _counters(stats)
        yield from _histograms(stats)


def _counters(stats: list[Stats]) -> Iterator[Metric]:
    timeouts, unmatched = sum(s.timeouts for s in stats), sum(s.unmatched for s in stats)
    yield CounterMetricFamily("webhook_timeout", "Requests that timed out.", timeouts)
    yield CounterMetricFamily("webhook_unmatched_events", "Events that matched nothing.", unmatched)

    outcomes = CounterMetricFamily("webhook_attempts", "Attempts, by outcome.", labels=["outcome"])
    for outcome in stats[0].outcomes:
        outcomes.add_metric([outcome], sum(s.outcomes[outcome] for s in stats))
    yield outcomes

    failures = CounterMetricFamily(
        "webhook_mtls_failure", "Failed handshakes and pins.", labels=["subscriber", "reason"]
    )
    for labels, count in sum((Counter(s.mtls_failures) for s in stats), Counter()).items():
        failures.add_metric(labels, count)
    yield failures


def _histograms(stats: list[Stats]) -> Iterator[Metric]:
    yield HistogramMetricFamily(
        "webhook_delivery_duration_seconds",
        "Time that a request took.",
        *_merge(s.duration for s in stats),
    )
    yield HistogramMetricFamily(
        "webhook_commit_to_delivery_seconds",
        "Time from an event's emit, or its deliver_at, to its delivery.",
        *_merge(s.latency for s in stats),
    )
    sizes = HistogramMetricFamily("webhook_payload_bytes", "Payloads sent.", labels=["subscriber"])
    for subscriber in sorted({subscriber for s in stats for subscriber in s.payload_bytes}):
        parts = (s.payload_bytes[subscriber] for s in stats if subscriber in s.payload_bytes)
        sizes.add_metric([subscriber], *_merge(parts))
    yield sizes


def _merge(histograms: Iterable[Histogram]) -> tuple[list[tuple[str, float]], float]:
    parts = list(histograms)
    bounds = [*(str(float(bound)) for bound in parts[0].bounds), "+Inf"]
    counts = accumulate(map(sum, zip(*(part.counts for part in parts), strict=True)))
    return list(zip(bounds, counts, strict=True)), sum(part.total for part in parts)
