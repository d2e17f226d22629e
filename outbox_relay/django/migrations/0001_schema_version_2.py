from typing import Any

from django.db import migrations

from outbox_relay.django.migrating import install


def forwards(_: Any, schema_editor: Any) -> None:
    install(schema_editor.connection.alias, version=2)


class Migration(migrations.Migration):  # type: ignore[misc]
    initial, atomic = True, False
    # Going back keeps the schema, which may hold events that are not yet delivered.
    operations = (migrations.RunPython(forwards, migrations.RunPython.noop),)
