"""This source reads the folder that a task of AWS DMS writes for a table: its full load, and then its changes.

The checkpoint adds:

    "position"        the highest that was given to a file
    "load_position"   that of a load's rows, which is above zero once the table has been truncated
    "truncate"        whether that truncate is still to be applied
    "columns", "columns_since"    the names that files with no header were read by, and since which position
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import groupby
from pathlib import Path

import pyarrow as pa

from lakewright.config.project import INITIAL_LOAD
from lakewright.config.source import LOAD_POSITION, POSITION
from lakewright.errors import ConfigError, DataError
from lakewright.execution.sql import Workspace
from lakewright.schema.hints import NAMES, UNCHANGED, names_in
from lakewright.sources.codecs import dms, dms_names
from lakewright.sources.codecs.dms_csv import NARROWER, DmsCsv, Layout
from lakewright.sources.codecs.registry import CODECS, file_codec, open_file
from lakewright.sources.files.checkpoint import TakenFile, commit_of
from lakewright.sources.files.listing import ListedFile
from lakewright.sources.files.recognition import Change, Pending
from lakewright.sources.files.source import FilesSource
from lakewright.sources.files.split import FileSplit
from lakewright.sources.messages import LOG_POSITION
from lakewright.sources.rows import Known, Rejected, Rows
from lakewright.sources.source import ChangeBatch, Checkpoint, SplitContents, Subscription

_TRUNCATED = "truncated"
# These are the rows that a file has room for: one with no time in its name, and one that is placed between two times.
_ROWS_OF_AN_UNTIMED_FILE, _ROWS_OF_A_TIMED_FILE = 2**32, 2**26
_NOTES = (pa.field(LOG_POSITION, pa.int64()), pa.field(UNCHANGED, NAMES))


@dataclass
class DmsSplit(FileSplit):
    table: str = ""  # whose rows are wanted of a file of transactions

    def read(self, known: Known) -> SplitContents:
        contents = super().read(known)
        if not (self.config.transform and self.config.unavailable_value):
            return contents
        try:
            with closing(Workspace(self.config.folder)) as workspace, self._open(known, workspace) as rows:
                lists = [batch[UNCHANGED] for batch in rows.batches()]
        except DataError:
            return contents  # it is raised again, with the file's name, when the rows are read
        return replace(contents, absent=set(names_in(pa.chunked_array(lists, NAMES))))

    @contextmanager
    def _rows(self, path: Path, known: Known, workspace: Workspace) -> Iterator[Rows]:
        name, config = self.file.name, self.config
        is_load, has_transactions = dms_names.is_load(name), dms_names.holds_transactions(name)
        csv, codec = DmsCsv(self.roles, is_load, self.table if has_transactions else None), file_codec(name, config)
        codec = replace(codec, open_file=csv.open) if codec is CODECS["csv"] else codec
        with open_file(path, codec, config, known, workspace, self.bytes_taken) as rows:
            if has_transactions and not (rows.schema or config.dms.table):
                raise DataError(
                    f"has no change of a table called {self.table!r}. Name the database's table, as in "
                    "`dms: {table: SCHEMA.NAME}` on the source."
                )
            self.found["layouts"] = csv.layouts
            rows = dms.with_values(rows, config, known)
            kind = (
                dms.FileKind.LOAD if is_load else dms.FileKind.TIMED if dms_names.time_in(name) else dms.FileKind.OTHER
            )
            yield dms.as_changes(rows, kind, self.position, self.roles.keeps_operation, bool(config.unavailable_value))


class DmsSource(FilesSource):
    def next_batch(self, subscription: Subscription) -> ChangeBatch | None:
        self._load(subscription)
        if self._taken.state.get("truncate"):
            checkpoint = self._taken.next_checkpoint({}, truncate=False)
            return ChangeBatch(self.name, [], checkpoint, truncate_below=self._taken.state["load_position"])
        self._refuse_truncate()
        batch = super().next_batch(subscription)
        return replace(batch, notes=_NOTES) if batch and self.config.unavailable_value and not batch.is_load else batch

    def replay(self, subscription: Subscription, rejected: Sequence[Rejected]) -> ChangeBatch:
        has_notes = any(LOG_POSITION.encode() in each.context for each in rejected)
        return ChangeBatch(self.name, [], notes=_NOTES if has_notes else ())

    def seek(self, subscription: Subscription, to: str) -> Checkpoint:
        if to != _TRUNCATED:
            return super().seek(subscription, to)
        if POSITION not in subscription.roles.ordering:
            raise ConfigError("a table with its own `ordering` cannot be truncated. Give it a new `path` instead.")
        taken, files = self._load(subscription), self._files(subscription)
        kept = {file.name: taken[file.name] for file in files if file.name in taken and not self._is_load(file.name)}
        below = self._highest() + _ROWS_OF_A_TIMED_FILE
        return self._taken.next_checkpoint(kept, alone=True, position=below, load_position=below, truncate=True)

    def _in_order(self, files: list[ListedFile]) -> list[ListedFile]:
        """Go by the times in the names, since folders of dates may begin with the day or the month."""

        def rank(file: ListedFile) -> tuple[int, datetime | None]:
            time = dms_names.time_in(file.name)
            return 1 if time else 0 if self._is_load(file.name) else 2, time

        return sorted(files, key=rank)

    def _is_load(self, name: str) -> bool:
        return dms_names.is_load(name)

    def _arrival_decides(self, name: str) -> bool:
        return not (POSITION in self._subscription.roles.ordering or self._is_load(name))

    def _candidates(self) -> list[ListedFile]:
        def hour(file: ListedFile) -> datetime | None:
            time = None if self._position_before(file.name) else dms_names.time_in(file.name)
            return time and time.replace(minute=0, second=0, microsecond=0)

        groups = groupby(super()._candidates(), hour)
        return [file for start, files in groups for file in (self._as_written(list(files)) if start else files)]

    def _as_written(self, files: list[ListedFile]) -> list[ListedFile]:
        """Order one hour's new files. In the hour that the clocks repeat, a later file may have an earlier name."""
        written, first = sorted(files, key=lambda file: file.stamp.mtime_ns), files[0].name
        time, zone = dms_names.time_in(first), self.config.dms.timezone
        assert time
        is_in_order = written == files and self._highest_in_hour(time) < dms.position_at(time)
        if is_in_order or dms_names.holds_transactions(first) or not dms_names.occurs_twice(time, zone):
            return files
        if not zone:
            raise DataError(
                f"{first}: came after a file with a later name, in an hour that some clocks show twice. Set "
                "`dms: {timezone: ZONE}` on the source to the task's DatePartitionTimezone, or to UTC if it has none."
            )
        return written

    def _splits(self, pending: Sequence[Pending]) -> list[FileSplit]:
        subscription, highest, splits = self._subscription, self._highest(), list[FileSplit]()
        table, zone = self.config.dms.table or subscription.reader, self.config.dms.timezone
        for each in pending:
            name, time = each.file.name, dms_names.time_in(each.file.name)
            if self._is_load(name):
                position = self._taken.state.get("load_position", LOAD_POSITION)
            elif each.change in (Change.GROWN, Change.MENDED) and (before := self._position_before(name)):
                position = before
            elif not time:
                position = highest + _ROWS_OF_AN_UNTIMED_FILE
            else:
                position = dms.position_at(time)
                if zone and position <= highest and dms_names.occurs_twice(time, zone):
                    position = max(position, self._highest_in_hour(time, splits) + _ROWS_OF_A_TIMED_FILE)
            highest = max(highest, position)
            splits.append(
                DmsSplit(each.file, self.config, subscription.roles, each.bytes_taken, each.size, position, table)
            )
        return splits

    def _state_after(self, splits: Sequence[FileSplit]) -> dict[str, object]:
        position = max([self._highest(), *(split.position for split in splits)])
        return {"position": position, "columns": list(self.config.columns), "columns_since": self._columns_since()}

    def _after_reading(self, files: dict[str, TakenFile], digests: Mapping[str, str]) -> dict[str, TakenFile]:
        """Refuse a file with no header whose rows have fewer fields than those of the file before it."""
        files, since = super()._after_reading(files, digests), self._columns_since()
        layouts = {name: each for name, found in digests.items() if (each := json.loads(found).get("layouts"))}
        files |= {name: files[name]._replace(layout=tuple(each[-1])) for name, each in layouts.items()}
        self._refuse_short_beginning(layouts, files)
        known = (self._taken.files | files).items() if layouts else ()
        earlier: Sequence[int] = Layout(0, self._width if since else 0)
        for name, file in sorted((each for each in known if each[1].layout), key=lambda each: each[1].position):
            if file.position >= since:
                if name in layouts and not Layout(*layouts[name][0]).may_follow(earlier):
                    raise DataError(f"{name}: {NARROWER}")
                earlier = file.layout
        return files

    @property
    def _width(self) -> int:
        return len(self.config.columns.keys() - {dms.DMS_OPERATION})

    def _refuse_short_beginning(
        self, layouts: Mapping[str, Sequence[Sequence[int]]], files: Mapping[str, TakenFile]
    ) -> None:
        """If the table has rows from elsewhere, nothing tells that the first files only lack a column yet to come."""
        is_short = all(not dropped and width < self._width for each in layouts.values() for dropped, width in each)
        if not layouts or not is_short or any(map(self._is_load, layouts)):
            return
        if any(file.layout for file in self._taken.files.values()):
            return
        history = self._subscription.history()
        if history and not commit_of(files[min(layouts)], history):  # or else the batch has just been committed
            raise DataError(
                f"{min(layouts)}: has fewer fields than the source's `columns`, and does not say which it lacks. "
                "List a dropped column under the table's `dropped`. Take one that is yet to come off `columns`."
            )

    def _columns_since(self) -> int:
        """Return the position from which `columns` have only been added to, and so describe the files."""
        stored, listed = self._taken.state.get("columns", []), list(self.config.columns)
        is_extended = len(stored) == len(listed) or stored == listed[: len(stored)]
        return int(self._taken.state.get("columns_since", 0)) if is_extended else self._highest() + 1

    def _highest(self) -> int:
        """Files that were taken through another source count too."""
        return max([self._taken.state.get("position", 0), *(file.position for file in self._seen.values())])

    def _highest_in_hour(self, time: datetime, splits: Sequence[FileSplit] = ()) -> int:
        positions = {split.file.name: split.position for split in splits}
        hour = time.replace(minute=0, second=0, microsecond=0)
        if self._highest() >= dms.position_at(time):
            positions |= {name: self._position_before(name) for name in self._taken.files}
        times = ((dms_names.time_in(name), position) for name, position in positions.items())
        return max((at for each, at in times if each and hour <= each < hour + timedelta(hours=1)), default=0)

    def _position_before(self, name: str) -> int:
        """Return the position at which the file was taken, or zero. An earlier release did not record it."""
        if not ((file := self._seen.get(name) or self._taken.files.get(name)) and file.content.sha256):
            return 0
        return file.position or (dms.position_at(time) if (time := dms_names.time_in(name)) else 0)

    def _refuse_truncate(self) -> None:
        """DMS truncates or drops a table by removing all its files, and loads it anew under the same names."""
        has_moved = "files" in self._taken.state and self._taken.has_other_patterns
        if has_moved or self.name == INITIAL_LOAD or not self.config.applies_truncates:
            return
        if self._are_all_gone():
            raise DataError(
                "all the files that it has taken are gone, which is how DMS truncates a table. "
                f"If the table was truncated, run {self._how_to_truncate()}. "
                "If the files were only moved or have expired, give the source `truncates: ignore`."
            )
        recognizer = self._recognizer
        for file in filter(lambda file: self._is_load(file.name), self._files(self._subscription)):
            found = recognizer.examine(file) if file.name in self._taken.files else None
            if found and found.change in (Change.MENDED, Change.REPLACED):
                raise DataError(
                    f"{file.name}: has changed since it was taken. If DMS has loaded the table anew, run "
                    f"{self._how_to_truncate()}. If you mended it, give the source `truncates: ignore` for one run."
                )

    def _are_all_gone(self) -> bool:
        """Expiry leaves the newest files."""
        files, recognizer = self._files(self._subscription), self._recognizer
        if any(map(recognizer.is_settled, reversed(files))):
            return False
        taken = {name for name, file in self._taken.files.items() if file.content.sha256}
        if taken <= {file.name for file in files}:
            return False
        recognizer.candidates()  # finds those that were only renamed or compressed
        known = [file for file in files if (before := recognizer.last_seen(file.name)) and before.content.sha256]
        return all((found := recognizer.examine(file)) and found.change != Change.GROWN for file in known)

    def _how_to_truncate(self) -> str:
        return f"`lakewright checkpoint {self._subscription.reader} --source {self.name} --to {_TRUNCATED}`"
