"""A heartbeat keeps a row of the control database from expiring while its process lives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from lakewright.clock import Clock
from lakewright.control.database import warn_on_failure

LEASE_TIME = timedelta(seconds=30)

# Several renewals in a row may be late or fail before a lease expires.
_RENEWALS_PER_LEASE_TIME = 6


@contextmanager
def heartbeat(renew: Callable[[], object], lease_time: timedelta = LEASE_TIME) -> Iterator[None]:
    """Call `renew` from a thread until the block ends."""

    def beat() -> None:
        with warn_on_failure("A renewal failed, and will be tried again."):
            renew()

    stop = Clock().every(lease_time.total_seconds() / _RENEWALS_PER_LEASE_TIME, beat)
    try:
        yield
    finally:
        stop()
