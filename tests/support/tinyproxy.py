import shutil
import subprocess

import pytest

from outbox_relay.testing.postgres import free_port
from tests.support.outbox import wait_until
from tests.support.pgbouncer import is_open


class Tinyproxy:
    """With a login. Its log has a line for each request."""

    def __init__(self, directory):
        if not shutil.which("tinyproxy"):
            pytest.skip("tinyproxy is not installed")
        self.port, self._config, self._log = (
            free_port(),
            directory / "proxy.conf",
            directory / "proxy.log",
        )
        self.url = f"http://me:hush-proxy@127.0.0.1:{self.port}"
        lines = [
            f"Port {self.port}",
            "Listen 127.0.0.1",
            "BasicAuth me hush-proxy",
            "MaxClients 300",
        ]
        self._config.write_text("\n".join([*lines, f'LogFile "{self._log}"', "LogLevel Connect\n"]))

    def requests(self, part):
        return self._log.read_text().count(f"): {part}")

    def start(self):
        self.process = subprocess.Popen(["tinyproxy", "-d", "-c", self._config])
        wait_until(lambda: is_open(self.port))

    def stop(self):
        self.process.kill()
        self.process.wait()
