"""Step one: find the subscriptions that have due work, and lease it from Postgres."""
