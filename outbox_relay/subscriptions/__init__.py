"""The one description of a subscription, and its secrets."""
