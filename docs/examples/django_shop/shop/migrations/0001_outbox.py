from django.db import migrations

from outbox_relay import migration_statements


class Migration(migrations.Migration):
    operations = (migrations.RunSQL(migration_statements(0, 1)),)
