"""Alerts and the report show sizes, errors and outside text in these forms."""

from pydantic import ByteSize

from lakewright.errors import safe_message
from lakewright.text import printable

_MAX_LINE_LENGTH = 1000


def format_size(byte_count: float) -> str:
    return ByteSize(int(byte_count)).human_readable(separator=" ")


def one_line(text: str) -> str:
    """Fold, escape and shorten text, so that no error or name can pose as another line of a message."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}…"


def cause_of(error: BaseException) -> str:
    return one_line(safe_message(error))
