import uuid
from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.brokers import BROKERS, Missing


def on(*names):
    """Runs a test on these brokers. Each one's tests share a worker, so that it is started once."""
    cases = [
        pytest.param(name, marks=[pytest.mark.slow, pytest.mark.xdist_group(name)])
        for name in names or BROKERS
    ]
    return pytest.mark.parametrize("broker", cases, indirect=True)


@pytest.fixture(scope="session")
def running_brokers():
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(BROKERS[name]()))


@pytest.fixture
def broker(request, running_brokers):
    try:
        server = running_brokers(request.param)
    except Missing as reason:
        pytest.skip(str(reason))
    server.name = request.param
    return server


@pytest.fixture
def prefix():
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def topic(broker, prefix):
    """One that exists, and keeps order."""
    broker.create(name := prefix + ".fifo" * (broker.name == "sqs"))
    return name
