"""Finds the subscriptions that have due work, and leases it from Postgres."""
