"""How late this process's own event loop is running."""

import asyncio
from time import monotonic

_EVERY = 0.01


class LoopLag:
    """Measures only after `watch`, so that an idle relay has no timer."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._due: float | None = None
        self._is_wanted = False

    def watch(self) -> None:
        self._is_wanted = True
        if self._due is None:
            self._set_timer()

    def _set_timer(self) -> None:
        self._due, self._is_wanted = monotonic() + _EVERY, False
        asyncio.get_running_loop().call_later(_EVERY, self._ring)

    def _ring(self) -> None:
        late = max(0, monotonic() - (self._due or 0))
        self.seconds += (late - self.seconds) * (0.5 if late > self.seconds else 0.1)
        self._due = None
        if self._is_wanted:
            self._set_timer()
