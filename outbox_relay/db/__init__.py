"""Connections, named queries, migrations and LISTEN."""
