"""Three relay processes, kept running as a supervisor would, and what their log says."""

import re
from collections import Counter

LEASE = 2


class Relays:
    def __init__(self, outbox, app):
        self._outbox, self._app = outbox, app
        self.processes = [self._start() for _ in range(3)]

    def restart_the_dead(self):
        """One that starts while Postgres is down exits, by design."""
        self.processes = [p if p.poll() is None else self._start() for p in self.processes]

    def crashes(self):
        return self._outbox.log.read_text().count("the relay has failed")

    def repairs(self):
        """By the rule that was broken. Each would have been a fault, had the sweep not met it."""
        return Counter(re.findall(r"repaired the queue: ([\w ]+)", self._outbox.log.read_text()))

    def _start(self):
        return self._outbox.spawn(
            "--app", f"tests.faults.actors.{self._app}:relay", ready=False,
            lease=f"{LEASE}s", tick="300ms", total_timeout="2s", retry_schedule="100ms",
            max_attempts=1000,
            claim_size=2000,  # so that a busy relay's share still fills large batches
        )  # fmt: skip
