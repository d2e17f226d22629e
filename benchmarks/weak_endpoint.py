"""The receiver's model of a service with a few workers, which queues or refuses the rest."""

import asyncio
import time
from collections import deque

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
RETRY_AFTER = 1
REFUSED = b"HTTP/1.1 429 Busy\r\nRetry-After: %d\r\nContent-Length: 0\r\n\r\n" % RETRY_AFTER
ON_THE_WIRE = 0.05  # seconds after a refusal in which requests could not have been recalled


class WeakEndpoint:
    def __init__(self, workers=1, seconds=1):
        self.workers, self._seconds = workers, seconds
        self._queue = deque()
        self._busy = self._served = self._refused = self._inside_wait = 0
        self._wait_began = float("-inf")

    def stats(self):
        return {
            "queued": len(self._queue),
            "served": self._served,
            "refused": self._refused,
            "inside_wait": self._inside_wait,
        }

    def resize(self, workers):
        self.workers = workers
        self._start_work()

    def enqueue(self, reply):
        """Like most servers, it does the work even if the sender has given up."""
        self._queue.append(reply)
        self._start_work()

    def serve_or_refuse(self, reply):
        now = time.monotonic()
        waited = now - self._wait_began
        self._inside_wait += ON_THE_WIRE < waited < RETRY_AFTER
        if self._busy < self.workers:
            self.enqueue(reply)
            return
        self._refused += 1
        if waited >= RETRY_AFTER:
            self._wait_began = now
        reply(REFUSED)

    def _start_work(self):
        while self._queue and self._busy < self.workers:
            self._busy += 1
            loop = asyncio.get_running_loop()
            loop.call_later(self._seconds, self._finish, self._queue.popleft())

    def _finish(self, reply):
        self._busy -= 1
        self._served += 1
        reply(OK)
        self._start_work()
