# TRANSITIONAL
from typing import Any

from lakewright.execution.splits import OutOfReachError
from lakewright.execution.splits import pack as in_shares
from lakewright.execution.splits import warn_out_of_reach as warn_once_of_reading_here

__all__ = ["OutOfReachError", "SplitInput", "Stager", "in_shares", "warn_once_of_reading_here"]
Stager = Any


def SplitInput(reader: Any, *_: Any) -> Any:  # noqa: N802
    return reader
