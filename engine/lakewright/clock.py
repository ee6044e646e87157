"""Time and new ids. Both are passed in, so that a test can replay any history."""

import time
import uuid
from datetime import UTC, datetime


class Clock:
    """The system's clock and randomness. Subclass it to control them."""

    def now(self) -> datetime:
        return datetime.now(UTC)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def new_id(self) -> uuid.UUID:
        return uuid.uuid4()
