import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from yarl import URL

from outbox_relay.testing.postgres import free_port, unprivileged
from tests.support.outbox import wait_until


@contextmanager
def run_pgbouncer(database_url, **settings):
    """In transaction mode by default. Round robin makes a client really change backends."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        pytest.skip("pgbouncer is not installed")
    settings = {"pool_mode": "transaction", "server_round_robin": 1, "min_pool_size": 3} | settings
    url, port = URL(database_url), free_port()
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        config = Path(directory, "pgbouncer.ini")
        config.write_text(
            f"[databases]\n* = host={url.host} port={url.port} user={url.user} "
            f"password={url.password}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n"
            "auth_type = any\nunix_socket_dir =\nignore_startup_parameters = extra_float_digits\n"
            + "".join(f"{name} = {value}\n" for name, value in settings.items())
        )
        config.chmod(0o644)
        with subprocess.Popen([program, "-q", config], **unprivileged()) as process:
            try:
                wait_until(lambda: is_open(port))
                yield str(url.with_port(port))
            finally:
                process.kill()


def is_open(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
