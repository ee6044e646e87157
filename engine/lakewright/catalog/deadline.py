"""A deadline bounds the time that one sync may take."""

import time
from datetime import timedelta

from lakewright.errors import CatalogError


class OutOfTimeError(CatalogError):
    """The next sync goes on from here."""


class Deadline:
    """With no `limit` the deadline never comes, and only each request is bounded."""

    def __init__(self, limit: timedelta | None) -> None:
        self._end = time.monotonic() + limit.total_seconds() if limit else float("inf")

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def check(self) -> None:
        if self.seconds_left <= 0:
            raise OutOfTimeError(
                "The sync took longer than `catalog.timeout`. What it did stands, and the next goes on from there. "
                "`lakewright sync` has no such limit."
            )
