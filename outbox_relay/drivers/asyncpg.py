from functools import partial
from typing import Any

from outbox_relay.drivers import contract
from outbox_relay.drivers.contract import Binding, Parameters, Statement


def bind(tx: Any) -> Binding:
    if not hasattr(tx, "is_in_transaction"):  # asyncpg's isinstance check is blind to proxies
        raise contract.unsupported(tx.__class__)
    return partial(_run, tx), True


def unwrap(tx: Any) -> Any:
    return tx


async def _run(conn: Any, statement: Statement, parameters: Parameters) -> Any:
    if not conn.is_in_transaction():
        raise contract.not_in_transaction("use `async with conn.transaction():`")
    return await conn.fetchval(statement.numbered, *parameters)
