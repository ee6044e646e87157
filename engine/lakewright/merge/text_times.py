"""This module refuses to compare times that are kept as text, unless they are spelt so that text sorts as time does."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.merge.precedence import first_rows

_DAY = r"(0?[1-9]|[12]\d|3[01])"
_MONTH = r"(0?[1-9]|1[0-2])"
_MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WEEKDAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"

# These sort as text, if all are spelt alike.
_YEAR_FIRST = (rf"\d{{4}}[-/.]{_MONTH}[-/.]{_DAY}(\D|$)", r"\d{4}-\d\d-\d\d", r"\d{8}[T ]\d\d")
_NEVER_SORTED = (
    rf"{_WEEKDAY}{_DAY}[-/.]{_DAY}[-/.]\d{{4}}(\D|$)",
    rf"{_WEEKDAY}{_DAY}[-/]{_DAY}[-/]\d\d([T ,]|$)",
    rf"{_DAY}\.{_DAY}\.\d\d[T ,]+\d\d?:\d\d",  # with no clock, 1.2.10 is a version
    rf"{_WEEKDAY}{_DAY}(st|nd|rd|th|\.)?[-/ ]{_MONTH_NAME}[-/., ]+\d\d",
    rf"{_WEEKDAY}{_MONTH_NAME}[-/. ]+{_DAY}(st|nd|rd|th)?[-/, ]+\d\d",
    rf"\d{{4}}[-/. ]{_MONTH_NAME}[-/. ]\d",
    rf"\d\d{_MONTH_NAME}\d{{4}}[: ]\d\d?:",
    r".*\d[:.]\d\d([.,]\d+)? ?[ap]\.?m\b",
)
_OFFSET = r"(?s)^(?:.*(?::\d\d|[T ]\d{2,6})(?:[.,]\d+)? ?(?:UTC|GMT)?([+-][\d:]+)(?:[ \[].*)?|.*)$"


def refuse_unsortable_times(texts: pa.Array, keys: Positions, key_count: int, record_keys: pa.Array, name: str) -> None:
    """Each version is set against the first of its key."""
    firsts = first_rows(np.flatnonzero(as_mask(texts.is_valid())), keys, key_count)[keys]
    first_texts = texts.take(pa.array(firsts, mask=firsts == len(keys)))
    rows = np.flatnonzero(as_mask(pc.not_equal(texts, first_texts).fill_null(False)))
    earlier, later = first_texts.take(rows), texts.take(rows)

    def either_is(patterns: tuple[str, ...]) -> Mask:
        pattern = rf"(?i)^\s*({'|'.join(patterns)})"
        return as_mask(pc.or_(*(pc.match_substring_regex(side, pattern) for side in (earlier, later))))

    unlike = as_mask(pc.not_equal(_spellings(earlier), _spellings(later)))
    if len(found := np.flatnonzero(either_is(_NEVER_SORTED) | (unlike & either_is(_YEAR_FIRST)))):
        pair = found[0]
        raise DataError(
            f"Ordering column {name!r} is text, and for one key holds times which do not sort as text. "
            "Nothing was written: spell all alike, year first and on a 24-hour clock, or migrate the table with a "
            "timestamp there.",
            values=f"key {record_keys[rows[pair]].as_py()!r}: {earlier[pair].as_py()!r} and {later[pair].as_py()!r}",
        )


def _spellings(texts: pa.Array) -> pa.Array:
    """All digits become zeros, but for those of an offset, which must be the same."""
    offsets = pc.replace_substring_regex(texts, _OFFSET, r"\1")
    return pc.binary_join_element_wise(pc.replace_substring_regex(texts, r"\d", "0"), offsets, "")
