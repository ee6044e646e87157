"""Plain rows cannot delete or leave a value out, so a file of Debezium's flattened changes must not pass for them."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError
from lakewright.sources.codecs.debezium.envelopes import DELETED_FIELD, OP_FIELD

_READ_AS_CHANGES = (
    f"If Debezium's ExtractNewRecordState made these rows, and each is a line of JSON with `{DELETED_FIELD}`, set "
    "`format: debezium`. If the table exists and has no `ordering`, also set `ordering: []` and `merge: commit_time`."
)


def refuse_flattened_columns(table: TableConfig, source: SourceConfig, part: str, names: Collection[str]) -> None:
    """`names` are those of the file itself, since a transform may leave the field out."""
    if DELETED_FIELD in names and not _is_handled(table, source, DELETED_FIELD):
        raise _refusal(part, DELETED_FIELD, f"the field {DELETED_FIELD}, which would delete nothing")


def refuse_flattened_values(
    table: TableConfig, source: SourceConfig, part: str, batch: pa.RecordBatch, is_json: bool
) -> None:
    """Other formats are searched only if they have one of Debezium's fields, which keeps a load quick."""
    names, placeholder = batch.schema.names, source.placeholder
    if not (is_json or OP_FIELD in names or DELETED_FIELD in names):
        return
    texts = {name: each for name, each in zip(names, batch.columns, strict=True) if each.type == pa.string()}
    has_marker = DELETED_FIELD in names or table.contract.delete_marker in names
    may_delete = OP_FIELD in texts and not (has_marker or _is_handled(table, source, OP_FIELD))
    if may_delete and pc.equal(texts[OP_FIELD], "d").true_count:
        raise _refusal(part, OP_FIELD, f"a delete in the field {OP_FIELD}, which would delete nothing")
    for name, values in texts.items() if placeholder not in (source.transform or "") else ():
        if pc.equal(values, placeholder).true_count:
            raise _refusal(part, placeholder, f"Debezium's placeholder for a value that did not change, in {name!r}")


def _is_handled(table: TableConfig, source: SourceConfig, field: str) -> bool:
    named = (table.contract.delete_marker, *table.columns, *source.columns, *table.fates.renamed)
    return field in named or field in (source.transform or "")


def _refusal(part: str, text: str, meaning: str) -> ConfigError:
    return ConfigError(f"{part} has {meaning}. {_READ_AS_CHANGES} Otherwise deal with {text} in a `transform`.")
