"""The event loops that this package starts itself, which differ on Windows."""

import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

T = TypeVar("T")
_ON_WINDOWS = sys.platform == "win32"


def is_windows() -> bool:
    return _ON_WINDOWS


def run_in_new_loop(work: Coroutine[Any, Any, T]) -> T:
    if _ON_WINDOWS:  # it has no uvloop, and psycopg cannot use its default loop
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            return runner.run(work)
    with closing(work):  # or a failed import would end in a warning that it never ran
        import uvloop

        return uvloop.run(work)


def run_on_thread(work: Coroutine[Any, Any, T]) -> T:
    """Blocks until it is done. The caller's own thread may already run a loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run_in_new_loop, work).result()


def on_stop_signals(action: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        if _ON_WINDOWS:  # its loops have no signal handlers
            signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(action))
        else:
            loop.add_signal_handler(number, action)
