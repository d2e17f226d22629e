"""`Admin` on one of Django's databases."""

from typing import Any

from django.db import connections

from outbox_relay.admin import Admin
from outbox_relay.admin.access import Access
from outbox_relay.django import conf


class _Access(Access):
    using: str

    def open_transaction(self) -> object:
        # This connects through Django, so a test that may not use the database is stopped here.
        return None if connections[self.using].get_autocommit() else connections[self.using]

    def database_url(self) -> str:
        return conf.database_url(self.using)


class DjangoAdmin(Admin):
    def __init__(self, using: str | None, **options: Any) -> None:
        self._using = conf.alias_of(using)
        super().__init__(**conf.outbox_settings(using) | options)

    def _new_access(self, connection: object) -> Access:
        access = _Access(self.settings, connection)
        access.using = self._using
        return access
