"""Whether this process should have more requests in flight, over all of its subscriptions.

When answers arrive faster than they are read, more requests only wait here, and each costs more:
a third more with hundreds of sockets than with dozens. Requests that hang cost nothing, so only
the answers count, and never the number in flight.
"""

import asyncio
from collections.abc import Callable

_TURN_SECONDS = 0.001  # or as much longer as the event loop needs for what is ready
_FEW, _MANY = 24, 48  # answers in a turn
_STEP_UP, _STEP_DOWN = 8, 2  # requests, in a turn


class Admission:
    """`on_turn` is called when there may be room again."""

    def __init__(self, on_turn: Callable[[], None]) -> None:
        self.room = _FEW  # for more requests at once; if negative, so many should not be replaced
        self._on_turn = on_turn
        self._answers, self._usual_answers = 0, 0.0
        self._is_counting = False

    def note_start(self) -> None:
        self.room -= 1

    def note_answer(self) -> bool:
        """Returns whether another request may take its place."""
        self._answers += 1
        if not self._is_counting:
            self.await_turn()
        if self.room < 0:
            self.room += 1
            return False
        return True

    def await_turn(self) -> None:
        if not self._is_counting:
            self._is_counting = True
            asyncio.get_running_loop().call_later(_TURN_SECONDS, self._end_turn)

    def _end_turn(self) -> None:
        self._usual_answers += (self._answers - self._usual_answers) / 8
        self._answers, self._is_counting = 0, False
        if self._usual_answers < _FEW:
            self.room = max(self.room, _STEP_UP)
        else:
            self.room = 0 if self._usual_answers < _MANY else -_STEP_DOWN
        self._on_turn()
