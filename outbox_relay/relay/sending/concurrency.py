"""Finds how many requests at once an endpoint can take.

It judges in rounds: the next requests to start after each change. While their answers take about
as long as the quickest round's did, the limit grows. When they take much longer, they are queueing
at the endpoint, and it shrinks. A refusal or a time-out lowers it at once.
"""

import math
from typing import Literal, Protocol

FIRST_LIMIT = 4
_SMALL = 64  # below this it may grow fourfold in a round, and above it twofold
_ENOUGH_FOR_A_CORE = 32  # so many keep this process busy, if answers are instant
_CAREFUL_ROUNDS = 4  # of quick answers, after trouble, in which it grows by only an eighth
_QUICK, _SLOW = 1.3, 1.6  # times the usual answer time
_SATURATED = 0.85  # of a core; more requests would then only wait here
_NOISE = 0.002  # seconds
_FORGET_AFTER = 60  # idle seconds

Reason = Literal[
    "finding its pace", "slow answers", "time-outs", "refusals", "a busy relay", "its ceiling"
]


class Load(Protocol):
    """Of the caller's own event loop; see LoopLoad."""

    lag: float
    busy: float


class _Round:
    """The answer times of the requests with tickets from `first` up to `end`."""

    __slots__ = ("awaited", "count", "crowd", "end", "first", "squares", "total", "was_full")

    def __init__(self, first: int, limit: int) -> None:
        size = max(FIRST_LIMIT, limit // 2)
        self.first, self.end = first, first + size
        self.awaited = math.ceil(0.9 * size)  # a few stragglers must not stop it from learning
        self.count, self.total, self.squares = 0, 0.0, 0.0
        self.crowd = 0.0  # how many were in flight as each started, on average
        self.was_full = False  # work waited for the limit


class ConcurrencyLimit:
    """Pure: callers pass the time, and the load of their own event loop."""

    def __init__(self) -> None:
        self.limit = FIRST_LIMIT
        self.reason: Reason = "finding its pace"  # why it is no higher
        self.in_flight = 0
        self.answer_seconds = 0.0  # the last round's mean
        self._ceiling, self._timeout = 2**31, 10.0
        self._tickets = 0
        self._round = _Round(0, self.limit)
        self._quickest, self._quickest_count = math.inf, 1  # a round's mean, and its size
        self._fastest = math.inf  # of all rounds, even once the endpoint has become slower
        self._spread = 0.0  # the standard deviation of answer times
        self._careful_rounds = 0
        self._trouble_ticket = 0  # requests from before this one belong to trouble already met
        self._refusals = 0  # in that trouble
        self._holds = 0  # Retry-Afters since it last grew freely
        self._held_until = self._calm_until = self._last_start = 0.0
        self._before_shrinking = 0, 0.0  # the last round's limit and mean, if it was too slow

    def configure(self, ceiling: int, timeout: float) -> None:
        self._ceiling, self._timeout = ceiling, timeout
        self.limit = min(self.limit, ceiling)

    def start_afresh(self) -> None:
        self._quickest = self._fastest = math.inf
        self._spread = self._careful_rounds = self._holds = 0
        self._held_until = self._calm_until = 0
        self._change(min(self.limit, FIRST_LIMIT), "finding its pace")

    def start(self, now: float, more_waiting: bool) -> int:
        """Returns the request's ticket."""
        is_hold_lifted = now < self._held_until - 1
        if is_hold_lifted or (now - self._last_start > _FORGET_AFTER and not self.in_flight):
            self.start_afresh()
        self._last_start = now
        self.in_flight += 1
        self._tickets += 1
        current = self._round
        if self._tickets <= current.end:
            current.crowd += (self.in_flight - current.crowd) / (self._tickets - current.first)
        if more_waiting and self.in_flight >= self.limit:
            current.was_full = True
        return self._tickets - 1

    def answered(self, ticket: int, seconds: float | None, now: float, load: Load) -> None:
        """`seconds` is None if the request says nothing about the endpoint's speed."""
        self.in_flight -= 1
        current = self._round
        if current.first <= ticket < current.end:
            if seconds is not None:
                current.count += 1
                current.total += seconds
                current.squares += seconds * seconds
            current.awaited -= 1
            if not current.awaited:
                self._judge(current, now, load)

    def timed_out(self, ticket: int, now: float, load: Load) -> None:
        if ticket >= self._trouble_ticket:
            self._trouble_ticket = self._tickets
            self._shrink(min(self.limit, self.in_flight) // 2, "time-outs")
        self.answered(ticket, None, now, load)

    def refused(self, ticket: int, now: float, retry_after: float) -> None:
        """Falls to what the endpoint has accepted, and stays there for a while."""
        if ticket >= self._trouble_ticket:
            self._trouble_ticket, self._refusals = self._tickets, 0
            self.limit = min(self.limit, self.in_flight)
            self._holds += bool(retry_after)
        self.in_flight -= 1
        self._refusals += 1
        self._shrink(self.limit - 1, "refusals")
        if retry_after:
            # Each try at more that is refused costs a whole wait, so tries become rarer.
            self._held_until = now + retry_after
            calm = min(4 ** min(self._holds, 5) / 2, 10 * retry_after)
            self._calm_until = self._held_until + calm
        elif self._refusals > self.limit / 20:  # fewer may be stray errors
            self._calm_until = max(self._calm_until, now + 3 * self.answer_seconds)

    def _judge(self, ended: _Round, now: float, load: Load) -> None:
        if not ended.count:
            self._change(self.limit, self.reason)
            return
        mean = self.answer_seconds = ended.total / ended.count
        spread = math.sqrt(max(0, ended.squares / ended.count - mean * mean))
        self._spread = max(spread, 0.9 * self._spread)
        self._fastest = min(self._fastest, mean)
        doubt = 2 * self._spread / math.sqrt(ended.count)
        if mean + doubt < self._usual():
            self._quickest, self._quickest_count = mean, ended.count
        usual = self._usual() + _NOISE
        # An answer waits for up to three turns of our own loop, which is not the endpoint's fault.
        ours = 3 * load.lag
        theirs = mean - doubt - ours
        is_relay_busy = load.busy > _SATURATED or ours > mean / 2
        (last_limit, last_mean), self._before_shrinking = self._before_shrinking, (0, 0.0)
        was_in_vain = self.limit <= 0.6 * last_limit and abs(mean - last_mean) < 0.1 * last_mean
        was_in_vain &= mean < self._timeout / 4  # or else other senders may have filled its queue

        if theirs > _SLOW * usual and self.limit > 2 and not was_in_vain:
            self._before_shrinking = self.limit, mean
            self._shrink(int(self.limit * max(0.5, _QUICK * usual / theirs)), "slow answers")
        elif theirs > _SLOW * usual:  # it is this slow even with no queue
            self._quickest, self._quickest_count, self._careful_rounds = mean, ended.count, 0
            self._change(last_limit if was_in_vain else self.limit, "finding its pace")
        elif not ended.was_full or now < self._calm_until:
            self._change(self.limit, self.reason)
        elif is_relay_busy and self.limit >= _ENOUGH_FOR_A_CORE:
            self._change(self.limit, "a busy relay")
        else:
            self._grow(theirs / usual, per_second=ended.crowd / max(mean, _NOISE))

    def _grow(self, slowdown: float, per_second: float) -> None:
        is_quick = slowdown <= _QUICK
        self._careful_rounds = max(0, self._careful_rounds - 1) if is_quick else _CAREFUL_ROUNDS
        if not self._careful_rounds:
            self._holds = 0
        careful = self.limit + max(1, self.limit // 8)
        wanted = careful if self._careful_rounds else self.limit * (4 if self.limit < _SMALL else 2)
        # Even if every added request only queued, it should be answered in half of the time-out.
        safe = int(per_second * self._timeout / 2)
        if self.answer_seconds > self._timeout / 3 and self.answer_seconds <= 1.1 * self._fastest:
            safe = max(safe, careful)  # it has always been this slow
        if safe <= self.limit:
            self._change(self.limit, "slow answers")
        elif (grown := min(wanted, safe)) >= self._ceiling:
            self._change(grown, "its ceiling")
        else:
            self._change(grown, self.reason if self._careful_rounds else "finding its pace")

    def _usual(self) -> float:
        """The most that the quickest round's mean could be, had it not been lucky."""
        # A queue spreads answer times by itself, since some requests wait one turn more.
        own_spread = max(0, self._spread - self._quickest / 2)
        return self._quickest + 2 * own_spread / math.sqrt(self._quickest_count)

    def _shrink(self, limit: int, reason: Reason) -> None:
        self._careful_rounds = _CAREFUL_ROUNDS
        self._change(limit, reason)

    def _change(self, limit: int, reason: Reason) -> None:
        self.limit, self.reason = max(1, min(limit, self._ceiling)), reason
        self._round = _Round(self._tickets, self.limit)
