"""This module tells which of a source's files hold rows that were not taken before.

A file is known by its content, whatever its name and its compression. Yet a producer may send the same bytes again and
mean them, as when a status goes from on to off and back. Then the names and the times decide: see `_likeness`.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, IntEnum, auto
from itertools import islice
from typing import NamedTuple

from lakewright.clock import Clock
from lakewright.config.project import INITIAL_LOAD
from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import Workspace
from lakewright.sources.codecs.compression import compression_of
from lakewright.sources.codecs.registry import can_hide_a_cut, is_text_file
from lakewright.sources.files import names
from lakewright.sources.files.checkpoint import TakenFile
from lakewright.sources.files.content import Content, Inspection, inspect, whole_lines
from lakewright.sources.files.listing import ListedFile
from lakewright.sources.files.rewrites import is_refilled
from lakewright.sources.files.writers import Writers
from lakewright.sources.source import Subscription

# A file whose time was set this long before its inode last changed was copied with its time, and not written then.
_COPIED_AFTER_NS = 50 * 10**6
_MOST_COMPARED = 20


class Change(Enum):
    NEW = auto()
    WAITING = auto()  # its writer has not finished, and it has no new whole line
    GROWN = auto()
    MENDED = auto()
    REPLACED = auto()  # other rows have come under its name


class Pending(NamedTuple):
    """This file has rows to take. The fields from `bytes_taken` on are as in `FileSplit`."""

    file: ListedFile
    change: Change
    before: TakenFile | None = None
    bytes_taken: int = 0
    size: int | None = None
    has_earlier_rows: bool = True  # as far as can be told, it is still the file that `before` describes


class _Likeness(IntEnum):
    """This is what a file is to an earlier one with the same content. Among several, the highest counts."""

    UNSURE = auto()
    LIKELY_COPY = auto()
    SUCCESSOR = auto()
    NAMED_COPY = auto()
    COPY = auto()


class Recognizer:
    """This examines one listing. It adds to `seen` the files that have a new stamp or name, and old content."""

    def __init__(
        self,
        config: SourceConfig,
        clock: Clock,
        workspace: Workspace,
        files: Sequence[ListedFile],
        settle_seconds: float,
        warn: Callable[[str], None],
    ) -> None:
        self._config, self._clock, self._workspace = config, clock, workspace
        self._settle_seconds = settle_seconds
        self._listed = {file.name: file for file in files}
        self._writers, self._warn = Writers(), warn
        self._inspections: dict[tuple[str, str], Inspection] = {}
        self._doubts: dict[str, str] = {}
        self._distinct: set[str] = set()  # found to be no copy, which each batch of a backlog need not find again
        self._subscription, self._taken, self._seen = Subscription(""), dict[str, TakenFile](), dict[str, TakenFile]()

    def follow(self, subscription: Subscription, taken: dict[str, TakenFile], seen: dict[str, TakenFile]) -> None:
        self._subscription, self._taken, self._seen = subscription, taken, seen

    def last_seen(self, name: str) -> TakenFile | None:
        return self._seen.get(name) or self._taken.get(name)

    def restamped(self) -> list[ListedFile]:
        """List the files that are new or unfinished, or whose stamp is not as it was when they were last seen."""
        return [file for file in self._listed.values() if not self.is_settled(file)]

    def candidates(self) -> list[ListedFile]:
        """List the files that may hold new rows.

        Copies are sought first: a new file under an old name would erase what a renamed one is known by.
        """
        files = self.restamped()
        if not (unchecked := [file for file in files if file.name not in self._distinct]):
            return files
        index, self._doubts = _Index(ChainMap(self._seen, self._taken), self._listed), {}
        for file in unchecked:
            self._recognize(file, index)
        files = [file for file in files if not self.is_settled(file)]
        copies = self._copies_among([file for file in files if not self.last_seen(file.name)])
        self._distinct |= {file.name for file in files} - copies - self._doubts.keys() - self._seen.keys()
        return [file for file in files if file.name not in copies]

    def examine(self, file: ListedFile) -> Pending | None:
        """Say what is to be taken of the file, or return None if nothing is."""
        if self.is_settled(file):
            return None
        before = self.last_seen(file.name)
        if before and before.is_open and before.stamp == file.stamp and file.is_open(self._writers):
            return Pending(file, Change.WAITING, before)
        size = self._finished_size(file)
        if size == 0 or (size and before and before.is_open and before.content.length >= size):
            return Pending(file, Change.WAITING, before)
        if not (before and before.content.sha256):
            self._refuse_doubt(file)
            return Pending(file, Change.NEW, before, size=size)
        if file.has_bytes_of(before.stamp) and not before.is_open:
            self._seen[file.name] = before._replace(stamp=file.stamp)
            return None
        found = self._inspect(file, before)
        if file.has_changed() or (size and found.bytes_taken >= size):
            return Pending(file, Change.WAITING, before)
        if found.bytes_taken and found.bytes_taken == found.content.length:
            self._seen[file.name] = before._replace(stamp=file.stamp, content=found.content, is_open=False)
            return None
        if found.bytes_taken and is_text_file(file.name, self._config):
            return Pending(file, Change.GROWN, before, found.bytes_taken, size)
        if not found.rows_kept and self._has_moved(file, before):
            return Pending(file, Change.NEW, size=size)
        change = self._rewrite(file, before, found)
        has_earlier_rows = change == Change.MENDED or bool(found.rows_kept) or len(before.content.sample) < 2
        return Pending(file, change, before, size=size, has_earlier_rows=has_earlier_rows)

    def content_of(self, file: ListedFile) -> Content:
        return self._inspect(file).content

    def how_to_take_anew(self, name: str) -> str:
        return f"`lakewright checkpoint {self._subscription.reader} --source {self._config.name} --to 'again:{name}'`"

    def is_settled(self, file: ListedFile) -> bool:
        before = self.last_seen(file.name)
        return bool(before and before.stamp == file.stamp and before.content.sha256 and not before.is_open)

    def _inspect(self, file: ListedFile, before: TakenFile | None = None) -> Inspection:
        content, size = (before.content, before.stamp.size) if before else (Content(), 0)
        if (key := (file.name, content.sha256)) not in self._inspections:
            is_text = is_text_file(file.name, self._config)
            self._inspections[key] = inspect(file, self._workspace, is_text, content, size)
        return self._inspections[key]

    def _finished_size(self, file: ListedFile) -> int | None:
        """Return how much of the file can be read while its writer goes on, or None if all of it can."""
        config, may_hide_a_cut = self._config, can_hide_a_cut(file.name, self._config)
        if not file.is_open(self._writers):
            if may_hide_a_cut:
                file.settle(self._clock, self._settle_seconds)
            return 0 if file.has_changed() else None
        if (
            compression_of(file.name)
            or not is_text_file(file.name, config)
            or config.encoding.startswith(("utf-16", "utf-32"))
        ):
            return 0
        quote = ('"' if config.quote is None else config.quote) if may_hide_a_cut else ""
        size = whole_lines(file, self._workspace, quote.encode())
        return None if size == file.stamp.size else size

    def _rewrite(self, file: ListedFile, before: TakenFile, found: Inspection) -> Change:
        subscription = self._subscription
        later = {name: each for name, each in self._taken.items() if each.place > before.place}
        are_gone = bool(later) and self._listed.keys().isdisjoint(later)
        verdict = is_refilled(file.name, before, found, later, are_gone)
        matters = later and not (subscription.roles.ordering or subscription.counts_repeats)
        if verdict is None and matters and self._config.name != INITIAL_LOAD:
            raise DataError(
                f"{file.name}: has changed since it was taken, and may have been mended or hold new rows. "
                f"If they are new, run {self.how_to_take_anew(file.name)}. "
                "If it was mended, restore or remove it, and put only the corrections in a file with a new name."
            )
        return Change.REPLACED if verdict else Change.MENDED

    def _has_moved(self, file: ListedFile, before: TakenFile) -> bool:
        """Tell whether the content that the file had is now under another name, as after a log's rotation."""
        others = (self.last_seen(name) for name in self._listed if name != file.name)
        return is_text_file(file.name, self._config) and any(each and each.place == before.place for each in others)

    def _recognize(self, file: ListedFile, index: "_Index") -> None:
        """Record the file as another name of one that was taken, if it is."""
        own = self.last_seen(file.name)
        if own and own.is_open and not own.content.sha256:
            own = None
        if own and not (own.content.sha256 and index.may_be_renamed(file)):
            return
        likeness, name, twin = self._closest_twin(file, index) if own or index.may_be_copy(file) else (None, "", None)
        if twin and likeness in (
            (_Likeness.COPY,) if own else (_Likeness.COPY, _Likeness.NAMED_COPY, _Likeness.LIKELY_COPY)
        ):
            self._seen[file.name] = twin._replace(stamp=file.stamp)
            if likeness != _Likeness.COPY:
                self._warn(
                    f"{file.name} has the content of {name}, and is passed over as its copy. "
                    f"If its rows are new, run {self.how_to_take_anew(file.name)}."
                )
        elif likeness == _Likeness.UNSURE and not own:
            self._doubts[file.name] = name
        elif not (own or twin) and (former := index.former_name(file)):
            # It was changed as well as renamed. Under its former stamp, it is examined as any changed file is.
            name, entry = former
            if names.unpacked_name(name) == names.unpacked_name(file.name) or self._inspect(file, entry).bytes_taken:
                self._seen[file.name] = entry

    def _closest_twin(self, file: ListedFile, index: "_Index") -> tuple[_Likeness | None, str, TakenFile | None]:
        twins = [(name, each) for name, each in index.with_size(file) if file.has_bytes_of(each.stamp)]
        found = None if twins else self._inspect(file)
        digests = {found.content.sha256, found.packed_sha256} if found else {each.content.sha256 for _, each in twins}
        by_place: dict[int, list[tuple[_Likeness, str, TakenFile]]] = {}
        for name, twin in index.with_digests(digests):
            if name != file.name:
                by_place.setdefault(twin.place, []).append(
                    (_likeness(file, name, twin, index.is_gone(name)), name, twin)
                )

        def of_one_file(aliases: list[tuple[_Likeness, str, TakenFile]]) -> tuple[_Likeness, str, TakenFile]:
            """`day=2/part.csv` follows `day=1/part.csv`, even if that one is now called `done/part.csv`."""
            return max(aliases, key=lambda each: (each[0] == _Likeness.SUCCESSOR, each[0]))

        return max(map(of_one_file, by_place.values()), key=lambda each: each[0], default=(None, "", None))

    def _copies_among(self, files: Sequence[ListedFile]) -> set[str]:
        """Return the new files that are copies of earlier new ones. They are recognized once those have been taken."""
        copies, by_name, by_size = set(), dict[str, ListedFile](), dict[int, dict[str, list[ListedFile]]]()
        for file in files:
            series, alike = names.series_of(file.name), by_size.setdefault(file.stamp.size, {})
            # The files of one series are no copies of one another.
            nearest = islice((group for each, group in reversed(alike.items()) if each != series), _MOST_COMPARED)
            others = [other for group in nearest for other in group if _is_copy_by_name(file.name, other.name)]
            others += [first] if (first := by_name.setdefault(names.unpacked_name(file.name), file)) is not file else []
            if any((digest := self.content_of(file).sha256) and digest == self.content_of(o).sha256 for o in others):
                copies.add(file.name)
            alike[series] = [*alike.get(series, [])[-_MOST_COMPARED:], file]
        return copies

    def _refuse_doubt(self, file: ListedFile) -> None:
        """Where reading a copy changes nothing, the file is simply read."""
        subscription = self._subscription
        matters = subscription.counts_repeats or not subscription.roles.ordering
        if (twin := self._doubts.get(file.name)) and matters and self._inspect(file).has_rows:
            raise DataError(
                f"{file.name}: has the content of {twin}, which was taken, and its name does not tell whether it is a "
                f"copy. If it is, remove it. If its rows are new, run {self.how_to_take_anew(file.name)}."
            )


def _likeness(file: ListedFile, name: str, twin: TakenFile, is_gone: bool) -> _Likeness:
    _, mtime_ns, ctime_ns = file.stamp
    has_its_time = file.keeps_time and mtime_ns == twin.stamp.mtime_ns
    # An archive gives many files one time, but only in whole seconds.
    if has_its_time and (is_gone or (mtime_ns % 10**9 and ctime_ns - mtime_ns > _COPIED_AFTER_NS)):
        return _Likeness.COPY
    if names.follows(file.name, name):
        return _Likeness.SUCCESSOR
    if names.are_cousins(file.name, name):
        return _Likeness.UNSURE if not is_gone else _Likeness.COPY if names.is_numbered(name) else _Likeness.LIKELY_COPY
    if names.is_derived(file.name, name):
        return _Likeness.COPY if names.words_of(file.name) == names.words_of(name) else _Likeness.NAMED_COPY
    is_moved = is_gone and (not file.keeps_time or compression_of(file.name) != compression_of(name))
    is_out_of_series = names.is_numbered(name) and names.series_of(file.name) != names.series_of(name)
    return _Likeness.LIKELY_COPY if is_moved or is_out_of_series else _Likeness.UNSURE


def _is_copy_by_name(name: str, other: str) -> bool:
    """Of two new files, the name alone must tell: an archive's files all have one time."""
    return names.is_derived(name, other) and not names.are_cousins(name, other)


class _Index:
    """This finds the taken files that a listed one may be, so that few files are read twice to tell."""

    def __init__(self, taken: Mapping[str, TakenFile], listed: Mapping[str, ListedFile]) -> None:
        self._taken, self._listed = {name: file for name, file in taken.items() if file.content.sha256}, listed
        self._by_size: dict[int, list[tuple[str, TakenFile]]] = {}
        self._by_digest: dict[str, list[tuple[str, TakenFile]]] = {}
        self._last_of_series: dict[int, list[str]] = {}
        self._gone_by_words: dict[tuple[str, ...], str] | None = None
        for name, file in self._taken.items():
            self._by_size.setdefault(file.stamp.size, []).append((name, file))
            self._by_digest.setdefault(file.content.sha256, []).append((name, file))
        self._times = {file.stamp[:2]: name for name, file in self._taken.items()}
        self._compressions = {compression_of(f"a.{end}") for end in {name.rpartition(".")[2] for name in self._taken}}

    def with_size(self, file: ListedFile) -> list[tuple[str, TakenFile]]:
        return self._by_size.get(file.stamp.size, [])

    def with_digests(self, digests: Iterable[str]) -> list[tuple[str, TakenFile]]:
        return [each for digest in digests for each in self._by_digest.get(digest, ())]

    def is_gone(self, name: str) -> bool:
        """Tell whether the file has left its name. Another may have taken it."""
        file, stamp = self._listed.get(name), self._taken[name].stamp
        return not file or not (file.stamp[:2] == stamp[:2] or file.has_bytes_of(stamp))

    def may_be_renamed(self, file: ListedFile) -> bool:
        return file.keeps_time and self._times.get(file.stamp[:2], file.name) != file.name

    def may_be_copy(self, file: ListedFile) -> bool:
        """The next file of a series is new whatever it holds, so it need not be read to tell."""
        if self.may_be_renamed(file) or self._compressions - {compression_of(file.name)}:
            return True
        if (size := file.stamp.size) not in self._last_of_series:
            in_order = sorted((name for name, _ in self.with_size(file)), key=names.natural_order)
            self._last_of_series[size] = list({names.series_of(name): name for name in in_order}.values())
        return not all(names.follows(file.name, name) for name in self._last_of_series[size])

    def former_name(self, file: ListedFile) -> tuple[str, TakenFile] | None:
        """Find a file that has left a name from which this one's is made, as `a.1.csv` is from `a.csv`."""
        if self._gone_by_words is None:
            self._gone_by_words = {names.words_of(name): name for name in self._taken if self.is_gone(name)}
        words = names.words_of(file.name) if self._gone_by_words else ()
        for count in range(len(words), 0, -1):
            if (name := self._gone_by_words.get(words[:count])) and not names.follows(file.name, name):
                return name, self._taken[name]
        return None
