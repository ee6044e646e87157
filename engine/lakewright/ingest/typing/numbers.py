"""Each value of a column may read as a number, while the way in which they are spelt shows that the column is none."""

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.ingest.typing.parsing import THOUSANDS, ColumnParser

# With more different values than this, a column holds measures or serial numbers, and no versions or codes.
_MOST_REMEMBERED = 10_000
_FLOAT_DIGITS = 15


class NumberSpellings:
    """This watches the different values of a column of CSV. JSON itself says what is a number."""

    def __init__(self, parser: ColumnParser, is_key: bool) -> None:
        self._parser, self._is_key = parser, is_key
        self._remembered = pa.array([], pa.string())
        self._has_codes = self._has_fractions = False
        self._has_thousands = self._ends_in_zero = self._has_whole_numbers = False
        self._may_be_grouped = parser.may_group_thousands

    def observe(self, written: pa.Array, present: pa.Array, kind: pa.DataType) -> None:
        """Take different values that all fit `kind`, as they were `written` and without their spaces."""
        if not self._parser.delimiter:
            return
        if self._may_be_grouped:
            self._look_for_thousands(present)
        if not (pa.types.is_integer(kind) or self._has_fractions):
            self._has_fractions = _any(present, r"[.,]|[eE][-+]")
            self._has_codes = self._has_codes or _any(present, r"\d[eE]\d")
        if len(self._remembered) <= _MOST_REMEMBERED:
            texts = (written if self._is_key else present).cast(pa.string())
            self._remembered = pc.unique(pa.concat_arrays([self._remembered, texts]))

    def _look_for_thousands(self, present: pa.Array) -> None:
        is_thousands = pc.match_substring_regex(present[:16], THOUSANDS)
        if pc.or_(is_thousands, pc.match_substring_regex(present[:16], r"^-?\d{1,3}$")).false_count == 0:
            is_thousands = pc.match_substring_regex(present, THOUSANDS)
            small = pc.match_substring_regex(present, r"^-?\d{1,3}$").true_count
            self._may_be_grouped = is_thousands.true_count + small == len(present)
            self._has_thousands = self._has_thousands or bool(is_thousands.true_count)
            self._has_whole_numbers = self._has_whole_numbers or bool(small)
            self._ends_in_zero = self._ends_in_zero or _any(present.filter(is_thousands), "0$")
        else:
            self._may_be_grouped = False

    @property
    def have_two_readings(self) -> bool:
        """Files with semicolons come from where points part thousands. Elsewhere, `12` beside `2.500` is the sign."""
        is_likely = self._parser.delimiter == ";" or (self._has_whole_numbers and self._ends_in_zero)
        return self._may_be_grouped and self._has_thousands and is_likely

    @property
    def need_text(self) -> bool:
        """`1e3` is a number only beside fractions."""
        return self.have_two_readings or (self._has_codes and not self._has_fractions) or self._collide()

    def _collide(self) -> bool:
        """Beside `4.99`, `5` and `5.00` are one price."""
        texts = self._remembered
        if _any(texts, r"[.,]\d*[1-9]"):
            texts = texts.filter(pc.match_substring_regex(texts, "[.,eE]"))
        return collide(texts, self._parser)


def collide(different: pa.Array, parser: ColumnParser) -> bool:
    """Tell whether two of these different numbers in text, such as `3.1` and `3.10`, have one value."""
    texts = pc.replace_substring(parser.ungrouped(pc.utf8_trim_whitespace(different)), ",", ".")
    numbers = texts.cast(pa.float64())
    # A zero is often spelt apart from the rest of its column, and a float cannot tell long numbers apart.
    counts = pc.and_(pc.greater(pc.abs(numbers), 0), pc.less_equal(pc.binary_length(texts), _FLOAT_DIGITS))
    return bool(len(pc.unique(numbers.filter(counts))) < counts.true_count)


def _any(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(texts, pattern).true_count)
