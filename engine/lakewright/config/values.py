"""Names, durations, cron lines and time zones are checked here. No message quotes a value, which may be a secret."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, TypeVar, cast
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field

from lakewright.errors import ConfigError

_Item = TypeVar("_Item")

_NAME = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,126}[A-Za-z0-9_])?")
_NOT_A_NAME = "a name is up to 128 letters, digits and underscores, with dots or hyphens between them"
DURATION = re.compile(r"(?:\s*\d{1,5}\s*[smhdw])+\s*")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_CRON_WORDS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


def identifier(name: str) -> str:
    """Turn a name's dots and hyphens into underscores, for Dagster. No two names of a kind share the result."""
    return re.sub(r"[.-]", "_", name)


def one_or_many(value: object) -> object:
    return (value,) if isinstance(value, str) else value


def require(is_valid: Callable[[Any], object], problem: str) -> AfterValidator:
    """Make a validator that refuses a value, with this `problem`, unless it is valid."""

    def validate(value: object) -> object:
        if not is_valid(value):
            raise ValueError(problem)
        return value

    return AfterValidator(validate)


def is_address(url: str, *schemes: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _duration(value: object) -> object:
    if isinstance(value, timedelta) and value > timedelta(0):
        return value
    if not isinstance(value, str) or not DURATION.fullmatch(value):
        raise ValueError("a duration is a whole number with a unit (s, m, h, d or w), such as 4h or 1h30m")
    seconds = sum(int(count) * _SECONDS[unit] for count, unit in re.findall(r"(\d+)\s*(\w)", value))
    if not 0 < seconds <= 36_500 * _SECONDS["d"]:
        raise ValueError("a duration is longer than zero, and 100 years at most")
    return timedelta(seconds=seconds)


def parse_duration(name: str, text: str | None) -> timedelta | None:
    """Parse the duration of the option `name`, which is given outside the project file."""
    try:
        return None if text is None else cast(timedelta, _duration(text))
    except ValueError as error:
        raise ConfigError(f"{name}: {error}.") from None


def why_not_minutes(value: object) -> str | None:
    """Object to a duration such as `3m` where data goes after it, since it may have been meant as months."""
    if not (isinstance(value, str) and re.fullmatch(r"\s*[1-5]?\d\s*m\s*", value)):
        return None
    return "`m` is minutes, and data would go that soon; write 90d for three months, or 180s for three minutes"


def _cron(line: str) -> str:
    fields = _CRON_WORDS.get(line, line).split()
    try:
        if len(fields) != 5:
            raise CronSimError("Wrong number of fields")
        next(CronSim(" ".join(fields), datetime(2026, 1, 1, tzinfo=UTC)))
    except (CronSimError, StopIteration) as error:
        cause = str(error).lower() or "it never fires"
        raise ValueError(f"not a cron line ({cause}); give minute, hour, day, month and weekday: '0 2 * * *'") from None
    return " ".join(fields)


def _time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("not a time zone; use an IANA name, such as UTC or Europe/Paris") from None
    return name


OneOrMany = Annotated[tuple[_Item, ...], BeforeValidator(one_or_many)]
OneOrMore = Annotated[OneOrMany[_Item], Field(min_length=1)]
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, require(_NAME.fullmatch, _NOT_A_NAME)]
Duration = Annotated[timedelta, BeforeValidator(_duration)]
Cron = Annotated[str, AfterValidator(_cron)]
TimeZone = Annotated[str, AfterValidator(_time_zone)]
