"""This module presents one folder of a `Storage` as a storage of its own."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar, cast

from lakewright.clock import Clock
from lakewright.storage.base import Storage, TableLock

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _in_folder(method: _Method) -> _Method:
    """Return a method that calls the outer storage's one of that name, with the folder put before the path."""

    def forward(self: "Subfolder", path: str, *more: Any, **named: Any) -> Any:
        return getattr(self.outer, method.__name__)(self.path(path), *more, **named)

    return cast(_Method, forward)


class Subfolder(Storage):
    """Each call goes on to the outer storage, whose table lock is shared. With no `folder`, all of it shows."""

    def __init__(self, outer: Storage, folder: str = "") -> None:
        self.outer, self.folder = outer, folder
        self.location = f"{outer.location}/{folder}".removesuffix("/")
        self.parallel_calls, self.uploads_whole_files = outer.parallel_calls, outer.uploads_whole_files

    def path(self, inner: str) -> str:
        return "/".join(filter(None, (self.folder, inner)))

    def now(self) -> float:
        return self.outer.now()

    def delete_all(self, paths: Iterable[str]) -> None:
        self.outer.delete_all(map(self.path, paths))

    def table_lock(self, clock: Clock, expiry: timedelta) -> TableLock:
        return self.outer.table_lock(clock, expiry)

    list = _in_folder(Storage.list)
    get = _in_folder(Storage.get)
    get_versioned = _in_folder(Storage.get_versioned)
    read_range = _in_folder(Storage.read_range)
    prefetch = _in_folder(Storage.prefetch)
    create = _in_folder(Storage.create)
    touch = _in_folder(Storage.touch)
    put_if_absent = _in_folder(Storage.put_if_absent)
    replace_if_match = _in_folder(Storage.replace_if_match)
    make_folder = _in_folder(Storage.make_folder)
    remove_folder = _in_folder(Storage.remove_folder)
    delete = _in_folder(Storage.delete)
    delete_folder = _in_folder(Storage.delete_folder)
    process_lock = _in_folder(Storage.process_lock)
