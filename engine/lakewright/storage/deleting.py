"""Deletes many files, in as few round trips as the storage allows."""

from collections.abc import Iterable

from lakewright.storage.base import Storage


def delete_all(storage: Storage, paths: Iterable[str]) -> None:
    storage.delete_all(paths)
