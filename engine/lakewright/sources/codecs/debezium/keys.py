"""This module deals with a table whose key is not its database's."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import DataError
from lakewright.execution.batches import as_mask
from lakewright.schema.names import fold
from lakewright.sources.codecs import json_text
from lakewright.sources.codecs.debezium.envelopes import Events
from lakewright.sources.codecs.logical_types import fields_of

# Debezium adds a field of this name to the key when it routes several tables to one topic.
_ROUTED = "__dbz__"


def refuse_partial_key(identity: Collection[str], theirs: Sequence[str], place: str) -> None:
    """Stop if the table's key is only a part of the database's, under which several rows may share it."""
    ours, theirs = set(map(fold, identity)), [name for name in theirs if not name.startswith(_ROUTED)]
    if ours and ours < set(map(fold, theirs)):
        raise DataError(
            f"{place}: the database's key is ({', '.join(theirs)}), and the table's is only a part of that, so rows "
            f"would overwrite each other. Set `key: [{', '.join(theirs)}]`, and run `lakewright migrate`; if the table "
            "lacks one of those columns, load a new table instead. If its own key is unique all the same, give the "
            "source `trust_key: true`."
        )


def key_columns(events: Events, identity: Collection[str], transform: str | None) -> list[str]:
    """Return the messages' columns that the table's key may be made of."""
    ours = set(map(fold, identity))
    if transform and not ours <= set(map(fold, events.columns)):
        ours |= {fold(name) for name in events.columns if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", transform)}
    return [name for name in events.columns if fold(name) in ours]


def with_moves(events: Events, names: Sequence[str]) -> Events:
    """Put a delete of the row as it was before each update that changes one of these columns."""
    if events.before is None:
        return events
    is_row = json_text.starts(events.before, "{") if events.is_json else as_mask(events.before.is_valid())
    if not len(updates := np.flatnonzero((events.ops == b"u") & is_row)):
        return events
    old = _columns_before(events, updates, names)
    differences = (_differ(old[name], events.columns[name].take(updates)) for name in names)
    if not len(moved := updates[reduce(np.logical_or, differences)]):
        return events
    count, old = len(events.indexes), _columns_before(events, moved, list(events.columns))
    order = np.insert(np.arange(count), moved, count + np.arange(len(moved)))
    columns = {name: pa.concat_arrays([new, old[name]]).take(order) for name, new in events.columns.items()}
    events = replace(events, columns={}).take(np.append(np.arange(count), moved)[order])
    events.log["op"][order >= count] = b"d"
    events.log["changes_key"] |= np.isin(order, moved)
    return replace(events, columns=columns)


def _columns_before(events: Events, places: np.ndarray, names: Sequence[str]) -> dict[str, pa.Array]:
    assert events.before is not None
    if events.row and not events.is_json:
        return fields_of(events.before.take(places), events.row)
    pointers = [f"/{name.replace('~', '~0').replace('/', '~1')}" for name in names]
    return dict(zip(names, json_text.extract(events.before.take(places), pointers)[1], strict=True))


def _differ(old: pa.Array, new: pa.Array) -> np.ndarray:
    """A null in `before` may only mean that the column is not logged."""
    if pa.types.is_nested(old.type):
        return np.zeros(len(old), np.bool_)
    return as_mask(pc.not_equal(old, new).fill_null(False))
