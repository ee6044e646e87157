"""A source that has a backlog reads its next batch on another thread, while the last one is written."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from lakewright.execution.memory import release_free_memory
from lakewright.sources.source import ChangeBatch

# Every thread that a read waits for has a name that starts with this.
READING_THREAD = "lakewright-source"


class ReadAhead:
    """This is one read that nobody has asked for yet. `start` has all that decides which batch it gives.

    `read` must change nothing in its source, and must soon raise once the event that it is given is set.
    """

    def __init__(self, start: object, read: Callable[[threading.Event], ChangeBatch | None]) -> None:
        self._start, self._cancelled = start, threading.Event()
        self._thread = ThreadPoolExecutor(1, READING_THREAD)
        self._batch: Future[ChangeBatch | None] = self._thread.submit(self._attempt, read)
        self._thread.shutdown(wait=False)  # it ends with the read

    def batch_from(self, start: object) -> ChangeBatch | None:
        """Wait for the batch if it begins at `start`. None means that the caller must read for itself."""
        return self._batch.result() if start == self._start else None

    def close(self) -> None:
        """Stop the read, and wait for its thread."""
        self._cancelled.set()
        # The garbage collector may close an abandoned run on a thread that this read waits for.
        if not threading.current_thread().name.startswith(READING_THREAD):
            self._thread.shutdown()

    def _attempt(self, read: Callable[[threading.Event], ChangeBatch | None]) -> ChangeBatch | None:
        try:
            release_free_memory()
            return read(self._cancelled)
        except Exception:
            return None  # if the cause lasts, the caller's own read meets it
