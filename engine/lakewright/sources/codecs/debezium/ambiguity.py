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
_OF_DAYS = frozenset({"date", "day", "birthday", "birthdate", "dob", "on", "born", "due", "deadline", "since", "until"})
_OF_DAYS |= {"expires", "expiry", "expiration"}
_OF_TIMES = _OF_DAYS | {"at", "time", "datetime", "timestamp", "created", "updated", "modified", "deleted"}
# A name that ends in one of these words is that of a plain number.
_OF_NUMBERS = re.compile(
    r"(id|key|ref|no|nr|num|number|code|zip|sku|n|count|qty|quantity|stock|amount|value|price|cost|total|sum|balance"
    r"|cent|salary|income|revenue|fee|score|point|rank|size|byte|length|weight|view|seq|version|port|pos|lsn)s?"
)
# Under a name that ends in one of these words, base64 is a decimal unless it reads as a word or as digits.
_OF_MONEY = frozenset({"amount", "price", "cost", "total", "balance", "salary", "revenue", "fee", "tax", "discount"})
_PLAIN = r'^"([A-Z]?[a-z]*|\d+)"$'
# Each reading: its type, the words of a name that suggest it, and its ticks in a second.
_READINGS = (("date", _OF_DAYS, 1 / 86_400), *(("timestamp", _OF_TIMES, ticks) for ticks in (1e3, 1e6, 1e9)))
_SECONDS = (631_152_000, 4_102_444_800)  # the years 1990 to 2100
_NEAR_SECONDS = (946_684_800, 2_524_608_000)  # the years 2000 to 2050


def ambiguity(name: str, texts: pa.Array) -> str | None:
    """Say why a column that has no type yet must be given one. `texts` are its values in JSON."""
    texts = texts.drop_null()
    if not len(texts) or name.startswith("__"):  # what flattening adds from the envelope is plain
        return None
    words = list(map(str.lower, _WORDS.findall(name)))
    is_money = not _OF_MONEY.isdisjoint(words[-1:]) and not all_match(texts, _PLAIN)
    if all_match(texts, _BASE64) and (is_money or pc.match_substring_regex(texts, _NO_WORD).true_count):
        return _reason(name, "what looks like base64", "decimal(p,s) with the database's scale, or binary", "string")
    if not all_match(texts, r"^-?\d+$"):
        return None
    numbers = texts.cast(pa.float64()).to_numpy()
    is_count = bool(words and _OF_NUMBERS.fullmatch(words[-1]))
    for kind, telling, per_second in _READINGS:
        is_told = not telling.isdisjoint(words)
        first, last = _SECONDS if is_told else _NEAR_SECONDS
        share = ((numbers > first * per_second) & (numbers < last * per_second)).mean()
        # The others may be older, or stand for "never".
        if share > (0.1 if is_told else 1 if is_count else 0.8):
            return _reason(name, f"numbers that look like a {kind}", kind, "int64")
    return None


def is_unscaled(texts: pa.Array) -> bool:
    """Tell whether a decimal's values in JSON are base64, which says nothing of where the point is."""
    present = texts.drop_null()
    return bool(len(present)) and all_match(present, _BASE64) and not all_match(present, r'^"\d+"$')


def _reason(name: str, content: str, meant: str, plain: str) -> str:
    return (
        f"column {name!r} holds {content}, and its messages have no schema to tell what that means. "
        f"Declare it under `columns`: as {meant} if it is one in the database, or else as {plain}."
    )
