"""Runs a relay as a process, or several under one parent that speaks for them."""

import asyncio
import gc
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

import msgspec

from outbox_relay.errors import InvalidInput, OutboxError
from outbox_relay.relay import Relay
from outbox_relay.runtime.failure import explain
from outbox_relay.runtime.loops import on_stop_signals, run_in_new_loop
from outbox_relay.settings import Settings
from outbox_relay.telemetry.endpoint import serve_telemetry
from outbox_relay.telemetry.logs import configure_logging
from outbox_relay.telemetry.sdk import tracing_from_environment
from outbox_relay.telemetry.stats import Report, Stats

_REPORT_SECONDS = 0.5
_SILENT_SECONDS = 10


@dataclass(frozen=True)
class Job:
    app: str | None
    drain: bool
    log_level: str

    def load_relay(self) -> Relay:
        if not self.app:
            return Relay()
        sys.path.insert(0, os.getcwd())
        try:
            relay = pkgutil.resolve_name(self.app)
        except (ImportError, AttributeError, ValueError) as error:
            raise InvalidInput(f"--app {self.app}: {error}") from None
        if not isinstance(relay, Relay):
            raise InvalidInput(f"--app {self.app} is not a Relay; write it as module:relay")
        return relay


def run_here(job: Job, parent: Connection | None = None) -> None:
    configure_logging(job.log_level)
    relay = job.load_relay()
    if parent:
        relay = relay.with_settings(metrics_address=None)
    with tracing_from_environment():
        # What exists by now lives for good. Each request makes garbage, but few cycles.
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        run_in_new_loop(_run(relay, job.drain, parent))


async def _run(relay: Relay, drain: bool, parent: Connection | None) -> None:
    on_stop_signals(relay.stop)
    reporting = parent and asyncio.create_task(_keep_reporting(relay, parent))
    await relay.run(drain=drain, restart=False)  # restarting is the platform's job
    if reporting:
        reporting.cancel()


async def _keep_reporting(relay: Relay, parent: Connection) -> None:
    while True:
        try:
            parent.send(relay.report())
        except OSError:  # the parent is dead, so nobody else will stop this process
            relay.stop()
        await asyncio.sleep(_REPORT_SECONDS)


def _work(job: Job, parent: Connection) -> None:
    try:
        run_here(job, parent)
    except Exception as error:
        if not (message := explain(error)):
            raise
        parent.send(message)
        sys.exit(1)


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(job, theirs))
        self.process.start()
        theirs.close()
        self.error: str | None = None
        self._report = Report(Stats(), ready=False, listening=False, stuck=False)
        self._heard_at = time.monotonic()

    def read(self) -> None:
        try:
            while self._pipe.poll():
                message, self._heard_at = self._pipe.recv(), time.monotonic()
                if isinstance(message, str):
                    self.error = message
                else:
                    self._report = message
        except (EOFError, OSError):
            pass  # its exit code tells the rest

    def report(self) -> Report:
        silent = time.monotonic() - self._heard_at > _SILENT_SECONDS
        return msgspec.structs.replace(self._report, stuck=self._report.stuck or silent)


def supervise(job: Job, count: int) -> None:
    configure_logging(job.log_level)
    run_in_new_loop(_supervise(job, count, job.load_relay().settings))


async def _supervise(job: Job, count: int, settings: Settings) -> None:
    """If one worker fails, the rest are stopped: restarting is the platform's job."""
    workers: list[_Worker] = []
    stopping = False

    def stop() -> None:
        nonlocal stopping
        stopping = True
        for worker in workers:
            worker.process.terminate()

    on_stop_signals(stop)
    failed = None
    async with serve_telemetry(settings, lambda: [w.report() for w in workers]):
        workers += [_Worker(job) for _ in range(count)]
        running = list(workers)
        while running:
            await asyncio.sleep(0.1)
            for worker in list(running):
                code = worker.process.exitcode
                worker.read()
                if code is not None:
                    running.remove(worker)
                    expected = (code == 0 and job.drain) or (
                        stopping and code in (0, -signal.SIGTERM)
                    )
                    if not expected and not failed:
                        failed = worker.error or f"a worker exited with status {code}"
                        stop()
    if failed:
        raise OutboxError(failed)
