"""For `manage.py check`, which Django also runs before most commands."""

from typing import Any

from django.core import checks

from outbox_relay.django import conf
from outbox_relay.errors import InvalidInput


def check_outbox(**options: Any) -> list[Any]:
    from outbox_relay.django.handling import relay
    from outbox_relay.settings import Settings

    try:
        settings = Settings(**conf.outbox_settings())
    except InvalidInput as error:
        return [checks.Error(str(error), id="outbox_relay.E001")]
    found = []
    if not settings.encryption_key:
        problem = 'OUTBOX has no "ENCRYPTION_KEY", so a relay cannot start'
        hint = "`manage.py outbox keygen` makes one. OUTBOX_ENCRYPTION_KEY may hold it instead."
        found.append(checks.Warning(problem, hint, id="outbox_relay.W001"))
    for handler in relay.handlers.values():
        try:
            _ = handler.reader
        except InvalidInput as error:
            found.append(checks.Error(str(error), id="outbox_relay.E002"))
    return found
