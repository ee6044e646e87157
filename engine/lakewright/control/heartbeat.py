"""A heartbeat keeps a row of the control database from expiring while its process lives."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from lakewright.errors import StorageError
from lakewright.text import get_logger

LEASE_TIME = timedelta(seconds=30)

# Several renewals in a row may be late or fail before a lease expires.
_RENEWALS_PER_LEASE_TIME = 6

_log = get_logger(__name__)


@contextmanager
def heartbeat(renew: Callable[[], object], lease_time: timedelta) -> Iterator[None]:
    """Call `renew` from a thread until the block ends."""
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(lease_time.total_seconds() / _RENEWALS_PER_LEASE_TIME):
            try:
                renew()
            except StorageError as error:
                _log.warning("A renewal failed, and will be tried again. %s", error)

    thread = threading.Thread(target=beat, name="lakewright-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
