"""This module lists the files that a source's patterns match, in order, and by their names in a checkpoint."""

import glob
import os
import stat
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from itertools import filterfalse, takewhile
from pathlib import Path, PurePath
from typing import ClassVar, NamedTuple

from lakewright.clock import Clock
from lakewright.config.location import is_url
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, StorageError
from lakewright.execution.sql import Workspace
from lakewright.format import layout
from lakewright.sources.files.names import is_data, is_set_aside, natural_order, nearly_matches
from lakewright.sources.files.writers import Writers


class Stamp(NamedTuple):
    """A stamp differs whenever the content may. Tools that restore a file's mtime cannot restore its ctime."""

    size: int
    mtime_ns: int
    ctime_ns: int  # on S3, a hash of the ETag


@dataclass(slots=True)
class ListedFile(ABC):
    name: str
    stamp: Stamp

    keeps_time: ClassVar[bool] = False  # its modification time outlives a rename

    @abstractmethod
    def has_changed(self) -> bool: ...

    @abstractmethod
    def fetched(self, workspace: Workspace) -> AbstractContextManager[Path]:
        """Yield the file's path, or that of a local copy whose name ends alike."""

    def has_bytes_of(self, stamp: Stamp) -> bool:
        """Tell without reading it that the file has the bytes of one that had this stamp."""
        return False

    def is_open(self, writers: Writers) -> bool:
        return False

    def settle(self, clock: Clock, seconds: float) -> None:  # noqa: B027
        """If the file stops inside a line, wait until it is this old, in case its writer opens it again."""


@dataclass(slots=True)
class LocalFile(ListedFile):
    path: Path

    keeps_time: ClassVar[bool] = True

    def has_changed(self) -> bool:
        return _stamp(self.path) != self.stamp

    def fetched(self, workspace: Workspace) -> AbstractContextManager[Path]:
        return nullcontext(self.path)

    def is_open(self, writers: Writers) -> bool:
        return writers.have_open(self.path)

    def settle(self, clock: Clock, seconds: float) -> None:
        if (age := clock.now().timestamp() - self.stamp.ctime_ns / 1e9) < seconds:
            with suppress(OSError), self.path.open("rb") as stream:  # reading it reports any error
                stream.seek(self.stamp.size - 1)
                if stream.read(1) != b"\n":
                    clock.sleep(min(seconds, seconds - age))


def list_files(config: SourceConfig, table_location: str) -> list[ListedFile]:
    """List the files in name order, with numbers compared as numbers. A file of no bytes is not there yet."""
    files: dict[str, ListedFile] = {}
    for pattern in config.files:
        if is_url(pattern):
            from lakewright.sources.files.s3 import list_objects  # s3fs is slow to import

            files |= {file.name: file for file in list_objects(pattern, config.s3_options.get_secret_value())}
            continue
        for name, path in _matches(pattern, config.folder):
            # A wide pattern must not feed a table its own files.
            if not str(path).startswith(table_location + os.sep) and (stamp := _stamp(path)):
                files[name] = LocalFile(name, stamp, path)
    for name in _other_names([file for file in files.values() if isinstance(file, LocalFile)]):
        del files[name]
    return [files[name] for name in sorted(files, key=natural_order) if files[name].stamp.size]


def check_folders(config: SourceConfig) -> None:
    """Raise if the folder of a local pattern is not there."""
    for pattern in filterfalse(is_url, config.files):
        path = config.folder / (expanded := os.path.expanduser(pattern))  # noqa: PTH111
        named = config.folder.joinpath(*takewhile(has_no_wildcard, Path(expanded).parts))
        # A single file may come and go, so only its folder must be there.
        folder = path.parent if named == path and path.suffix else named
        # A folder's own name may hold a character that looks like a wildcard.
        if not (os.path.exists(path) or os.path.isdir(folder)):  # noqa: PTH110, PTH112
            raise ConfigError(
                f"the folder {os.path.normpath(folder)} of `files: {pattern}` is not there. Correct `files`, or "
                "restore or mount the folder. If its first files are still to come, create it."
            )


def check_patterns(config: SourceConfig, table_location: str, others: Collection[SourceConfig] = ()) -> None:
    """Raise if a pattern that has never given a file seems to be mistyped. `others` have files of their own."""
    for pattern in config.files:
        if is_url(pattern):
            from lakewright.sources.files.s3 import check_prefix  # s3fs is slow to import

            check_prefix(pattern, config.s3_options.get_secret_value())
        _check_depth(pattern, config, table_location, others)
        folder, last = os.path.split(pattern)
        if "." not in last or last.startswith("**"):
            continue
        beside = list_files(config.model_copy(update={"files": [os.path.join(folder, "*")]}), table_location)  # noqa: PTH118
        names = [PurePath(file.name).name for file in beside]
        if any(fnmatchcase(name, last) for name in names):
            continue
        if meant := next((name for name in names if nearly_matches(name, last)), None):
            raise ConfigError(
                f"`files: {pattern}` matches no file, but nearly matches {meant}. Correct `files`. "
                "If it is right, move that file away, or wait for the first that matches."
            )


def _check_depth(pattern: str, config: SourceConfig, table_location: str, others: Collection[SourceConfig]) -> None:
    def matching(wanted: str) -> list[str]:
        return [file.name for file in list_files(config.model_copy(update={"files": [wanted]}), table_location)]

    *folders, last = pattern.split("/")
    named = list(takewhile(has_no_wildcard, folders))
    # The project's own folder holds all kinds of files.
    if has_no_wildcard(pattern) or config.folder.joinpath(*named) == config.folder or matching(pattern):
        return
    telling = [part for part in (*folders[len(named) :], last) if part.strip("*")] + ["*"] * (not last.strip("*"))
    at_any_depth = "/".join([*named, *(f"**/{part}" for part in telling)])
    if found := [name for name in matching(at_any_depth) if not is_set_aside(name, named)]:
        theirs = {file.name for other in others for file in list_files(other, table_location)}
        if meant := next((name for name in found if name not in theirs), None):
            raise ConfigError(
                f"`files: {pattern}` matches no file, but {meant} is at another depth. Correct `files`: "
                f"{at_any_depth} matches at every depth. If it is right, move such files away, or wait for the first "
                "that matches."
            )


def _other_names(files: Collection[LocalFile]) -> Iterator[str]:
    """Yield the names that only lead to another of the files, as a link called `latest` does."""
    stamps = Counter(file.stamp for file in files)
    by_target: dict[Path, list[LocalFile]] = {}
    for file in files:
        if stamps[file.stamp] > 1:  # resolving every path would slow each idle round
            by_target.setdefault(file.path.resolve(), []).append(file)
    for target, same in by_target.items():
        same.sort(key=lambda file: (file.path != target, file.path.is_symlink(), file.name))
        yield from (file.name for file in same[1:])


def _matches(pattern: str, folder: Path) -> Iterator[tuple[str, Path]]:
    pattern = os.path.expanduser(pattern)  # noqa: PTH111 (pathlib raises for an unknown user)
    exact = os.path.isfile(folder / pattern)  # noqa: PTH113 (pathlib raises where it may not look)
    if os.path.isdir(folder / pattern):  # noqa: PTH112
        pattern = f"{glob.escape(pattern)}/**"
    named = Path(os.path.normpath(folder.joinpath(*takewhile(has_no_wildcard, Path(pattern).parts))))

    @cache
    def in_a_table(directory: Path) -> bool:
        """A wildcard does not lead into a Hudi table, such as the one that a migration left behind."""
        if directory == named or not directory.is_relative_to(named):
            return False
        return os.path.isfile(directory / layout.PROPERTIES) or in_a_table(directory.parent)  # noqa: PTH113

    @cache
    def locate(parent: str) -> tuple[Path, str, bool]:
        """Return a folder's path, the start of its files' names, and whether it is in a table."""
        path = Path(os.path.normpath(folder / parent))
        # Names start at the project's folder where they can, so that moving or copying it replays nothing.
        travels = path.is_relative_to(folder) or not Path(pattern).is_absolute()
        name = Path(os.path.relpath(path, folder) if travels else path).as_posix()
        return path, "" if name == "." else f"{name.rstrip('/')}/", in_a_table(path)

    # Unlike pathlib's, this glob takes absolute patterns and leaves out hidden files.
    for match in [pattern] if exact else glob.iglob(pattern, root_dir=folder, recursive=True):  # noqa: PTH207
        parent, last = os.path.split(match)
        directory, start, is_in_a_table = locate(parent)
        if exact or (is_data(start + last) and not is_in_a_table):
            yield start + last, directory / last


def has_no_wildcard(part: str) -> bool:
    return glob.escape(part) == part


def _stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from error
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else None
