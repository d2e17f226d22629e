"""Step two: queue what was claimed, and send it as slots and limits allow."""
