from functools import partial
from typing import Any

from outbox_relay.drivers import contract
from outbox_relay.drivers.contract import Binding, Parameters, Statement


def bind(tx: Any) -> Binding:
    if getattr(tx, "vendor", None) != "postgresql":
        raise contract.unsupported(tx.__class__)
    return partial(_run, tx), False


def unwrap(tx: Any) -> Any:
    return tx.connection


def _run(connection: Any, statement: Statement, parameters: Parameters) -> Any:
    if connection.get_autocommit():
        raise contract.not_in_transaction("use `transaction.atomic()` or ATOMIC_REQUESTS")
    with connection.cursor() as cursor:
        cursor.execute(statement.percent, parameters)
        return cursor.fetchone()[0]
