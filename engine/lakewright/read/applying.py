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


def merge_by_key(versions: pa.Table, merger: Merger) -> pa.Table:
    """One version for each key, deletes included, in the order in which the keys first appear."""
    keys = pc.dictionary_encode(flat(versions[RECORD_KEY]))
    return merger.merge(versions, keys.indices.to_numpy(), len(keys.dictionary))


def applied(versions: pa.Table, base: Iterable[pa.Table], merger: Merger, keep_order: bool) -> Iterator[pa.Table]:
    """The base rows and the new keys. With `keep_order`, a changed row stays where the old one was."""
    if merger.combines(versions):
        return _combined(merge_by_key(versions, merger).combine_chunks(), base, merger, keep_order)
    if keep_order or versions.num_rows < _LEAST_CHUNK_ROWS * versions[RECORD_KEY].num_chunks:
        versions = versions.combine_chunks()
    return _selected(versions, base, merger, keep_order)


def _selected(versions: pa.Table, base: Iterable[pa.Table], merger: Merger, keep_order: bool) -> Iterator[pa.Table]:
    """A winner is taken whole, so only the compared columns are merged, and the rest are copied once."""
    keys, compared = pc.dictionary_encode(flat(versions[RECORD_KEY])), [*merger.rule.ordering, DELETED]
    changes = versions.select(compared).combine_chunks()
    latest = merger.winners(changes, keys.indices.to_numpy(), len(keys.dictionary))
    finder, live = KeyFinder(keys.dictionary), ~as_mask(changes[DELETED])
    unmatched, winning = np.ones(len(latest), np.bool_), []
    for rows in base:
        targets, matched = finder.find(rows[RECORD_KEY])
        if not len(targets):
            yield rows
            continue
        unmatched[matched], sources = False, latest[matched]
        pairs = pa.concat_tables([rows.select(compared).take(targets), changes.take(sources)])
        won = merger.winners(pairs, np.tile(np.arange(len(targets)), 2), len(targets)) >= len(targets)
        targets, sources = targets[won], sources[won]
        alive = live[sources]
        if keep_order:
            yield _replaced(rows, targets, alive, versions.take(sources[alive]))
        else:
            winning.append(sources[alive])
            yield _without(rows, targets)
    new = latest[unmatched & live[latest]]
    if keep_order:
        yield versions.take(new)
        return
    due = np.bincount(np.concatenate([*winning, new]), minlength=versions.num_rows)
    # Another engine's base file may hold a key twice.
    yield versions.filter(due > 0) if due.max(initial=0) <= 1 else versions.take(np.repeat(np.arange(len(due)), due))


def _combined(changes: pa.Table, base: Iterable[pa.Table], merger: Merger, keep_order: bool) -> Iterator[pa.Table]:
    finder, unmatched = KeyFinder(flat(changes[RECORD_KEY])), np.ones(changes.num_rows, np.bool_)
    for rows in base:
        targets, sources = finder.find(rows[RECORD_KEY])
        if not len(targets):
            yield rows
            continue
        unmatched[sources] = False
        pairs = pa.concat_tables([rows.take(targets), changes.take(sources)], promote_options="default")
        merged = merger.merge(pairs, np.tile(np.arange(len(targets)), 2), len(targets))
        alive = ~as_mask(merged[DELETED])
        replacements = merged.filter(alive).select(rows.column_names)
        if keep_order:
            yield _replaced(rows, targets, alive, replacements)
        else:
            yield pa.concat_tables([_without(rows, targets), replacements])
    yield changes.filter(unmatched & ~as_mask(changes[DELETED]))


def _without(rows: pa.Table, targets: Positions) -> pa.Table:
    kept = np.ones(rows.num_rows, np.bool_)
    kept[targets] = False
    return pc.take(rows, np.flatnonzero(kept), boundscheck=False)


def _replaced(rows: pa.Table, targets: Positions, alive: Mask, replacements: pa.Table) -> pa.Table:
    order = np.arange(rows.num_rows)
    order[targets] = -1
    order[targets[alive]] = rows.num_rows + np.arange(replacements.num_rows)
    return pc.take(pa.concat_tables([rows, replacements]), order[order >= 0], boundscheck=False)
