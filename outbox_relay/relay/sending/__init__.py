"""Queues what was claimed, and sends it as slots and limits allow."""
