"""Absent is not null: a value that a row does not carry is that of the version which the row replaces."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from lakewright.execution.batches import Mask, Positions, as_mask, flat
from lakewright.merge.key_versions import KeyVersions
from lakewright.merge.precedence import last_rows
from lakewright.schema.absent import path_and_parents, rows_lacking, type_at, values_at, with_values_at
from lakewright.schema.hints import ABSENT
from lakewright.schema.meta import DELETED


def value_sources(lacking: Mask, earlier: Positions) -> Positions:
    """Return for each version the one whose value it has. `earlier` gives the version that it replaces, or -1."""
    sources = np.where(lacking & (earlier >= 0), earlier, np.arange(len(earlier)))
    for _ in range(len(sources).bit_length()):  # each round doubles how far the chains have been followed
        if np.array_equal(further := sources[sources], sources):
            break
        sources = further
    return sources


def fill_absent(versions: KeyVersions, nulls_are_absent: bool, only_winners: bool) -> KeyVersions:
    """Fill in the incoming rows as if each were a write of its own, so that the cuts between batches do not matter."""
    existing, incoming, count = versions.existing, versions.incoming, versions.existing.num_rows
    if ABSENT not in incoming.column_names:
        return versions
    earlier, is_last = _replaced_versions(versions)
    # A key may be updated thousands of times in a batch. Versions that are sure to lose get no copy of its values.
    positions = versions.positions[count:]
    is_spared = ~is_last[count:] & only_winners
    given, lacking = incoming, rows_lacking(incoming[ABSENT])
    for path, lacks in lacking.items():
        top = path.partition(".")[0]
        if type_at(existing.schema, path) is None or (nulls_are_absent and path == top):
            continue
        for parent in path_and_parents(path)[1:]:  # a struct that a row gives as null has no field to keep
            lacks = lacks & (as_mask(values_at(given, parent).is_valid()) | lacking.get(parent, False))
        if nulls_are_absent:
            lacks = lacks | as_mask(given[top].is_null())
        sources = value_sources(np.concatenate([np.zeros(count, np.bool_), lacks]), earlier)[count:]
        values = pa.chunked_array([values_at(existing, path), values_at(incoming, path)])
        incoming = with_values_at(incoming, path, flat(values.take(np.where(is_spared, positions, sources))))
    return replace(versions, incoming=incoming)


def keep_absent(merged: pa.Table, older: pa.Table, hints: pa.ChunkedArray) -> pa.Table:
    """Where a user's rule made null of a value that the newer row did not carry, keep the older row's."""
    count = merged.num_rows
    for path, lacks in rows_lacking(hints).items():
        if type_at(older.schema, path) is not None:
            values = values_at(merged, path)
            sources = np.arange(count) + count * (lacks & as_mask(values.is_null()))
            both = pa.concat_arrays([values, values_at(older, path)])
            merged = with_values_at(merged, path, both.take(sources))
    return merged


def _replaced_versions(versions: KeyVersions) -> tuple[Positions, Mask]:
    """Return for each version the live one that it replaced on arrival, or -1, and which ones nothing replaced."""
    keys, columns = versions.keys, [*versions.precedence.ordering, DELETED]
    compared = pa.concat_tables(side.select(columns) for side in (versions.existing, versions.incoming))
    leaders = np.flatnonzero(versions.precedence.leaders(compared, keys) | ~versions.is_incoming)
    order, earlier = leaders[np.argsort(keys[leaders], kind="stable")], np.full(len(keys), -1)
    follows = (keys[order[1:]] == keys[order[:-1]]) & ~versions.deleted[order[:-1]]
    earlier[order[1:][follows]] = order[:-1][follows]
    return earlier, last_rows(leaders, keys, versions.key_count)[keys] == versions.positions
