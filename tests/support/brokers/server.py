import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import trustme

from outbox_relay.testing.postgres import free_port
from tests.support.outbox import wait_until
from tests.support.pgbouncer import is_open

USER, PASSWORD = "relay", "p@ss/word"
LOGIN = "relay:p%40ss%2Fword"


class Missing(Exception):
    """This machine lacks the server."""


@dataclass
class Received:
    body: bytes
    headers: dict
    native: object = None  # as the broker's client gave it

    @property
    def data(self):
        return json.loads(self.body)["data"]


class Server(ExitStack):
    """A subclass has `command()`, `create(topic)` and `read(topic)`, and these settings of a
    subscription: `plain`, `secure`, `untrusted` and `wrong_login`. It takes no message over 1 MiB.
    """

    def __init__(self, for_speed=False):
        super().__init__()
        self.for_speed, self.port, self.tls_port = for_speed, free_port(), free_port()
        self.environment = {}

    def __enter__(self):
        with ExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            authority = trustme.CA()
            leaf = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
            self.ca, self.cert, self.key = (str(self.directory / n) for n in ("ca", "cert", "key"))
            authority.cert_pem.write_to_path(self.ca)
            leaf.cert_chain_pems[0].write_to_path(self.cert)
            leaf.private_key_pem.write_to_path(self.key)
            self.process = None
            stack.callback(self.kill)
            self.prepare(stack)
            self.start()
            self.push(stack.pop_all())
        return self

    def prepare(self, stack):
        pass

    def check_logins(self, on):
        """Most always do."""

    def write(self, name, text):
        (path := self.directory / name).write_text(text)
        return str(path)

    def start(self):
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*map(str, self.command())], cwd=self.directory, stdout=log, stderr=log,
                env=os.environ | self.environment, start_new_session=True,
            )  # fmt: skip
        wait_until(self._is_up, 120)

    def _is_up(self):
        assert self.process.poll() is None, (self.directory / "log").read_text()[-3000:]
        return is_open(self.port) and is_open(self.tls_port)

    def kill(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            wait_until(lambda: not is_open(self.port))

    def go_away(self):
        self.kill()

    def come_back(self):
        self.start()

    def freeze(self, seconds):
        os.killpg(self.process.pid, signal.SIGSTOP)
        time.sleep(seconds)
        os.killpg(self.process.pid, signal.SIGCONT)


def program(name, *directories):
    if found := shutil.which(
        name, path=os.pathsep.join([*directories, os.environ["PATH"], "/usr/sbin"])
    ):
        return found
    raise Missing(f"{name} is not installed")
