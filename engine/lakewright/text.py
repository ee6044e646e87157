"""Text for people is escaped here, so that users' text cannot act on a terminal or forge a line."""

import logging
import re
from datetime import timedelta

# Control characters, those that reorder text, and the surrogates that stand for undecodable bytes of a file name.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_TIME_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


def printable(text: str) -> str:
    """Replace each control character, line breaks too, with its backslash escape. Doing it twice changes nothing."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def get_logger(name: str) -> logging.Logger:
    """Return a logger whose every message is one printable line, whatever names and keys it quotes."""
    logger = logging.getLogger(name)
    logger.addFilter(_escape_record)
    return logger


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


def counted(number: int, noun: str) -> str:
    """Put a number before its noun, as in `1 row` and `1,200 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_duration(duration: timedelta | float) -> str:
    """Write a duration, or a number of seconds, in its two largest units: `3h 20m`."""
    left = max(0, int(duration.total_seconds() if isinstance(duration, timedelta) else duration))
    parts: list[tuple[int, str]] = []
    for unit, seconds in _TIME_UNITS:
        count, left = divmod(left, seconds)
        if count or parts:
            parts.append((count, unit))
    return " ".join(f"{count}{unit}" for count, unit in parts[:2] if count) or "0s"
