"""The fault run: `python -m tests.faults.run --events 200000 --faults 100`.

The seed fixes the faults and the dice. Timing is the machine's, so no two runs are the same.
"""

import argparse
import asyncio
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

from aiohttp import web

from outbox_relay.runtime.serving import serve
from outbox_relay.settings import Address
from outbox_relay.subscriptions.signing import new_secret
from outbox_relay.testing import ThrowawayPostgres, install_schema
from tests.faults import actors
from tests.faults.checker import check
from tests.support.outbox import Outbox
from tests.support.sockets import Proxy

FAULTS = ("SIGKILL", "SIGSTOP", "SIGTERM", "Postgres stopped", "connections cut")
LEASE = 2
# Each takes away one safeguard, and widens the race that it guards, so that a short run hits it.
# They rewrite functions: (function, its text, the replacement).
SABOTAGE = {
    "fencing": [
        ("acknowledge", ".applied = 0", ".applied < 0"),
        ("lease", "+ request.lease", "+ request.lease / 8"),
    ],
    "order lock": [
        ("lock_lanes", "perform pg_advisory_xact_lock_shared(1869968482, 2)", "null"),
        ("enqueue", "order by event_seq;", "order by event_seq; perform pg_sleep(0.1);"),
    ],
    "inbox": [],
}


class FaultRun:
    def __init__(self, stack, seed, sabotage):
        self.pick, self.done = random.Random(seed), Counter()
        self.server = stack.enter_context(ThrowawayPostgres(max_connections=200, fsync="off"))
        install_schema(self.server.url)
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.outbox = outbox = stack.enter_context(Outbox(self.server.url, None, directory))
        outbox.db.execute(actors.TABLES)
        for name, text, replacement in SABOTAGE.get(sabotage, []):
            source = outbox.value("select pg_get_functiondef(%s::regproc)", f"outbox.{name}")
            assert text in source
            outbox.db.execute(source.replace(text, replacement))

        secret = new_secret()
        self.receiver = actors.Receiver(outbox.url, seed, secret, use_inbox=sabotage != "inbox")
        url = self._serve(stack)
        outbox.subscribe(f"{url}/single", secret=secret)
        outbox.subscribe(f"{url}/batched", secret=secret, event_types="to.both", batch_size=20)
        outbox.subscribe("handler:ledger", event_types="to.both", timeout="30s")
        self.proxy = Proxy(outbox, outbox.url)
        self.replicas = [self._start_replica() for _ in range(3)]
        self.produced = self.allowed = 0
        self.finished = threading.Event()

    def _serve(self, stack):
        started, stop = Future(), Future()

        async def main():
            app = web.Application()
            app.router.add_post("/{consumer}", self.receiver.handle)
            async with serve(app, Address("127.0.0.1", 0)) as url:
                started.set_result(url)
                await asyncio.wrap_future(stop)

        threading.Thread(target=asyncio.run, args=[main()], daemon=True).start()
        stack.callback(stop.set_result, None)
        return started.result()

    def _start_replica(self):
        return self.outbox.spawn(
            "--app", "tests.faults.actors:relay", ready=False, database_url=self.proxy.url,
            lease=f"{LEASE}s", tick="300ms", total_timeout="2s", retry_schedule="100ms",
            max_attempts=1000,
        )  # fmt: skip

    def _may_go_on(self, committed):
        self.produced += committed
        while self.produced >= self.allowed and not self.finished.wait(0.005):
            pass
        return not self.finished.is_set()

    def _keep_three_replicas(self):
        """As a supervisor would. One that starts while Postgres is down exits, by design."""
        self.replicas = [r if r.poll() is None else self._start_replica() for r in self.replicas]

    def _wait(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.outbox.log.read_text()[-3000:]
            self._keep_three_replicas()
            time.sleep(0.05)

    def _effects(self):
        return self.outbox.value("select last_value from effects_place_seq")

    def _inflict(self, fault):
        victim = self.pick.choice(self.replicas)
        if fault == "Postgres stopped":
            self.server.stop("immediate")
            self.server.start()
            self.outbox.db = self.outbox.connect(autocommit=True)
        elif fault == "connections cut":
            self.proxy.cut()
        elif fault == "SIGSTOP":
            victim.send_signal(signal.SIGSTOP)
            time.sleep(LEASE * self.pick.uniform(0.5, 2))
            victim.send_signal(signal.SIGCONT)
        else:
            victim.send_signal(getattr(signal, fault))
        self.done[fault] += 1

    def play(self, events, faults, kinds):
        producers = [
            threading.Thread(
                target=actors.produce, args=[self.outbox.url, self.pick.random(), self._may_go_on]
            )
            for _ in range(4)
        ]
        for producer in producers:
            producer.start()
        plan = (list(kinds) * faults)[:faults]
        self.pick.shuffle(plan)
        try:
            for step, fault in enumerate(plan, 1):
                # Each fault strikes while events are being produced and delivered.
                before, self.allowed = self._effects(), events * step // faults
                self._wait(
                    lambda n=before + events // faults // 3: self._effects() > n or self._is_idle()
                )
                self._inflict(fault)
                self._wait(lambda: self.produced >= self.allowed)
        finally:
            self.finished.set()
            for producer in producers:
                producer.join()
        self._wait(self._is_idle)

    def _is_idle(self):
        return self.produced >= self.allowed and self.outbox.is_idle()


def fault_run(events, faults, seed=1, sabotage=None, kinds=FAULTS):
    started = time.monotonic()
    with ExitStack() as stack:
        run = FaultRun(stack, seed, sabotage)
        run.play(events, faults, kinds)
        outbox = run.outbox
        crashes = [line for line in outbox.log.read_text().splitlines() if "has failed" in line]
        return {
            "wrong": check(outbox.db) | {"relay crashes": len(crashes)},
            "events": outbox.count("produced"),
            "effects": outbox.count("effects"),
            "requests": run.receiver.requests,
            "faults": dict(run.done),
            "seconds": round(time.monotonic() - started),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sabotage", choices=SABOTAGE)
    report = fault_run(**vars(parser.parse_args()))
    for name, value in report.items():
        print(f"{name}: {value}")
    sys.exit(any(report["wrong"].values()))
