"""`renamed` and `dropped` say what became of the columns that a source no longer has."""

from collections.abc import Mapping
from typing import Annotated, Self

import pyarrow as pa
from pydantic import AfterValidator, Field

from lakewright.config.column_names import clean_name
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
        while (new := steps.get(seen[-1].lower(), "")) and new.lower() != seen[-1].lower():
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

    def keeping(self, name: str | None) -> Self:
        """Let a column keep its name in the table, and store in it what a source now calls otherwise."""
        if not (name and (new := self.renamed.get(name))):
            return self
        others = {old: name if final == new else final for old, final in self.renamed.items() if old != name}
        return self.model_copy(update={"renamed": others | {new: name}})

    def declared(self, columns: Mapping[str, pa.DataType], parent: str = "") -> dict[str, pa.DataType]:
        """Return declared columns under their new names and without the dropped ones, which they would bring back."""
        renamed = {_folded(old): new.rpartition(".")[2] for old, new in self.renamed.items()}
        declared = {}
        for name, kind in columns.items():
            new = renamed.get(_folded(parent + name), name)
            if pa.types.is_struct(kind) and (self.renamed or self.dropped):
                kind = pa.struct(self.declared({field.name: field.type for field in kind}, f"{parent}{new}."))
            is_dropped = not {_folded(parent + name), _folded(parent + new)}.isdisjoint(map(_folded, self.dropped))
            if not (is_dropped or kind == pa.struct([]) or (new != name and new in columns)):
                declared[new] = kind
        return declared


def _folded(path: str) -> str:
    return ".".join(clean_name(name).lower() for name in path.split("."))
