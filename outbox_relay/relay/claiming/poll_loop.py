"""The relay's main loop, which decides when to poll next."""

import asyncio
from itertools import islice
from time import monotonic

from outbox_relay.relay.claiming.backlog import Backlog
from outbox_relay.relay.claiming.claimer import Claimer
from outbox_relay.relay.claiming.listener import Listener
from outbox_relay.relay.claiming.sweeper import Sweeper
from outbox_relay.relay.sending.queues import Queues
from outbox_relay.settings import Settings

_FLAT_OUT = 2000  # deliveries a second
_BUSY_POLL, _QUIET_AFTER, _SLOW_POLL = 0.001, 0.02, 0.05


class PollLoop:
    def __init__(
        self,
        settings: Settings,
        claimer: Claimer,
        sweeper: Sweeper,
        listener: Listener,
        backlog: Backlog,
        queues: Queues,
    ) -> None:
        self._claimer, self._sweeper, self._listener = claimer, sweeper, listener
        self._backlog, self._queues, self._tick = backlog, queues, settings.tick.total_seconds()
        self._routed_at = self._rate = 0.0
        self._finished = 0
        self._stopped = False
        self.turned_at = monotonic()

    async def run(self) -> None:
        routed = False
        while not self._stopped:
            self._backlog.wake.clear()
            self._measure_rate()
            was_asleep = self._listener.asleep
            split = routed and self._waits_for_postgres()
            turn = self._claimer.take_split_turn if split else self._claimer.take_turn
            if routed := await turn(self._sweeper.route_from):
                self._routed_at = monotonic()
            await self._let_work_gather(routed)
            await self._rest(was_asleep)

    def stop(self) -> None:
        self._stopped = True
        self._backlog.wake.set()

    def _measure_rate(self) -> None:
        """Deliveries a second, averaged over the last 50 ms or so."""
        now, finished = monotonic(), self._queues.finished
        self._rate = (self._rate * 0.05 + finished - self._finished) / (0.05 + now - self.turned_at)
        self.turned_at, self._finished = now, finished

    def _waits_for_postgres(self) -> bool:
        """Batches can drain faster than Postgres supplies them."""
        return self._rate > _FLAT_OUT and any(
            self._queues.get(number).batch_size > 1 for number in islice(self._backlog.due, 32)
        )

    async def _let_work_gather(self, routed: bool) -> None:
        """With the senders flat out, fewer and larger turns are cheaper."""
        if self._rate > _FLAT_OUT and not self._waits_for_postgres():
            seconds_queued = self._queues.waiting / self._rate
            await asyncio.sleep(min(0.03, max(0.01 if routed else 0, seconds_queued / 4)))

    async def _rest(self, was_asleep: bool) -> None:
        """Polls while events keep coming, then asks producers to notify, and sleeps."""
        # Up to when it last looked: a pause of its own is no sign that producers have stopped.
        quiet = self.turned_at - max(self._routed_at, self._listener.notified_at)
        self._listener.want_sleep(quiet > _QUIET_AFTER)
        if quiet <= _QUIET_AFTER:
            pause = _BUSY_POLL
        elif was_asleep and self._listener.asleep and not self._backlog.due:
            # That turn began after producers started to notify, so it has missed nothing.
            pause = self._tick
        else:
            pause = min(_SLOW_POLL, quiet / 2)
        alarm = asyncio.get_running_loop().call_later(pause, self._backlog.wake.set)
        try:
            await self._backlog.wake.wait()
        finally:
            alarm.cancel()
