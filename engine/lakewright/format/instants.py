"""An instant is an action on the timeline. Its times are text of the form `yyyyMMddHHmmssSSS`."""

import re
import sys
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Literal, Self

State = Literal["requested", "inflight", "completed"]
STATES: tuple[State, ...] = ("requested", "inflight", "completed")

AFTER_EVERY_TIME = "~"  # it sorts after any digit

WRITE_ACTIONS = frozenset({"commit", "deltacommit", "replacecommit"})

# Operations that move rows between files, and change none.
SERVICE_OPERATIONS = frozenset({"compact", "log_compact", "cluster"})

_COMPLETES_AS = {"compaction": "commit", "logcompaction": "deltacommit", "clustering": "replacecommit"}
_SERVICE_ACTIONS = {"compact": "compaction", "log_compact": "logcompaction", "cluster": "clustering"}
_NAME = re.compile(
    r"(?P<requested>\d+)(?:_(?P<completed>\d+))?(?:\.(?!inflight)(?P<action>[a-z]+))?(?:\.(?P<state>requested|inflight))?",
    re.ASCII,
)


def format_time(moment: datetime, zone: tzinfo | None = UTC) -> str:
    """A zone of None is this machine's."""
    moment = moment.astimezone(zone)
    return f"{moment.year:04}{moment:%m%d%H%M%S}{moment.microsecond // 1000:03}"


def parse_time(text: str, zone: tzinfo | None = UTC) -> datetime:
    return datetime.strptime(text.ljust(17, "0"), "%Y%m%d%H%M%S%f").replace(tzinfo=zone).astimezone(UTC)


def time_before(now: datetime, span: timedelta, zone: tzinfo | None = UTC) -> str:
    """Return the time `span` before `now`, but no earlier than 1970."""
    return format_time(now - min(span, now - datetime.fromtimestamp(0, UTC)), zone)


def metadata_time_after(time: str) -> str | None:
    """Return a time for an instant of the metadata table alone. Three more digits keep it from being a commit's."""
    suffix = max(100, int(time[17:20] or 0) + 1)  # Hudi gives lower ones meanings of their own
    return f"{time[:17]:0<17}{suffix}" if suffix <= 999 else None


@dataclass(frozen=True, slots=True)
class CommitSummary:
    """This says what a commit did. Each row of a write's input counts once: inserted, updated, deleted or ignored."""

    operation: str
    rows_inserted: int = 0
    rows_updated: int = 0
    rows_deleted: int = 0
    rows_ignored: int = 0
    files_written: int = 0
    bytes_written: int = 0
    losers_kept: int = 0  # of the ignored rows, the late updates that went to a log for `all_versions`

    @property
    def losers_dropped(self) -> int:
        return self.rows_ignored - self.losers_kept


@dataclass(frozen=True, slots=True)
class Instant:
    """This stands for one action on a table's timeline. As in Hudi, a completed compaction is a `commit`.

    Version 6 records no completion time, so there `completed` repeats `requested`.
    """

    requested: str
    action: str
    state: State = "requested"
    completed: str | None = None
    summary: CommitSummary | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, file_name: str) -> Self | None:
        """Return None for anything else that the timeline's folder holds."""
        match = _NAME.fullmatch(file_name)
        if not match or not (match["action"] or match["state"]):
            return None
        state: State = next((s for s in STATES if s == match["state"]), "completed")
        completed = match["completed"] or match["requested"] if state == "completed" else None
        return cls(match["requested"], sys.intern(match["action"] or "commit"), state, completed)

    @property
    def completion(self) -> tuple[str, str]:
        """Sort completed instants in the order in which readers came to see them."""
        return self.completed or "", self.requested

    def pending(self, state: State) -> Self:
        return replace(self, state=state, completed=None)

    def as_requested(self, operation: str) -> Self:
        """Return a completed instant as it was requested. A service's `operation` has another action then."""
        return replace(self.pending("requested"), action=_SERVICE_ACTIONS.get(operation, self.action))

    @property
    def last_time(self) -> str:
        return self.completed or self.requested

    def completed_at(self, time: str) -> Self:
        return replace(self, action=_COMPLETES_AS.get(self.action, self.action), state="completed", completed=time)
