"""The receiving side: check the signature, then apply the event once."""
