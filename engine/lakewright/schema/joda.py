"""This builds the folders of Hudi's timestamp key generator, whose patterns are Joda-Time's, such as `yyyy/MM/dd`."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.config.conventions import TimeFolders

_TOKEN = re.compile(r"'(?P<quoted>(?:[^']|'')*)'|(?P<letters>([A-Za-z])\3*)|(?P<other>.)", re.DOTALL)
_WALL_CLOCK = pa.timestamp("ms")
# These are the years 1 and 9999, with room for zones and the Julian calendar.
_FIRST_MILLI, _LAST_MILLI = -62_136_000_000_000, 253_402_400_000_000
# Arrow knows no summer time after 2037.
_LAST_KNOWN_TO_ARROW, _LAST_KNOWN_TO_PYTHON = 2_114_380_800_000, 253_402_000_000_000
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905

_NUMBERS: dict[str, Callable[[pa.Array], pa.Array]] = {
    "y": pc.year,
    "Y": pc.year,
    "x": pc.iso_year,
    "M": pc.month,
    "w": pc.iso_week,
    "D": pc.day_of_year,
    "d": pc.day,
    "H": pc.hour,
    "h": lambda times: pa.array((pc.hour(times).to_numpy() + 11) % 12 + 1),
    "m": pc.minute,
    "s": pc.second,
}
_GROUP_NAMES = {"M": "month", "d": "day", "H": "hour", "h": "half", "m": "minute", "s": "second"}
_DEFAULT_PARTS = {"year": "1970", "month": "01", "day": "01", "hour": "00", "minute": "00", "second": "00"}


def time_folders(values: pa.Array, rule: TimeFolders) -> pa.DictionaryArray:
    """Return each value's folder. Raise ValueError for an unknown pattern, or for a value that is no time."""
    letters = {token[0] for token, is_text in _tokens(rule.pattern) if not is_text}
    unit = next((unit for unit, own in [("second", "s"), ("minute", "m"), ("hour", "Hh")] if letters & set(own)), "day")
    times = pc.dictionary_encode(pc.floor_temporal(_wall_clock(values, rule), unit=unit))
    parts = [token if is_text else _format_token(times.dictionary, token) for token, is_text in _tokens(rule.pattern)]
    texts = pc.binary_join_element_wise(pa.repeat("", len(times.dictionary)), *parts, "")
    return pa.DictionaryArray.from_arrays(times.indices, texts)


def _tokens(pattern: str) -> Iterator[tuple[str, bool]]:
    """Yield each piece of a pattern, and whether it is literal text."""
    for match in _TOKEN.finditer(pattern):
        if match["letters"]:
            yield match["letters"], False
        else:
            yield match["other"] or match["quoted"].replace("''", "'") or "'", True


def _format_token(times: pa.Array, token: str) -> pa.Array:
    if token.startswith("MMM"):
        return pa.array(["", *(name[:3] if token == "MMM" else name for name in _MONTHS)]).take(pc.month(times))
    if token[0] not in _NUMBERS:
        raise ValueError(f"we do not know the letter {token[0]} of an output pattern")
    text = pc.utf8_lpad(_NUMBERS[token[0]](times).cast(pa.string()), len(token), "0")
    return pc.utf8_slice_codeunits(text, -2) if token in ("yy", "YY", "xx") else text


def _wall_clock(values: pa.Array, rule: TimeFolders) -> pa.Array:
    """Return the values as local times in the rule's zone. Hudi takes a null for the first moment of 1970."""
    if rule.tick_ns:
        return _in_zone(_millis(values, rule.tick_ns).fill_null(0), rule.zone)
    times = _in_zone(pa.repeat(0, len(values)), rule.zone or rule.input_zone)
    unparsed = values.is_valid()
    for pattern in rule.input_patterns:
        parts = pc.extract_regex(values.filter(unparsed), _input_regex(pattern))
        fits = pc.replace_with_mask(unparsed, unparsed, parts.is_valid())
        times = pc.replace_with_mask(times, fits, _parse_parts(parts.drop_null(), rule))
        unparsed = pc.and_not(unparsed, fits)
    if unparsed.true_count:
        raise ValueError(f"a value is not spelt as {' or '.join(rule.input_patterns)}")
    return times


def _millis(values: pa.Array, tick_ns: int) -> pa.Array:
    ticks = (values.cast(pa.int32()) if types.is_date(values.type) else values).cast(pa.int64(), safe=False)
    millis = pc.multiply_checked(ticks, tick_ns // 10**6) if tick_ns >= 10**6 else pc.divide(ticks, 10**6 // tick_ns)
    # Arrow's years wrap around, so a number in the wrong unit could get any folder.
    if pc.or_(pc.less(millis, _FIRST_MILLI), pc.greater(millis, _LAST_MILLI)).true_count:
        raise ValueError("a value is no time in the years 1 to 9999")
    return millis


def _in_zone(millis: pa.Array, zone: str) -> pa.Array:
    times = pc.local_timestamp(millis.cast(pa.timestamp("ms", name := _zone_name(zone))))
    is_late = pc.greater(millis, _LAST_KNOWN_TO_ARROW)
    if "/" not in name or not is_late.true_count:
        return times
    late = millis.filter(is_late)
    offsets = _late_offsets(late, lambda seconds: datetime.fromtimestamp(seconds, ZoneInfo(name)))
    return pc.replace_with_mask(times, is_late, pc.add(late, offsets).cast(_WALL_CLOCK))


def _from_zone(written: pa.Array, zone: str) -> pa.Array:
    """Return the milliseconds since 1970 of local times. Of a time that comes twice, it is the first."""
    name, local = _zone_name(zone), written.cast(pa.int64())
    is_late = pc.and_(pc.greater(local, _LAST_KNOWN_TO_ARROW), "/" in name)
    millis = pc.assume_timezone(written, name, ambiguous="earliest").cast(pa.int64())
    if not is_late.true_count:
        return millis
    late = local.filter(is_late)
    offsets = _late_offsets(late, lambda seconds: datetime.fromtimestamp(seconds, UTC).replace(tzinfo=ZoneInfo(name)))
    return pc.replace_with_mask(millis, is_late, pc.subtract(late, offsets))


def _late_offsets(millis: pa.Array, zoned: Callable[[int], datetime]) -> pa.Array:
    """Ask Python for the zone's offsets in milliseconds, once for each quarter of an hour."""
    quarters = pc.dictionary_encode(pc.divide(pc.min_element_wise(millis, _LAST_KNOWN_TO_PYTHON), 900_000))
    offsets = [zoned(900 * each).utcoffset() for each in quarters.dictionary.tolist()]
    return pa.array(offsets, pa.duration("ms")).cast(pa.int64()).take(quarters.indices)


def _zone_name(zone: str) -> str:
    """Java's `GMT+8:00` is Arrow's `+08:00`."""
    if match := re.fullmatch(r"GMT([-+])(\d\d?):?(\d\d)?", zone):
        return f"{match[1]}{match[2]:0>2}:{match[3] or '00'}"
    return zone or "UTC"


def _input_regex(pattern: str) -> str:
    tokens, parts = list(_tokens(pattern)), []
    for (token, is_text), (_, precedes_text) in zip(tokens, [*tokens[1:], ("", True)], strict=True):
        if is_text:
            parts.append(re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", token))
        elif token[0] == "S":
            parts.append(rf"\d{{1,{len(token)}}}")
        elif token in ("Z", "ZZ"):
            parts.append(r"(?P<offset>Z|[-+]\d\d(?::?\d\d)?)")
        elif token[0] in "yY" and len(token) == 4:
            parts.append(r"(?P<year>\d{4})")
        elif token[0] in _GROUP_NAMES and len(token) <= 2:
            parts.append(rf"(?P<{_GROUP_NAMES[token[0]]}>\d\d{'?' * precedes_text})")
        else:
            raise ValueError(f"we do not know {token} in an input pattern")
    return f"(?i)^{''.join(parts)}$"


def _parse_parts(parts: pa.StructArray, rule: TimeFolders) -> pa.Array:
    given = {name: pc.utf8_lpad(text, 2, "0") for name, text in zip(parts.type.names, parts.flatten(), strict=True)}
    if "half" in given:  # With no AM or PM, Joda-Time takes the hour for the morning.
        given["hour"] = pc.replace_substring(given["half"], "12", "00")
    year, month, day, hour, minute, second = (given.get(name, default) for name, default in _DEFAULT_PARTS.items())
    pieces = (pa.repeat("", len(parts)), year, "-", month, "-", day, "T", hour, ":", minute, ":", second)
    zone = rule.zone or rule.input_zone
    if zone and "offset" in given:
        offsets = pc.replace_substring_regex(given["offset"], "(?i)0Z", "Z")
        instants = pc.binary_join_element_wise(*pieces, offsets, "").cast(pa.timestamp("ms", "UTC"))
        return _in_zone(instants.cast(pa.int64()), zone)
    written = pc.binary_join_element_wise(*pieces, "").cast(_WALL_CLOCK)
    if zone == rule.input_zone:
        return written
    return _in_zone(_from_zone(written, rule.input_zone), zone)
