"""Merges what each part of a batch says of its columns into one inferred schema."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from lakewright.errors import AmbiguityError, InputError
from lakewright.ingest.typing.inference import common_type, fill_null_types
from lakewright.schema.names import fold


class SchemaOutgrownError(Exception):
    """The rows need more columns, or wider ones. Read the batch again from its start, with `schema`."""

    def __init__(self, schema: pa.Schema) -> None:
        super().__init__(schema)
        self.schema = schema


@dataclass(frozen=True, slots=True)
class InferredSchema:
    """Holds the columns that a source brings. One that holds no value yet has the null type."""

    schema: pa.Schema
    has_rows: bool
    from_text: bool  # the types were inferred from text
    ambiguities: dict[str, str]  # by column: why it may not be the text that it was taken for
    errors: tuple[InputError, ...]  # of the inputs that could not be read, and were left out
    texts: dict[str, pa.DataType]  # by column: its type, were `NA` and its like taken for text

    def with_text_fallback(self, name: str, kind: pa.DataType) -> pa.DataType:
        """A place that has held only `NA` cannot wait for a value: that may be one, and would be lost."""
        return fill_null_types(kind, self.texts.get(name, pa.null()))

    def refuse_ambiguous(self, name: str, kind: pa.DataType) -> None:
        if kind == pa.string() and name in self.ambiguities:
            remedy = "To keep it as text, declare it as a string under `columns`."
            raise AmbiguityError(f"{self.ambiguities[name]}. {remedy}")


@dataclass(frozen=True, slots=True)
class Sample:
    """Holds what one part says of its columns. `texts` and `ambiguities` are as in `InferredSchema`."""

    fields: list[pa.Field]
    is_text: bool
    has_rows: bool  # or an earlier part has
    texts: dict[str, pa.DataType]
    ambiguities: dict[str, str]
    orders_by_text: dict[str, str]  # an ambiguity that any other outweighs


def merge_samples(samples: Iterable[Sample | InputError]) -> InferredSchema:
    """Merge the samples in the order of their parts. A part that could not be read has its error instead."""
    texts: dict[str, pa.DataType] = {}
    columns: dict[str, pa.Field] = {}
    ambiguities: dict[str, str] = {}
    as_text: dict[str, str] = {}
    errors, has_rows, from_text = [], False, False
    for sample in samples:
        if isinstance(sample, InputError):
            errors.append(sample)
            continue
        has_rows, from_text = has_rows or sample.has_rows, from_text or sample.is_text
        for field in sample.fields:
            seen = columns.setdefault(fold(field.name), field)
            columns[fold(field.name)] = seen.with_type(common_type(seen.type, field.type, or_text=sample.is_text))
        for name, kind in sample.texts.items():
            texts[name] = common_type(texts.get(name, pa.null()), kind)
        ambiguities, as_text = sample.ambiguities | ambiguities, as_text | sample.orders_by_text
    return InferredSchema(pa.schema(columns.values()), has_rows, from_text, as_text | ambiguities, tuple(errors), texts)
