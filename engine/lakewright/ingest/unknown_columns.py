"""A setting that names a column which its source lacks would do nothing, so the source stops."""

import re
from collections.abc import Collection, Iterable, Sequence
from difflib import SequenceMatcher

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError
from lakewright.ingest.carried import Run, listed_renames
from lakewright.ingest.typing.parsing import BOOLEAN_WORDS, is_text
from lakewright.ingest.typing.spellings import Spellings
from lakewright.schema.cast import plain_values
from lakewright.schema.meta import DELETED
from lakewright.schema.names import fold
from lakewright.snapshot.snapshot import Snapshot
from lakewright.sources.rows import NOTE_PREFIX
from lakewright.text import get_logger

_OURS = (NOTE_PREFIX, "_hoodie_", fold(DELETED))
_MEANS_DELETED = re.compile("delet|remov|tombston|purg|(^|_|is)(del|gone)($|_?fl|_ind)")
_MEANS_OPERATION = re.compile("(^|_)(op|oper|operation|action|dml|cdc|change|event)_?(type|code|kind|flag)?$")
_OPERATIONS = (
    *("i", "u", "d", "c", "r", "+i", "+u", "-u", "-d", "ins", "upd", "del", "add", "put", "upsert", "modify"),
    *("insert", "update", "delete", "create", "remove", "inserted", "updated", "deleted", "created", "removed"),
)
_SHORTEST_WITH_A_SLIP = 3
_log = get_logger(__name__)


def check_named_columns(
    table: TableConfig,
    source: SourceConfig,
    spellings: Spellings,
    given: Collection[str],
    are_messages: bool,
) -> None:
    """Check the settings against the folded names that a whole batch has `given`, before any transform."""
    if not given:
        return
    declared, brought = set(map(fold, table.columns)), _brought(table, spellings)
    named = {*declared, *map(fold, (*source.columns, *source.time_formats, *table.contract.key))}
    others = (each for each in (table.initial_load, *table.sources.values()) if each and each.name != source.name)
    shared = {fold(name) for each in others for name in (*each.columns, *each.time_formats)}
    marker = fold(table.contract.delete_marker or "")  # it has a check of its own
    # DMS's `columns` are the layout of its latest files.
    settings = {"time_formats": source.time_formats, "columns": {} if source.format == "dms" else source.columns}
    for setting, name in ((setting, name) for setting, names in settings.items() for name in names):
        if (entry := f"{source.name}/{fold(name)}") in spellings.matched or fold(name) in given:
            spellings.matched.add(entry)
        elif fold(name) not in {*declared, marker} and spellings.stored_name(name) not in brought:
            # A few messages need not have every field, nor each source all of the settings that they share.
            _refuse(setting, name, set(given) - named, is_optional=are_messages or fold(name) in shared)
    for name in table.columns:
        if fold(name) in brought or name.startswith(_OURS):
            continue
        if alike := _look_alike(name, brought - named):
            raise ConfigError(
                f"the table's `columns` names {name!r}, which no source has had. Did you mean {alike!r}? "
                "Correct the name. If they are two columns, declare both."
            )
        if source.name in table.sources and not are_messages and f"/{fold(name)}" not in spellings.matched:
            spellings.matched.add(f"/{fold(name)}")
            _log.warning("Table %r declares the column %r, which no source has had so far.", table.name, name)


def check_declared_columns(table: TableConfig, given: Collection[str]) -> None:
    """Check a new table's `columns` against the folded names of all the columns that its sources have."""
    sources = filter(None, (table.initial_load, *table.sources.values()))
    awaited = {fold(name) for each in sources for name in (*each.columns, *each.time_formats)}
    awaited.add(fold(table.contract.delete_marker or ""))
    for name in table.columns:
        if fold(name) not in {*given, *awaited} and not name.startswith(_OURS):
            alike = _look_alike(name, set(given) - set(map(fold, table.columns)))
            raise ConfigError(
                f"the table's `columns` names {name!r}, which no source has. "
                + (f"Did you mean {alike!r}? " if alike else "")
                + "Correct the name. If the column is yet to come, also declare it under its source's `columns`."
            )


def check_first_changes(
    table: TableConfig, source: SourceConfig, snapshot: Snapshot, spellings: Spellings, runs: Sequence[Run]
) -> None:
    """A load may create the table before its source has a file. Only that file completes the table's columns."""
    checkpoints = snapshot.timeline.extra_metadata.checkpoints
    is_first = list(table.sources) == [source.name] and INITIAL_LOAD in checkpoints and source.name not in checkpoints
    if is_first and runs and all(run.paths and not run.omits_nulls and run.last_message is None for run in runs):
        check_declared_columns(table, _brought(table, spellings))


def _brought(table: TableConfig, spellings: Spellings) -> set[str]:
    return spellings.columns | set(map(listed_renames(table, spellings).new_path, spellings.columns))


def _refuse(setting: str, name: str, columns: Iterable[str], is_optional: bool) -> None:
    if (alike := _look_alike(name, columns)) or not is_optional:
        raise ConfigError(
            f"its `{setting}` names {name!r}, which is not one of its columns. "
            + (f"Did you mean {alike!r}? " if alike else "")
            + "Correct the name. If the column is yet to come, also declare it under the table's `columns`."
        )


def _look_alike(name: str, others: Iterable[str]) -> str | None:
    """Find a name that has one letter more, fewer, changed or moved. `line2` is no slip for `line1`."""

    def is_slip(other: str) -> bool:
        longest = max(len(name), len(other))
        same = sum(block.size for block in SequenceMatcher(None, name, other).get_matching_blocks())
        is_numbered = re.sub(r"\d", "", name) == re.sub(r"\d", "", other)
        return longest >= _SHORTEST_WITH_A_SLIP and same >= longest - 1 and not is_numbered

    name = fold(name)
    return next(filter(is_slip, sorted(others)), None)


def check_delete_marker(
    table: TableConfig, source: SourceConfig, spellings: Spellings, part: str, batch: pa.RecordBatch, is_whole: bool
) -> None:
    """Rows with no delete marker are upserts, unless another of their columns seems to stand for it.

    `is_whole` says that the rows would have the marker if their source had it, which a load and JSON need not.
    """
    if not (marker := table.contract.delete_marker):
        return
    columns = {fold(name): values for name, values in zip(batch.schema.names, batch.columns, strict=True)}
    columns = {name: columns[name] for name in columns if not name.startswith(_OURS)}
    entry = f"{source.name}/{fold(marker)}"
    beside_data, left_out = f"{entry}/beside data", f"{entry}/left out"
    roles = set(map(fold, (*table.contract.key, *table.contract.ordering)))
    if fold(marker) in columns:
        spellings.matched.update([entry, *[beside_data] * bool(columns.keys() - roles - {fold(marker)})])
        spellings.filled.update(columns)
        return
    # A source that sends its deletes apart, or has left the marker out before, may gain columns as any other.
    is_expected = is_whole and beside_data in spellings.matched and left_out not in spellings.matched
    declared, newcomers = set(map(fold, (*table.columns, *source.columns))), []
    for name, values in ((name, values) for name, values in columns.items() if name not in roles):
        is_new = name not in spellings.filled and name not in declared
        if entry in spellings.matched:
            is_suspect = is_new and _are_flags(values, BOOLEAN_WORDS)
            is_replacement = is_new and (is_expected or _MEANS_DELETED.search(name) or _are_operations(name, values))
            remedy = f"list it under `renamed`, as {{{name}: {marker}}}. If it is not, declare it under `columns`"
        else:
            is_alike = _MEANS_DELETED.search(name) or _look_alike(marker, [name])
            words = BOOLEAN_WORDS if is_alike else [word for word in BOOLEAN_WORDS if word.isalpha()]
            is_optional = fold(marker) in map(fold, source.columns)
            is_suspect = bool(is_alike or (is_new and is_whole)) and not is_optional and _are_flags(values, words)
            is_replacement = is_new and not is_optional and _are_operations(name, values)
            remedy = f"correct `delete_marker`. If it is not, declare {marker!r} under the source's `columns`"
        if is_suspect:
            raise ConfigError(
                f"{part}: it lacks the delete marker {marker!r}, so no row would be deleted. "
                f"If the column {name!r} is the marker, {remedy}."
            )
        if is_replacement and not source.is_change_stream and values.null_count < len(values):
            newcomers.append(name)
    if newcomers:
        name = next((name for name in newcomers if _are_operations(name, columns[name])), newcomers[0])
        raise ConfigError(
            f"{part}: it lacks the delete marker {marker!r}, so no row would be deleted, and has the new "
            f"column{'s' * (len(newcomers) > 1)} {', '.join(map(repr, newcomers))}. If one marks deletes, make the "
            f"marker of it in a `transform`, such as SELECT * EXCLUDE ({name}), {name} = 'D' AS {marker} FROM source. "
            "Declare the others under `columns`."
        )
    if is_whole:
        spellings.matched.add(left_out)
    spellings.filled.update(name for name, values in columns.items() if values.null_count < len(values))


def _are_operations(name: str, values: pa.Array) -> bool:
    return bool(_MEANS_OPERATION.search(name)) and is_text(values.type) and _are_flags(values, _OPERATIONS)


def _are_flags(values: pa.Array, words: Collection[str]) -> bool:
    values = plain_values(values)
    if pa.types.is_boolean(values.type):
        return bool(values.null_count < len(values))
    if not (is_text(values.type) or pa.types.is_integer(values.type)):
        return False
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(pc.unique(values).drop_null().cast(pa.string())))
    texts = texts.filter(pc.not_equal(texts, ""))
    return bool(pc.all(pc.is_in(texts, pa.array(words))).as_py())
