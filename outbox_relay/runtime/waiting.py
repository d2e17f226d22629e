"""Waits with a time limit. On Python 3.11, `asyncio.wait_for` can swallow a cancellation."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic


async def until_set(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def until_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = monotonic() + seconds
    while not condition() and monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    return condition()
