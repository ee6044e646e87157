"""This module checks a batch of messages against what only the table knows: its load, its types and its settings."""

import json
import re
from contextlib import closing
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import LOAD_POSITION, SourceConfig
from lakewright.errors import ConfigError, StorageError
from lakewright.ingest.reader import infer_source
from lakewright.schema.names import fold
from lakewright.snapshot.snapshot import Snapshot
from lakewright.sources.codecs.debezium.ambiguity import is_unscaled
from lakewright.sources.codecs.debezium.envelopes import DELETED_FIELD, Envelopes
from lakewright.sources.messages import MessageRun, MessageSplit
from lakewright.sources.registry import open_source
from lakewright.sources.source import ChangeBatch

# Some of Debezium's connectors cut a snapshot's time to whole seconds.
_SECOND = 1_000
_READ_AS_CHANGES = (
    "If Debezium's ExtractNewRecordState made these messages, set `format: debezium`. If the table exists and has "
    "no `ordering`, also set `ordering: []` and `merge: commit_time`."
)


def screened(config: TableConfig, source: SourceConfig, batch: ChangeBatch, snapshot: Snapshot) -> ChangeBatch:
    """Return the batch without what is older than the load. Raise ConfigError if it would be misread."""
    if len(batch.splits) != 1 or not isinstance(split := batch.splits[0], MessageSplit):
        return batch
    if source.format != "debezium":
        for run in split.runs if not source.is_change_stream else ():
            _refuse_flattened(config, source, run)
        return batch
    _check_scales(config, source, split, snapshot.schema)
    if not (began := _load_began(config, snapshot)):
        return batch
    runs = []
    for run, chunk in split.changes:
        assert run.placed
        is_first = (chunk.log["op"] == b"r") & (run.placed.positions == LOAD_POSITION)
        time = chunk.log["time"]
        is_older = is_first & (time > 0) & (time + _SECOND * (time % _SECOND == 0) <= began)
        runs.append(replace(run, included=run.included & ~is_older))
    return replace(batch, splits=[replace(split, runs=runs)])


def _load_began(config: TableConfig, snapshot: Snapshot) -> int:
    """Return when a load of the database began, in epoch milliseconds, if it covers all that the stream does."""
    checkpoint = snapshot.timeline.extra_metadata.checkpoints.get(INITIAL_LOAD)
    if not (checkpoint and config.initial_load and config.initial_load.database and len(config.sources) == 1):
        return 0
    return int(json.loads(checkpoint).get("began") or 0)


def _check_scales(config: TableConfig, source: SourceConfig, split: MessageSplit, schema: pa.Schema) -> None:
    """A decimal with no schema does not say its scale, which may have changed. So ask the database, or the user."""
    declared = set(map(fold, [*config.columns, *source.columns]))
    types = {fold(each.name): each.type for each in schema if pa.types.is_decimal(each.type)}
    columns = (column for _, chunk in split.changes for column in chunk.untyped()) if types.keys() - declared else ()
    names = {name for name, texts in columns if fold(name) in types.keys() - declared and is_unscaled(texts)}
    theirs = _database_types(config) if names else {}
    for name in sorted(names):
        ours, now = types[fold(name)], theirs.get(fold(name), pa.null())
        if not pa.types.is_decimal(now):
            raise ConfigError(
                f"column {name!r} holds decimals, and neither its messages nor a database to `verify` with tell their "
                f'scale. If it is still {ours.scale}, declare it under `columns` as "decimal({ours.precision},'
                f'{ours.scale})".'
            )
        if now.scale != ours.scale:
            raise ConfigError(
                f"column {name!r} has the scale {now.scale} in the database and {ours.scale} in the table, and its "
                f'messages have no schema to tell which they use. Declare it under `columns` as "decimal('
                f'{now.precision},{now.scale})" if all that wait were sent after that change. Or else load a new table.'
            )


def _database_types(config: TableConfig) -> dict[str, pa.DataType]:
    if config.verify is None:
        return {}
    with closing(open_source(config.verify)) as database:
        try:
            schema = infer_source(config, database).schema
        except StorageError as error:
            raise StorageError(f"{error} It was asked for the scales of decimals that are not declared.") from None
        return {fold(each.name): each.type for each in schema}


def _refuse_flattened(config: TableConfig, source: SourceConfig, run: MessageRun) -> None:
    """Plain rows cannot delete or leave a value out, so changes that do must not pass for them."""
    marker, query, values = config.contract.delete_marker, source.transform or "", run.messages.values
    for index, key in run.messages.lone_tombstones.items() if not (marker or source.tombstones) else ():
        names = set(map(fold, Envelopes(None).key_names(key)))
        if run.included[index] and (key.startswith(b"\0") or names >= set(map(fold, config.contract.key))):
            raise ConfigError(
                f"{run.locate(index)} is a tombstone, which deletes its key, and plain rows cannot do that. "
                f"{_READ_AS_CHANGES} To keep such rows, give the source `tombstones: ignore`."
            )
    is_handled = DELETED_FIELD in (marker, *config.columns, *source.columns) or DELETED_FIELD in query
    signs = {source.placeholder: "Debezium's placeholder for a value that did not change"}
    if not is_handled:
        signs[DELETED_FIELD] = f"the field {DELETED_FIELD}, which would delete nothing"
    for text, meaning in signs.items():
        # One search of all the bytes is far quicker than one of each message.
        if text in query or not re.search(re.escape(text.encode()), values.buffers()[2] or b""):
            continue
        found = pc.indices_nonzero(pc.match_substring(values, f'"{text}":' if text == DELETED_FIELD else text))
        if len(found):
            remedy = f"To read them as they are, name {text} in a `transform`."
            raise ConfigError(f"{run.locate(found[0].as_py())} has {meaning}. {_READ_AS_CHANGES} {remedy}")
