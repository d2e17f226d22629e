"""Finds every app's `outbox_handlers.py`, and joins in Django's checks and `migrate`."""

from django.apps import AppConfig
from django.core import checks
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules

from outbox_relay.django.checks import check_outbox
from outbox_relay.django.migrating import after_migrate


class OutboxConfig(AppConfig):  # type: ignore[misc]
    name, label, verbose_name = "outbox_relay.django", "outbox_relay", "Outbox"

    def ready(self) -> None:
        autodiscover_modules("outbox_handlers")
        checks.register(check_outbox, "outbox")
        post_migrate.connect(after_migrate, sender=self)
