"""A budget says how much a service may do in one run, and so how large its next step is."""

import math
from collections.abc import Sequence
from datetime import timedelta
from itertools import accumulate
from typing import Annotated, Protocol

from pydantic import ByteSize, Field

from lakewright.clock import Clock
from lakewright.config.table import Settings, validated
from lakewright.config.values import Duration

# Steps vary in speed, so one is planned to take only this share of the time that is left.
_MARGIN = 0.7


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


class _Limits(Settings):
    max_bytes: Annotated[ByteSize, Field(gt=0)] | None = None
    max_time: Duration | None = None


class Budget:
    """This limits bytes read and time. The first item is always taken, or a large one would never be done."""

    def __init__(self, clock: Clock, max_bytes: int | str | None, max_time: timedelta | str | None) -> None:
        limits = validated(_Limits, max_bytes=max_bytes, max_time=max_time)
        self._clock, self._started = clock, clock.elapsed()
        self._bytes = limits.max_bytes or math.inf
        self._seconds = limits.max_time.total_seconds() if limits.max_time else math.inf
        self._spent = 0

    @property
    def is_over(self) -> bool:
        return self._clock.elapsed() - self._started >= self._seconds

    def spend(self, items: Sequence[_Sized]) -> None:
        self._spent += sum(item.size for item in items)

    def count_affordable(self, items: Sequence[_Sized]) -> int:
        """Count how many of the first items fit in the bytes that are left."""
        return min(len(items), max(_count_within(items, self._bytes - self._spent), int(not self._spent)))

    def count_for_next_step(self, items: Sequence[_Sized], workers: int, max_step_bytes: float) -> int:
        """Count the items to start now. Under a time limit the first step is small, and measures the speed."""
        count = min(self.count_affordable(items), max(_count_within(items, max_step_bytes), workers))
        if self._seconds == math.inf:
            return count
        if not self._spent:
            return min(count, workers)
        elapsed = max(self._clock.elapsed() - self._started, 1e-3)
        return min(count, _count_within(items, self._spent / elapsed * (self._seconds - elapsed) * _MARGIN))


def _count_within(items: Sequence[_Sized], nbytes: float) -> int:
    return sum(total <= nbytes for total in accumulate(item.size for item in items))
