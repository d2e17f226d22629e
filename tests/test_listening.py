from contextlib import ExitStack

import psycopg
import pytest

from outbox_relay.db.listening import check_listening, listening
from tests.support.pgbouncer import run_pgbouncer


def hold_backends(stack, url, count):
    """A transaction keeps a pooled backend to itself."""
    connections = [stack.enter_context(psycopg.connect(url)) for _ in range(count)]
    return [conn.execute("select pg_listening_channels()").fetchall() for conn in connections]


@pytest.mark.parametrize("round_robin", [0, 1])
@pytest.mark.parametrize("backends", [1, 2, 3, 4])
async def test_no_backend_of_a_transaction_pooler_is_ever_told_to_listen(
    outbox, backends, round_robin
):
    pool = {"default_pool_size": backends, "min_pool_size": 0, "server_round_robin": round_robin}
    with run_pgbouncer(outbox.url, **pool) as url:
        with ExitStack() as stack:
            hold_backends(stack, url, backends)
        with pytest.raises(psycopg.OperationalError, match="pooler") as refusal:
            await check_listening(url)
        with ExitStack() as stack:
            assert hold_backends(stack, url, backends) == [[]] * backends
    assert "shares its backend" in str(refusal.value)


async def test_a_pooler_in_session_mode_can_listen(outbox):
    with run_pgbouncer(outbox.url, pool_mode="session") as url:
        async with listening(url) as (ears, _):
            cursor = await ears.execute("select pg_listening_channels()")
            assert await cursor.fetchall() == [("outbox",)]
