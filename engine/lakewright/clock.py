"""Supplies the time and new ids. Both are passed in, so that a test can replay any history."""

import threading
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime

# This is set once a signal has told the process to stop, so that the long waits of all its threads end early.
interrupted = threading.Event()


class Clock:
    """A clock gives the system's time and randomness. Subclass it to control them."""

    def now(self) -> datetime:
        return datetime.now(UTC)

    def elapsed(self) -> float:
        """Return the seconds since an arbitrary start. They never step back."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def every(self, seconds: float, action: Callable[[], None]) -> Callable[[], None]:
        """Repeat `action` in the background. The function returned stops that, and waits for it."""
        stopped = threading.Event()

        def repeat() -> None:
            while not stopped.wait(seconds):
                action()

        def stop() -> None:
            stopped.set()
            thread.join()

        thread = threading.Thread(target=repeat, name="lakewright-timer", daemon=True)
        thread.start()
        return stop

    def new_id(self) -> uuid.UUID:
        return uuid.uuid4()
