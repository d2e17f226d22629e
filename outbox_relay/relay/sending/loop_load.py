"""How busy this process's own event loop is."""

import asyncio
from time import monotonic, thread_time

_EVERY = 0.01
_MEMORY = 0.1  # seconds


class LoopLoad:
    """Measures only after `watch`, so that an idle relay has no timer."""

    def __init__(self) -> None:
        self.lag = 0.0  # seconds by which a timer is late
        self.busy = 0.0  # the share of the time in which it computes
        self._is_watching = self._is_wanted = False

    def watch(self) -> None:
        self._is_wanted = True
        if not self._is_watching:
            self._set_timer()

    def _set_timer(self) -> None:
        self._is_watching, self._is_wanted = True, False
        asyncio.get_running_loop().call_later(_EVERY, self._ring, monotonic(), thread_time())

    def _ring(self, set_at: float, computed: float) -> None:
        passed = max(monotonic() - set_at, _EVERY)
        late = passed - _EVERY
        self.lag += (late - self.lag) * (0.5 if late > self.lag else 0.1)
        self.busy += ((thread_time() - computed) / passed - self.busy) * passed / (passed + _MEMORY)
        self._is_watching = False
        if self._is_wanted:
            self._set_timer()
        else:
            self.busy = 0
