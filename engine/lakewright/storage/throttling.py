"""This module decides how long to wait for a store that asks its clients to slow down."""

import math
import time

from lakewright.clock import interrupted
from lakewright.errors import StorageError

PATIENCE_SECONDS = 300
# This is well under a lease's expiry, so that a throttled renewal or heartbeat gets several chances.
LONGEST_BACKOFF_SECONDS = 5.0

_UNWINDING_SECONDS = 120


class ThrottledError(StorageError):
    """The store asked us to slow down. The same call may succeed later."""


class Patience:
    """This decides whether a throttled call goes on waiting.

    Once one call has given up, or the user has interrupted, the work unwinds through many more calls. For a while
    those do not wait, or the minutes would add up.
    """

    _ended_at = -math.inf

    def end(self) -> None:
        self._ended_at = time.monotonic()

    def allows(self, seconds_waited: float) -> bool:
        if seconds_waited >= PATIENCE_SECONDS:
            self.end()
        return time.monotonic() - self._ended_at > _UNWINDING_SECONDS and not interrupted.is_set()


# A process has one, because the work that unwinds may use any of its threads and handles.
patience = Patience()
