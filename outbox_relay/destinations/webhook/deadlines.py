"""One timer for all requests in flight. A timer each would add a tenth to a request's cost."""

import asyncio
import math
from time import monotonic
from typing import Any


class Deadlines:
    """Cancels a task that has not called `finish` in time."""

    def __init__(self) -> None:
        self._deadlines: dict[asyncio.Task[Any], float] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf

    def start(self, task: asyncio.Task[Any], seconds: float) -> None:
        self._deadlines[task] = deadline = monotonic() + seconds
        if deadline < self._alarm_at:
            self._set_alarm(deadline)

    def finish(self, task: asyncio.Task[Any]) -> None:
        self._deadlines.pop(task, None)

    def explains_cancellation(self, task: asyncio.Task[Any]) -> bool:
        """Whether its deadline, and nothing else, cancelled the task. If so, it may go on."""
        return task not in self._deadlines and task.uncancel() == 0

    def _set_alarm(self, moment: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = moment
        self._alarm = asyncio.get_running_loop().call_later(moment - monotonic(), self._ring)

    def _ring(self) -> None:
        now, self._alarm_at = monotonic(), math.inf
        for task in [task for task, deadline in self._deadlines.items() if deadline <= now]:
            del self._deadlines[task]
            task.cancel()
        if self._deadlines:
            self._set_alarm(min(self._deadlines.values()))
