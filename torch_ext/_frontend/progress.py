"""Shows that a long capture is alive."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

PATIENCE = 5  # seconds


@contextlib.contextmanager
def showing_progress(what: str) -> Iterator[None]:
    stream, start, finished = sys.stderr, time.monotonic(), threading.Event()  # capture redirects sys.stderr

    def show() -> None:
        if finished.wait(PATIENCE):
            return
        while not finished.is_set():
            print(f"\rtorch_ext: capturing {what}, {time.monotonic() - start:.0f} s", end="", file=stream, flush=True)
            finished.wait(1 if stream.isatty() else PATIENCE)
        print(file=stream)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
