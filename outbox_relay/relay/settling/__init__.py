"""Decides what each result means, and writes that to Postgres."""
