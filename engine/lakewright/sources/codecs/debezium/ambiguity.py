"""A column of schemaless messages may look like Debezium's spelling of a decimal, bytes, a date or a time.

Stored as they were sent they would be nonsense. Nothing proves the other reading either, so the user must say.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.sources.codecs.json_text import all_match

_BASE64 = r'^"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"$'
# Any four letters are base64. Words and codes have no padding, and keep to one case after their first letter.
_NO_WORD = r'="$|^"(.[A-Z][a-z].|.[a-z][A-Z].|..[A-Z][a-z]|..[a-z][A-Z]|.[A-Z].[a-z]|.[a-z].[A-Z]|[a-z][A-Z]..)"$'
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_OF_DAYS = frozenset({"date", "day", "birthday", "birthdate", "dob", "on"})
_OF_TIMES = _OF_DAYS | {"at", "time", "datetime", "timestamp", "created", "updated", "modified", "deleted"}
# Each reading: its type, the words of a name that suggest it, and its ticks in a second.
_READINGS = (("date", _OF_DAYS, 1 / 86_400), *(("timestamp", _OF_TIMES, ticks) for ticks in (1e3, 1e6, 1e9)))
_SECONDS = (631_152_000, 4_102_444_800)  # the years 1990 to 2100


def ambiguity(name: str, texts: pa.Array) -> str | None:
    """Say why a column that has no type yet must be given one. `texts` are its values in JSON."""
    texts = texts.drop_null()
    if not len(texts):
        return None
    if all_match(texts, _BASE64) and pc.match_substring_regex(texts, _NO_WORD).true_count:
        return _reason(name, "what looks like base64", "decimal(p,s) with the database's scale, or binary", "string")
    words = set(map(str.lower, _WORDS.findall(name)))
    for kind, telling, per_second in _READINGS:
        if words & telling and all_match(texts, r"^-?\d+$"):
            seconds = texts.cast(pa.float64()).to_numpy() / per_second
            recent = (seconds > _SECONDS[0]) & (seconds < _SECONDS[1])
            if recent.mean() > 0.1:  # the others may be older, or stand for "never"
                return _reason(name, f"numbers that look like a {kind}", kind, "int64")
    return None


def _reason(name: str, content: str, meant: str, plain: str) -> str:
    return (
        f"column {name!r} holds {content}, and its messages have no schema to tell what that means. "
        f"Declare it under `columns`: as {meant} if it is one in the database, or else as {plain}."
    )
