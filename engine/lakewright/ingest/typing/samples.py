"""What each part of a batch says of its columns, and the survey that they make together."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa

from lakewright.errors import InputError
from lakewright.ingest.typing.inference import widen
from lakewright.schema.names import fold
from lakewright.sources.source import InferredSchema


@dataclass(frozen=True, slots=True)
class Sample:
    """`texts` and `doubts` are as in `InferredSchema`."""

    fields: list[pa.Field]
    is_text: bool
    has_rows: bool  # or an earlier part has
    texts: dict[str, pa.DataType]
    doubts: dict[str, str]
    orders_by_text: dict[str, str]  # a doubt that any other outweighs


def survey_of(glances: Iterable[Sample | InputError]) -> InferredSchema:
    """Of the parts in their order. One that could not be read has its error instead."""
    texts: dict[str, pa.DataType] = {}
    columns: dict[str, pa.Field] = {}
    doubts: dict[str, str] = {}
    as_text: dict[str, str] = {}
    errors, has_rows, guessed = [], False, False
    for glance in glances:
        if isinstance(glance, InputError):
            errors.append(glance)
            continue
        has_rows, guessed = has_rows or glance.has_rows, guessed or glance.is_text
        for field in glance.fields:
            seen = columns.setdefault(fold(field.name), field)
            columns[fold(field.name)] = seen.with_type(widen(seen.type, field.type, or_text=glance.is_text))
        for name, kind in glance.texts.items():
            texts[name] = widen(texts.get(name, pa.null()), kind)
        doubts, as_text = glance.doubts | doubts, as_text | glance.orders_by_text
    return InferredSchema(pa.schema(columns.values()), has_rows, guessed, as_text | doubts, tuple(errors), texts)
