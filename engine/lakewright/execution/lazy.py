"""This module caches a property whose value waits on storage."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, TypeVar

_Value = TypeVar("_Value")


def lazy(compute: Callable[[Any], _Value]) -> "cached_property[_Value]":
    """Python 3.11 has one lock for all instances, so one table's slow listing would hold up every other table."""
    cached = cached_property(compute)
    vars(cached)["lock"] = nullcontext()
    return cached
