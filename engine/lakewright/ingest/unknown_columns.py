"""A setting that names a column which its source lacks would do nothing, so the source stops."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError
from lakewright.ingest.typing.parsing import BOOLEAN_WORDS, is_text
from lakewright.ingest.typing.spellings import Spellings
from lakewright.schema.cast import plain_values
from lakewright.schema.meta import HUDI_DELETE_MARKER
from lakewright.schema.names import fold
from lakewright.sources.rows import NOTE_PREFIX

_MEANS_DELETED = re.compile("delet|remov|tombston")
_ALIKE = 0.8


def check_named_columns(
    table: TableConfig, source: SourceConfig, spellings: Spellings, given: Collection[str], are_messages: bool
) -> None:
    """Check the settings against the folded names that a whole batch has `given`, before any transform."""
    declared = set(map(fold, table.columns))
    others = (each for each in (table.initial_load, *table.sources.values()) if each and each.name != source.name)
    shared = {fold(name) for each in others for name in (*each.columns, *each.time_formats)}
    named = {*declared, *map(fold, (*source.columns, *source.time_formats, *table.contract.key))}
    # DMS's `columns` are the layout of its latest files.
    settings = {"time_formats": source.time_formats, "columns": {} if source.format == "dms" else source.columns}
    for setting, name in ((setting, name) for setting, names in settings.items() for name in names if given):
        if (entry := f"{source.name}/{fold(name)}") in spellings.matched or fold(name) in given:
            spellings.matched.add(entry)
        elif not (fold(name) in declared or spellings.has_column(spellings.stored_name(name))):
            alike = _look_alike(name, set(given) - named)
            # A few messages need not have every field, nor each source all of the settings that they share.
            if alike or not (are_messages or fold(name) in shared):
                raise ConfigError(
                    f"its `{setting}` names {name!r}, which is not one of its columns. "
                    + (f"Did you mean {alike!r}? " if alike else "")
                    + "Correct the name. If the column is yet to come, also declare it under the table's `columns`."
                )
    for name in table.columns if given and not source.transform else ():
        is_ours = name.startswith(NOTE_PREFIX) or name == HUDI_DELETE_MARKER
        if not (is_ours or spellings.has_column(fold(name))) and (alike := _look_alike(name, set(given) - named)):
            raise ConfigError(
                f"the table's `columns` names {name!r}, which no source has had. Did you mean {alike!r}? "
                "Correct the name. If they are two columns, declare both."
            )


def _look_alike(name: str, others: Iterable[str]) -> str | None:
    """Find a name that differs as a slip would. `line2` is no slip for `line1`."""
    unnumbered = re.sub(r"\d", "", fold(name))
    rivals = sorted(other for other in others if re.sub(r"\d", "", other) != unnumbered)
    return next(iter(get_close_matches(fold(name), rivals, 1, _ALIKE)), None)


def check_delete_marker(
    table: TableConfig, source: SourceConfig, spellings: Spellings, part: str, batch: pa.RecordBatch, is_whole: bool
) -> None:
    """Rows with no delete marker are upserts, unless another of their columns seems to stand for it.

    `is_whole` says that the rows would have the marker if their source had it, which a load and JSON need not.
    """
    if not (marker := table.contract.delete_marker):
        return
    columns = {fold(name): values for name, values in zip(batch.schema.names, batch.columns, strict=True)}
    columns = {name: columns[name] for name in columns if not name.startswith((NOTE_PREFIX, "_hoodie_"))}
    entry = f"{source.name}/{fold(marker)}"
    if fold(marker) in columns:
        spellings.matched.add(entry)
        spellings.filled.update(columns)
        return
    roles = set(map(fold, (*table.contract.key, *table.contract.ordering)))
    declared = set(map(fold, (*table.columns, *source.columns)))
    for name, values in ((name, values) for name, values in columns.items() if name not in roles):
        is_new = name not in spellings.filled and name not in declared
        if entry in spellings.matched:
            is_suspect = is_new and _are_flags(values, BOOLEAN_WORDS)
            remedy = f"list it under `renamed`, as {{{marker}: {name}}}. If it is not, declare it under `columns`"
        else:
            is_alike = _MEANS_DELETED.search(name) or _look_alike(marker, [name])
            words = BOOLEAN_WORDS if is_alike else [word for word in BOOLEAN_WORDS if word.isalpha()]
            is_optional = fold(marker) in map(fold, source.columns)
            is_suspect = bool(is_alike or (is_new and is_whole)) and not is_optional and _are_flags(values, words)
            remedy = f"correct `delete_marker`. If it is not, declare {marker!r} under the source's `columns`"
        if is_suspect:
            raise ConfigError(
                f"{part}: it lacks the delete marker {marker!r}, so no row would be deleted. "
                f"If the column {name!r} is the marker, {remedy}."
            )
    spellings.filled.update(name for name, values in columns.items() if values.null_count < len(values))


def _are_flags(values: pa.Array, words: Collection[str]) -> bool:
    values = plain_values(values)
    if pa.types.is_boolean(values.type):
        return bool(values.null_count < len(values))
    if not (is_text(values.type) or pa.types.is_integer(values.type)):
        return False
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(pc.unique(values).drop_null().cast(pa.string())))
    texts = texts.filter(pc.not_equal(texts, ""))
    return bool(pc.all(pc.is_in(texts, pa.array(words))).as_py())
