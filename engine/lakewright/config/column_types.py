"""A project file writes column types as `int64`, `decimal(12,2)` or `list<struct<sku: string>>`."""

import re
from typing import Annotated, Any

import pyarrow as pa
from pydantic import PlainSerializer, PlainValidator

from lakewright.config.column_names import clean_name

MAX_NESTING = 32

# The first spelling of a type is the one that we print.
_SPELLINGS = {
    pa.string(): ("string", "text", "varchar"),
    pa.bool_(): ("boolean", "bool"),
    pa.int32(): ("int32", "int", "integer"),
    pa.int64(): ("int64", "long", "bigint"),
    pa.float32(): ("float32",),
    pa.float64(): ("float64", "double"),
    pa.date32(): ("date",),
    pa.timestamp("us", "UTC"): ("timestamp", "timestamptz"),
    pa.timestamp("us"): ("timestamp_ntz",),
    pa.binary(): ("binary", "bytes"),
}
_DECIMAL = re.compile(r"(?:decimal|decimal128|numeric)\s*\(\s*(\d{1,3})\s*(?:,\s*(\d{1,3})\s*)?\)")
_NESTED = re.compile(r"(list|array|map|struct)\s*<(.+)>", re.IGNORECASE | re.DOTALL)
_UNKNOWN = (
    f"not a column type; use {', '.join(names[0] for names in _SPELLINGS.values())}, decimal(P,S), list<TYPE>, "
    "map<string, TYPE> or struct<NAME: TYPE, ...>, and inside {...} put quotes around a type that holds a comma"
)


def parse_type(text: object, depth: int = 0) -> pa.DataType:
    """Parse a type's name. For anything else raise ValueError, which says what is allowed."""
    if not isinstance(text, str):
        raise ValueError(_UNKNOWN)
    if depth > MAX_NESTING:
        raise ValueError(f"a type may nest {MAX_NESTING} deep at most")
    word = text.strip().lower()
    if simple := next((kind for kind, names in _SPELLINGS.items() if word in names), None):
        return simple
    if decimal := _DECIMAL.fullmatch(word):
        precision, scale = int(decimal[1]), int(decimal[2] or 0)
        if not (1 <= precision <= 38 and scale <= precision):
            raise ValueError("a decimal has a precision from 1 to 38, and a scale no greater")
        return pa.decimal128(precision, scale)
    if nested := _NESTED.fullmatch(text.strip()):
        return _nested_type(nested[1].lower(), _split_arguments(nested[2]), depth + 1)
    try:
        return pa.type_for_alias(word)  # Arrow's own names, such as int16 and timestamp[ms]
    except ValueError:
        raise ValueError(_UNKNOWN) from None


def _nested_type(kind: str, arguments: list[str], depth: int) -> pa.DataType:
    if kind == "struct":
        fields = [(name.strip(), text) for name, _, text in (argument.partition(":") for argument in arguments)]
        if len({clean_name(name).lower() for name, _ in fields if name}) < len(fields):
            raise ValueError("each field of a struct needs a name of its own")
        return pa.struct([(clean_name(name), parse_type(text, depth)) for name, text in fields])
    types = [parse_type(argument, depth) for argument in arguments]
    if kind == "map" and len(types) == 2 and types[0] == pa.string():
        return pa.map_(*types)
    if kind != "map" and len(types) == 1:
        return pa.list_(types[0])
    raise ValueError(_UNKNOWN)


def _split_arguments(text: str) -> list[str]:
    """Split at the commas that are outside all brackets."""
    arguments, depth, start = [], 0, 0
    for position, character in enumerate(text):
        depth += (character in "<(") - (character in ">)")
        if character == "," and depth == 0:
            arguments.append(text[start:position])
            start = position + 1
    return [*arguments, text[start:]]


def type_name(data_type: pa.DataType) -> str:
    """Spell a type as a project file would."""
    if pa.types.is_decimal(data_type):
        return f"decimal({data_type.precision},{data_type.scale})"
    if pa.types.is_map(data_type):
        return f"map<{type_name(data_type.key_type)}, {type_name(data_type.item_type)}>"
    if pa.types.is_list(data_type):
        return f"list<{type_name(data_type.value_type)}>"
    if pa.types.is_struct(data_type):
        return f"struct<{', '.join(f'{field.name}: {type_name(field.type)}' for field in data_type)}>"
    return next((names[0] for kind, names in _SPELLINGS.items() if kind == data_type), str(data_type))


ColumnType = Annotated[Any, PlainValidator(parse_type, json_schema_input_type=str), PlainSerializer(type_name)]
