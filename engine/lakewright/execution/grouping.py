"""Plain Python objects, such as files and file slices, are grouped here. `batches` groups Arrow's rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> defaultdict[_Key, list[_Item]]:
    """The groups, and the items in each, keep the order in which they came."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
