"""The project's SQL, shipped inside the package as `outbox_relay.sql`."""
