"""Emitting events inside the application's transaction."""
