import sys

import pytest

from outbox_relay.testing.postgres import free_port
from tests.support.outbox import wait_until
from tests.support.pgbouncer import is_open


@pytest.fixture
def console(outbox):
    """The address of a console whose token is "the-token"."""
    port = free_port()
    outbox.launch(
        sys.executable, "-m", "outbox_relay", "console", "--address", f"127.0.0.1:{port}",
        admin_token="the-token", trace_url="http://jaeger.test/trace/{trace_id}",
    )  # fmt: skip
    wait_until(lambda: is_open(port))
    return f"http://127.0.0.1:{port}"
