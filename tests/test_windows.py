"""What Windows lacks is taken away, on whichever system runs the tests."""

import signal
import sys
import tomllib

from packaging.requirements import Requirement

from tests.support.outbox import ROOT, wait_until

AS_ON_WINDOWS = """
import asyncio, os, signal, sys

import click

sys.modules |= dict.fromkeys(["uvloop", "fcntl", "grp", "pwd", "resource", "termios"])
del os.fork, os.geteuid, os.getuid, signal.SIGHUP, signal.SIGKILL
del asyncio.SelectorEventLoop.add_signal_handler  # the base class raises NotImplementedError

import outbox_relay.runtime.loops
from outbox_relay.cli import main

outbox_relay.runtime.loops._ON_WINDOWS = True
main()
"""


def test_uvloop_is_required_everywhere_but_on_windows():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (uvloop,) = [wanted for wanted in map(Requirement, listed) if wanted.name == "uvloop"]
    platforms = ["linux", "darwin", "win32"]
    assert [uvloop.marker.evaluate({"sys_platform": p}) for p in platforms] == [True, True, False]


def test_the_commands_need_nothing_that_windows_lacks(outbox, empty_url, receiver):
    def launch(*arguments):
        command = [sys.executable, "-c", AS_ON_WINDOWS, *arguments]
        return outbox.launch(*command, database_url=empty_url)

    for arguments in (["migrate"], ["subscription", "add", receiver.url], ["emit", "a", "1"]):
        assert launch(*arguments).wait() == 0, outbox.log.read_text()
    relay, listener = launch("run"), launch("listen", "--address", "127.0.0.1:0")
    assert receiver.wait_for(1)[0].json["data"] == 1
    wait_until(lambda: "Listening on" in outbox.log.read_text())
    for process in (relay, listener):
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0, outbox.log.read_text()
