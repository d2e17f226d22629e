"""Event loops, servers, waits and exits: what any of our processes needs."""
