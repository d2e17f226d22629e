"""What a relay does beside delivering."""
