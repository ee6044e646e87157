"""Merges versions among themselves, and then into a base file's streaming rows."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask, Positions, as_mask, flat
from lakewright.execution.hashing import KeyFinder
from lakewright.merge.filling import Merger
from lakewright.schema.meta import DELETED, RECORD_KEY

_LEAST_CHUNK_ROWS = 4096
_Tables = Iterator[pa.Table]


def merge_by_key(versions: pa.Table, merger: Merger) -> pa.Table:
    """Return one version for each key, deletes included, in the order in which the keys first appear."""
    keys = pc.dictionary_encode(flat(versions[RECORD_KEY]))
    return merger.merge(versions, keys.indices.to_numpy(), len(keys.dictionary))


def merge_into_base(versions: pa.Table, base: Iterable[pa.Table], merger: Merger, keep_order: bool) -> _Tables:
    """Yield the base rows as the versions change them, then the new keys. With `keep_order`, no old row moves."""
    if merger.combines(versions):
        return _merge_by_column(merge_by_key(versions, merger).combine_chunks(), base, merger, keep_order)
    if keep_order or versions.num_rows < _LEAST_CHUNK_ROWS * versions[RECORD_KEY].num_chunks:
        versions = versions.combine_chunks()
    return _merge_by_winner(versions, base, merger, keep_order)


def _merge_by_winner(versions: pa.Table, base: Iterable[pa.Table], merger: Merger, keep_order: bool) -> _Tables:
    """Merge where a winning version is taken whole: only the ordering is compared, and the rest is copied once."""
    keys, compared = pc.dictionary_encode(flat(versions[RECORD_KEY])), [*merger.rule.ordering, DELETED]
    changes = versions.select(compared).combine_chunks()
    latest = merger.winners(changes, keys.indices.to_numpy(), len(keys.dictionary))
    finder, live = KeyFinder(keys.dictionary), ~as_mask(changes[DELETED])
    unmatched, winning = np.ones(len(latest), np.bool_), []
    for batch in base:
        base_rows, matched = finder.find(batch[RECORD_KEY])
        if not len(base_rows):
            yield batch
            continue
        unmatched[matched], change_rows = False, latest[matched]
        pairs = pa.concat_tables([batch.select(compared).take(base_rows), changes.take(change_rows)])
        won = merger.winners(pairs, np.tile(np.arange(len(base_rows)), 2), len(base_rows)) >= len(base_rows)
        base_rows, change_rows = base_rows[won], change_rows[won]
        is_live = live[change_rows]
        if keep_order:
            yield _replace_rows(batch, base_rows, is_live, versions.take(change_rows[is_live]))
        else:
            winning.append(change_rows[is_live])
            yield drop_rows(batch, base_rows)
    new = latest[unmatched & live[latest]]
    if keep_order:
        yield versions.take(new)
        return
    times_wanted = np.bincount(np.concatenate([*winning, new]), minlength=versions.num_rows)
    if times_wanted.max(initial=0) > 1:  # Another engine's base file may hold a key twice.
        yield versions.take(np.repeat(np.arange(len(times_wanted)), times_wanted))
    else:
        yield versions.filter(times_wanted > 0)


def _merge_by_column(changes: pa.Table, base: Iterable[pa.Table], merger: Merger, keep_order: bool) -> _Tables:
    """Merge where a row takes values from several versions. `changes` has one version for each key."""
    finder, unmatched = KeyFinder(flat(changes[RECORD_KEY])), np.ones(changes.num_rows, np.bool_)
    for batch in base:
        base_rows, change_rows = finder.find(batch[RECORD_KEY])
        if not len(base_rows):
            yield batch
            continue
        unmatched[change_rows] = False
        pairs = pa.concat_tables([batch.take(base_rows), changes.take(change_rows)], promote_options="default")
        merged = merger.merge(pairs, np.tile(np.arange(len(base_rows)), 2), len(base_rows))
        is_live = ~as_mask(merged[DELETED])
        replacements = merged.filter(is_live).select(batch.column_names)
        if keep_order:
            yield _replace_rows(batch, base_rows, is_live, replacements)
        else:
            yield pa.concat_tables([drop_rows(batch, base_rows), replacements])
    yield changes.filter(unmatched & ~as_mask(changes[DELETED]))


def drop_rows(batch: pa.Table, base_rows: Positions) -> pa.Table:
    is_kept = np.ones(batch.num_rows, np.bool_)
    is_kept[base_rows] = False
    return pc.take(batch, np.flatnonzero(is_kept), boundscheck=False)


def _replace_rows(batch: pa.Table, base_rows: Positions, is_live: Mask, replacements: pa.Table) -> pa.Table:
    """Put the replacements in the places of the base rows that stay live, and drop the other `base_rows`."""
    order = np.arange(batch.num_rows)
    order[base_rows] = -1
    order[base_rows[is_live]] = batch.num_rows + np.arange(replacements.num_rows)
    return pc.take(pa.concat_tables([batch, replacements]), order[order >= 0], boundscheck=False)
