"""Runs the command in a real process, forked from one that has done the slow imports already."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["outbox_relay.cli", "outbox_relay.admin.doctor", "outbox_relay.relay.workers",
     "outbox_relay.relay.supervisor", "rich.table", __name__]
)  # fmt: skip


def _main(arguments, environment, directory, streams):
    from outbox_relay.cli import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY), number)
    sys.stdin, sys.argv = open(0), ["outbox-relay", *arguments]  # noqa: SIM115
    main()


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, environment, streams):
        given = [*map(str, arguments)], environment, os.getcwd(), streams
        self._process = _CONTEXT.Process(target=_main, args=given)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill
        self.terminate = self._process.terminate

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("outbox-relay", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def run_forked(arguments, environment, given, timeout):
    with tempfile.TemporaryDirectory() as directory:
        streams = [Path(directory, name) for name in ("in", "out", "err")]
        for path, content in zip(streams, (given, b"", b""), strict=True):
            path.write_bytes(content)
        process = Forked(arguments, environment, streams)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(
            arguments, status, *(p.read_bytes() for p in streams[1:])
        )
