"""`renamed` and `dropped` say what became of the columns that a source no longer has."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator, Field

from lakewright.config.table import Settings
from lakewright.config.values import OneOrMany

ColumnPath = Annotated[str, Field(pattern=r"^[^.,]+(\.[^.,]+)*$")]


def _final_paths(renamed: Mapping[str, str]) -> dict[str, str]:
    """Follow each chain of names to its end. A struct's field stays in its struct, whose name may be left out."""
    steps = {}
    for old, new in renamed.items():
        parent, dot, _ = old.rpartition(".")
        if "." in new and new.rpartition(".")[0].lower() != parent.lower():
            raise ValueError(f"{old!r} cannot move to {new!r}: a field stays in its struct")
        steps[old.lower()] = parent + dot + new.rpartition(".")[2]
    final = {}
    for old in renamed:
        seen = [old]
        while (new := steps.get(seen[-1].lower())) and new.lower() != seen[-1].lower():
            if new.lower() in map(str.lower, seen):
                raise ValueError(
                    f"{old!r} and {seen[-1]!r} swap names, so no file would tell which column is which. Give one of "
                    "them a third name, or swap them back in the source's `transform`"
                )
            seen.append(new)
        final[old] = new or seen[-1]
    return final


class ColumnFates(Settings):
    """A name with dots, such as `address.zip`, is a struct's field."""

    renamed: Annotated[dict[ColumnPath, ColumnPath], AfterValidator(_final_paths)] = Field(default_factory=dict)
    dropped: OneOrMany[ColumnPath] = ()
