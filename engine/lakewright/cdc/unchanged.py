"""This fills in the values that a change left out because they did not change, as PostgreSQL does with large ones.

A value comes from the key's version before, or from the row whose key was changed into this one. If there is none
it is null, and `UNAVAILABLE` names its column until a change or a load brings it.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.source import LOAD_POSITION, POSITION
from lakewright.config.table import TableContract
from lakewright.execution.batches import Mask, Positions, as_mask, flat, replacing
from lakewright.merge.absent import value_sources
from lakewright.merge.precedence import number_keys
from lakewright.schema.hints import UNCHANGED, names_by_row, names_in
from lakewright.schema.meta import DELETED, RECORD_KEY

UNAVAILABLE = "_lakewright_unavailable"


def rows_to_fill(rows: pa.Table) -> tuple[pa.Array, Mask]:
    """Return the keys that may have been changed into one another, and the rows of those and of incomplete keys."""

    def sharing(name: str, chosen: Mask) -> Mask:
        return as_mask(pc.is_in(rows[name], flat(rows[name].filter(chosen))))

    lacking = as_mask(rows[UNCHANGED].is_valid())
    former = as_mask(rows[DELETED]) & sharing(POSITION, lacking)
    changed_keys = flat(rows[RECORD_KEY].filter(former | (lacking & sharing(POSITION, former))))
    return changed_keys, sharing(RECORD_KEY, lacking | former)


def fill_unchanged(rows: pa.Table, stored: pa.Table, columns: Sequence[str], contract: TableContract) -> pa.Table:
    """Fill in the `columns` of `rows`. `UNAVAILABLE` then names what is still missing. `stored` are live rows."""
    count = stored.num_rows

    def both(name: str, stored_name: str | None = None) -> pa.ChunkedArray:
        return pa.chunked_array([*stored[stored_name or name].chunks, *rows[name].chunks], rows[name].type)

    numbers = number_keys(contract, stored, rows).indices.to_numpy()
    positions = flat(both(POSITION)).fill_null(LOAD_POSITION).to_numpy()
    order = np.lexsort([positions, numbers]) if POSITION in contract.compared else np.argsort(numbers, kind="stable")
    earlier = _earlier_versions(numbers, positions, as_mask(both(DELETED)), order)
    # A key may be updated thousands of times in a batch. Versions that are sure to lose get no copy of its values.
    loses = np.zeros(len(order), np.bool_)
    if contract.merge_spec.is_native and contract.compared in ((), (POSITION,)):
        loses[order[:-1]] = numbers[order[:-1]] == numbers[order[1:]]
    lacks, versions, values, missing = both(UNCHANGED, UNAVAILABLE), np.arange(len(order)), {}, {}
    for name in columns:
        lacking = _lists_name(lacks, name)
        sources = value_sources(lacking & (versions >= count), earlier)
        is_lost, is_spared = lacking[sources], lacking & loses
        missing[name] = (is_lost & ~loses)[count:]
        values[name] = both(name).take(pa.array(sources, mask=is_lost | is_spared)[count:])
    rows, flags = replacing(rows, values), names_by_row(missing, rows.num_rows)
    if UNAVAILABLE in rows.column_names:
        return replacing(rows, {UNAVAILABLE: flags})
    return rows.append_column(UNAVAILABLE, flags) if flags.null_count < len(flags) else rows


def fill_from_older(stored: pa.Table, older: pa.Table) -> pa.Table:
    """Give each stored row the values that it lacks, from the older row beside it."""
    count, missing, values = stored.num_rows, {}, {}
    for name in names_in(stored[UNAVAILABLE]):
        lacks = _lists_name(stored[UNAVAILABLE], name)
        both = pa.chunked_array([*stored[name].chunks, *older[name].chunks], older[name].type)
        values[name] = both.take(np.arange(count) + count * lacks)
        missing[name] = lacks & (UNCHANGED in older.column_names and _lists_name(older[UNCHANGED], name))
    return replacing(stored, values | {UNAVAILABLE: names_by_row(missing, count)})


def refresh_unavailable(rows: pa.Table) -> pa.Table:
    """Versions that are combined pass on their flags with their values. Keep those of values that are still null."""
    if UNAVAILABLE not in rows.column_names:
        return rows
    flags = rows[UNAVAILABLE]
    missing = {name: _lists_name(flags, name) for name in names_in(flags)}
    missing |= {name: missing[name] & as_mask(rows[name].is_null()) for name in missing if name in rows.column_names}
    return replacing(rows, {UNAVAILABLE: names_by_row(missing, rows.num_rows)})


def _lists_name(lists: pa.ChunkedArray, name: str) -> Mask:
    lists, holds = flat(lists), np.zeros(len(lists), np.bool_)
    holds[pc.list_parent_indices(lists).filter(pc.equal(pc.list_flatten(lists), name)).to_numpy()] = True
    return holds


def _earlier_versions(keys: Positions, positions: Positions, deleted: Mask, order: Positions) -> Positions:
    """Return for each version the live one that it changes, or -1. `order` sorts them by key, and then by age."""
    earlier = np.full(len(keys), -1)
    follows = (keys[order[1:]] == keys[order[:-1]]) & ~deleted[order[:-1]]
    earlier[order[1:][follows]] = order[:-1][follows]

    # A key change is a delete and an insert at one position. If it is sent again, its first insert has the values.
    deletes = np.flatnonzero(deleted & (earlier >= 0) & (positions > 0))
    if not len(deletes):
        return earlier
    at, first = np.unique(positions[deletes], return_index=True)
    found = np.minimum(np.searchsorted(at, positions), len(at) - 1)
    # So has a loaded row with the new key, which was read later: by then the old key may have been another row's.
    has_own = (earlier >= 0) & ((positions[earlier] == positions) | (positions[earlier] == LOAD_POSITION))
    # MySQL gives the rows of one statement one position, which then does not tell which key became which.
    is_there, alone = at[found] == positions, np.ones(len(at), np.bool_)
    for side in (is_there & deleted, is_there & ~deleted):
        pairs = np.unique(np.stack([found[side], keys[side]]), axis=1)
        alone &= np.bincount(pairs[0], minlength=len(at)) <= 1
    return np.where(is_there & alone[found] & ~deleted & ~has_own, earlier[deletes[first[found]]], earlier)
