"""Keeps a relay within its process's limit on open files."""

import logging
from contextlib import suppress

from outbox_relay.runtime import loops
from outbox_relay.settings import Settings

log = logging.getLogger(__name__)
_RESERVE = 256  # for the database, logs, and an application that embeds the relay


def fit_to_open_files(settings: Settings) -> tuple[Settings, int]:
    """The settings to run with, and how many sockets may be kept open for later requests.

    Each request in flight may need a new socket on top of those, so each gets half of the files.
    """
    wanted = settings.max_concurrent_deliveries
    allowed = _raise_limit(2 * wanted + _RESERVE)
    half = max(1, (allowed - min(_RESERVE, allowed // 4)) // 2)
    if half >= wanted:
        return settings, half
    log.warning("only %d files may be open, so at most %d requests go at once", allowed, half)
    return settings.model_copy(update={"max_concurrent_deliveries": half}), half


def _raise_limit(needed: int) -> int:
    if loops.is_windows():
        return min(needed, 512)  # all that its event loop can watch
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return needed
    raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        return raised
    return soft
