"""A clock that tests move by hand, and a bounded wait for what another thread or process does."""

import time
from datetime import UTC, datetime, timedelta

from lakewright.clock import Clock


class SteppedClock(Clock):
    """Stands still until it is advanced. Sleeping advances it, so a long wait takes no real time."""

    def __init__(self):
        self.start = self._now = datetime.now(UTC)

    def now(self):
        return self._now

    def sleep(self, seconds):
        self._now += timedelta(seconds=seconds)

    def catch_up(self):
        """Move to the real time, which other processes go by."""
        self._now = max(self._now, datetime.now(UTC))

    @property
    def seconds_passed(self):
        return (self._now - self.start).total_seconds()


def wait_until(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "the awaited condition never held"
        time.sleep(0.01)
