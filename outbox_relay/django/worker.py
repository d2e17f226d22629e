"""The project's relay, for a process in which Django may not be set up yet."""

import django
from django.apps import apps

from outbox_relay.django.handling import relay

__all__ = ["relay"]

if not apps.ready:
    django.setup()
