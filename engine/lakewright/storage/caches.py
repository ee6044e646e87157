"""This module holds what a process has already read of one table's files."""

from typing import Any, TypeVar, cast

_Cache = TypeVar("_Cache")


class Caches:
    """This keeps one instance of each cache class, made on first use. A pickled copy starts empty."""

    def __init__(self) -> None:
        self._by_class: dict[type, Any] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Caches, ()

    def of(self, cache_class: type[_Cache]) -> _Cache:
        """The class takes no arguments, and must itself be safe for the threads that share it."""
        if cache_class not in self._by_class:
            # If two threads race here, setdefault gives both the same instance.
            self._by_class.setdefault(cache_class, cache_class())
        return cast(_Cache, self._by_class[cache_class])
