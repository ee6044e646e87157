"""Alerts and the report show sizes, errors and outside text in these forms."""

from pydantic import ByteSize

from lakewright.errors import LakewrightError
from lakewright.text import printable

_MAX_LINE_LENGTH = 1000


def format_size(byte_count: float) -> str:
    return ByteSize(int(byte_count)).human_readable(separator=" ")


def one_line(text: str) -> str:
    """Fold, escape and shorten text, so that no error or name can pose as another line of a message."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}…"


def cause_of(error: BaseException) -> str:
    """Describe an error in one line. Only our own messages are known to hold no secret, so no other is quoted."""
    return one_line(str(error)) if isinstance(error, LakewrightError) else f"{type(error).__name__} was raised."
