"""One thread for an explorer's slow work. Only the newest request counts, and an older one can show nothing."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager

Work = Callable[[threading.Event], object]
"""Is given the event that says that its result is no longer wanted."""


class Worker:
    """`lock` guards the explorer's state. After each change to it, `on_change` is called with the lock held.

    A `blocking` worker does each piece of work at once, in the caller's thread.
    """

    def __init__(self, on_change: Callable[[], None], on_error: Callable[[Exception], None], blocking: bool) -> None:
        self.lock, self.blocking = threading.RLock(), blocking
        self._on_change, self._on_error = on_change, on_error
        self._thread = ThreadPoolExecutor(1, "agentfault-explorer")
        self._stale = threading.Event()

    @contextmanager
    def changing(self, stale: threading.Event) -> Iterator[None]:
        """A block in which work changes the state. It ends that work instead, if it has gone stale."""
        with self.lock:
            if stale.is_set():
                raise CancelledError
            yield
            self._on_change()

    def cancel(self) -> None:
        """Make all work so far stale."""
        self._stale.set()
        self._stale = threading.Event()

    def submit(self, work: Work, *, pause: float = 0, stale: threading.Event | None = None) -> None:
        """Do `work` after what came before. Work with its own `stale` event outlives `cancel()`."""
        event = stale or self._stale

        def attempt() -> None:
            try:
                if not event.wait(0 if self.blocking else pause):
                    work(event)
            except Exception as error:
                with self.lock:
                    if not event.is_set():
                        self._on_error(error)
                        self._on_change()

        self._on_change()
        if self.blocking:
            attempt()
        else:
            self._thread.submit(attempt)

    def wait(self) -> None:
        """Return when the work so far is done."""
        self._thread.submit(int).result()

    def close(self) -> None:
        self.cancel()
        self._thread.shutdown(wait=False)
