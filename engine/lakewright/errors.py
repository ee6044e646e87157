"""This module defines every error that a user can cause, classed by what the caller does next.

An error holds only text, so it survives pickling. The message names the cause and the remedy. It is stored and sent in
alerts, so it never quotes a secret or a row's value: see `DataError`.
"""

from typing import Self

from lakewright.text import printable


class LakewrightError(Exception):
    """All our errors derive from this one. Each argument is one line of the message."""

    def __str__(self) -> str:
        # A line may quote a user's file or column, whose name must not act on a terminal or forge another line.
        return "\n".join(printable(str(line)) for line in self.args)


class InputError(LakewrightError):
    """Something the caller gave is wrong. Nothing was written: fix it and call again."""


class ConfigError(InputError):
    """A setting, an argument or the project file is wrong."""


class TimeRangeError(ConfigError):
    """The table cannot be read at that time. The message names the times that can be."""


class DataError(InputError):
    """Rows, or a file of rows, cannot be stored as they are.

    The message says where the fault is: file, row and column. Whatever quotes the rows goes in `values`, which no
    traceback prints, and which only a terminal and the quarantine are given. A library's message about rows may quote
    them, so it goes in `values` too, and its exception is left out of the chain with `from None`.
    """

    def __init__(self, *lines: str, values: object = None) -> None:
        super().__init__(*lines)
        self.values = None if values is None else str(values)[:400]

    def prefixed(self, prefix: str) -> Self:
        """Return the same error with more said of where it arose."""
        return type(self)(f"{prefix}{self.args[0]}", *self.args[1:], values=self.values)


class AmbiguityError(DataError):
    """A column's values have more than one reading, and the project file must say which."""


class ContractError(InputError):
    """The table exists with another type, key, ordering, partitioning or merge rule."""


class TableNotFoundError(InputError):
    """The location holds no Hudi table."""


class TableExistsError(InputError):
    """The location is taken, so no table was created there."""


class UnsupportedTableError(LakewrightError):
    """The table uses a part of Hudi that we would get wrong, so we leave it alone."""


class CorruptTableError(LakewrightError):
    """A file of a completed commit is missing or damaged. Trying again will not help."""

    def __init__(self, *lines: str, file: str = "") -> None:
        super().__init__(*lines)
        self.file = file  # its full path or URL, if that is known


class StorageError(LakewrightError):
    """Storage refused a call: a full disk, a missing permission."""


class CatalogError(LakewrightError):
    """A catalog could not be brought up to date. The table itself is unharmed, and syncing again is safe."""


class ClusterError(LakewrightError):
    """The Dask cluster could not do the work. Nothing of it is visible, and running it again is safe."""


class HookError(LakewrightError):
    """A hook of the user's did not stop a table's outside writers, or did not restart them."""


class RetryableError(LakewrightError):
    """Someone else was in the way. Nothing of this work is visible, and running it again is safe."""


class WriteConflictError(RetryableError):
    """Another commit changed what this one was built on."""


class LockLostError(WriteConflictError):
    """This process stood still until its lock expired, and another took it."""


class CheckpointConflictError(RetryableError):
    """Another process took rows from the same source first. Read again from the new checkpoint."""


class BusyError(RetryableError):
    """A lock, a lease or a service plan is held by a live process."""


class CommitUnknownError(LakewrightError):
    """Storage failed at the commit point. Look at the timeline to see whether the commit landed."""


def safe_message(error: BaseException) -> str:
    """Describe an error for storing or sending. Only our own messages are known to hold no secret."""
    return str(error) if isinstance(error, LakewrightError) else f"{type(error).__name__} was raised."
