"""The event loop that a blocking client runs on its own thread."""

import asyncio
from concurrent.futures import ThreadPoolExecutor


def new_event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:  # it has no Windows version
        # Windows' loop takes over the program's signal wake-up socket if it is made on the main thread.
        with ThreadPoolExecutor(max_workers=1) as other_thread:
            return other_thread.submit(asyncio.new_event_loop).result()
    return uvloop.new_event_loop()
