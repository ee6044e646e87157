"""Deletes many files, in as few round trips as the storage allows."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol, cast

from lakewright.execution.threads import Executor
from lakewright.storage.ahead import is_remote
from lakewright.storage.base import Storage


class _DeletesInBatches(Protocol):
    def delete_batches(self, paths: Sequence[str]) -> None: ...


def delete_all(storage: Storage, paths: Iterable[str]) -> None:
    """In no order. The first request that fails ends it, with that error."""
    single = list(paths)
    if is_remote(storage) and len(single) > storage.parallel_calls:
        # A batch is XML, which cannot hold every name.
        cast(_DeletesInBatches, storage).delete_batches([path for path in single if path.isprintable()])
        single = [path for path in single if not path.isprintable()]
    Executor(storage.parallel_calls).run(partial(storage.delete, path) for path in single)
