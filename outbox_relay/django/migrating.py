"""Installs the schema and declares the handlers' subscriptions, on `manage.py migrate`."""

from typing import Any

from django.db import connections, router

from outbox_relay.django import conf
from outbox_relay.errors import InvalidInput

_LABEL = "outbox_relay"


def install(using: str, version: int | None = None) -> None:
    """Applies only what the database lacks, on a connection that can give way and try again."""
    from outbox_relay.db import schema
    from outbox_relay.db.connections import connect

    if connections[using].vendor == "postgresql":
        with connect(conf.database_url(using)) as conn:
            schema.migrate(conn, to_version=version or schema.SCHEMA_VERSION)


def after_migrate(using: str, **_: Any) -> None:
    from django.core.management import CommandError
    from django.db.migrations.loader import MigrationLoader

    from outbox_relay.db.connections import connect
    from outbox_relay.db.executor import Executor
    from outbox_relay.db.schema import installed_schema
    from outbox_relay.django.handling import relay
    from outbox_relay.handlers.declaring import declare

    if not router.allow_migrate(using, _LABEL):
        return
    if MigrationLoader.migrations_module(_LABEL)[0] is None:  # as with pytest's --no-migrations
        install(using)
    if using == conf.alias_of():
        with connect(conf.database_url(using)) as conn:
            if installed_schema(conn).problem():  # only another app was migrated
                return
            try:
                declare(Executor(conn), relay.handlers.values())
            except InvalidInput as error:
                raise CommandError(str(error)) from None
