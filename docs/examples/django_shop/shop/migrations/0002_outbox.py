from django.db import migrations

from outbox_relay import migration_statements


class Migration(migrations.Migration):
    dependencies = (("shop", "0001_outbox"),)
    operations = (migrations.RunSQL(migration_statements(1, 2)),)
