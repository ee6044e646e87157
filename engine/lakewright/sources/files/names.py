"""A file's name tells whether it holds data, where it comes in the order, and how it is related to another file."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import PurePosixPath

from lakewright.sources.codecs.compression import compression_of

# What exporters, downloads, editors and file managers leave beside the data, or have not finished.
_JUNK_NAME = re.compile(
    r"_success|_(common_)?metadata|_(started|committed)_\w+|(eh)?thumbs\.db|desktop\.ini|icon\r|~\$.*|#.*#"
)
_JUNK_FOLDERS = frozenset({"_temporary", "__macosx", "_spark_metadata", "$recycle.bin", "@eadir"})
_JUNK_ENDINGS = (
    *("~", "_$folder$", ":zone.identifier", "._copying_"),
    *(".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".opdownload", ".download", ".inprogress"),
    *(".aria2", ".bak", ".orig", ".rej", ".swp", ".swo", ".lock", ".lnk", ".crc", ".md5", ".sha1", ".sha256"),
)
_DATE = re.compile(r"(?<!\d)(?:20\d\d[-_./]?[01]\d[-_./]?[0-3]\d|[0-3]?\d[-_.]?[0-3]?\d[-_.]?20\d\d(?!\d))")
_MONTH = (
    r"jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?"
)
_DAY_OR_MONTH = rf"(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?|{_MONTH}"
_SET_ASIDE = re.compile("archive|backup|done|processed|old$|error|failed|reject|export|initial|load|full|snapshot")
# These tell a producer's files apart, but need not sort in their order: random ids, and days and months by name.
_UNSORTED = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![a-z0-9])(?=[a-z]*\d+[a-z]+\d)[a-z0-9]{6,}"
    rf"|(?<![a-z])(?:{_DAY_OR_MONTH})(?![a-z])"
)
_STANDING_WORDS = frozenset({"latest", "current", "today", "newest"})
_COUNTER = re.compile(r"\d+|(?<![a-z0-9])[a-z](?![a-z0-9])")


def is_data(name: str) -> bool:
    *folders, last = name.lower().split("/")
    return not (last.endswith(_JUNK_ENDINGS) or _JUNK_NAME.fullmatch(last)) and _JUNK_FOLDERS.isdisjoint(folders)


def is_set_aside(name: str, named: Collection[str]) -> bool:
    """Tell whether the file is in a folder such as `done`, other than those that its pattern has `named`."""
    return any(_SET_ASIDE.match(folder.lower()) for folder in name.split("/")[:-1] if folder not in named)


@lru_cache(maxsize=2**16)
def unpacked_name(name: str) -> str:
    return name.rpartition(".")[0] if compression_of(name) else name


def natural_order(name: str) -> tuple[list[str | int], str]:
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", name))], name


@lru_cache(maxsize=2**16)
def series_of(name: str) -> str:
    """Return what the names of one producer's files have in common: all but their counters, dates and random ids."""
    return _COUNTER.sub("#", _UNSORTED.sub("#", unpacked_name(name).lower()))


def follows(name: str, earlier: str) -> bool:
    """Tell whether a producer of `earlier` would give a later file this name, as `3.csv` follows `1.csv`."""
    name, earlier = unpacked_name(name), unpacked_name(earlier)
    if name == earlier or series_of(name) != series_of(earlier):
        return False
    if natural_order(name) > natural_order(earlier) or dates_in(name) != dates_in(earlier):
        return True
    return _UNSORTED.findall(name.lower()) != _UNSORTED.findall(earlier.lower())


def dates_in(name: str) -> list[str]:
    return _DATE.findall(name)


@lru_cache(maxsize=2**16)
def words_of(name: str) -> tuple[str, ...]:
    """Split the name into its words and numbers, without its folder and its extensions."""
    return tuple(re.findall(r"[^\W_]+", PurePosixPath(unpacked_name(name)).stem.lower()))


def is_derived(name: str, other: str) -> bool:
    """Tell whether one name holds the other, as `1 (copy).csv`, `1.csv.gz` and `done/1.csv` hold `1.csv`."""
    shorter, longer = sorted((f" {' '.join(words_of(each))} " for each in (name, other)), key=len)
    return shorter in longer


def are_cousins(name: str, other: str) -> bool:
    """Tell whether the files have one name in folders side by side, as those of two producers may."""
    first, second = PurePosixPath(name), PurePosixPath(other)
    return first.name == second.name and len(first.parts) == len(second.parts)


def is_numbered(name: str) -> bool:
    return any(character.isdigit() for word in words_of(name) for character in word)


def is_serial(name: str) -> bool:
    """Tell whether the name is a number or has a long one, like `1.csv` and `part-001.csv` but not `slot1.csv`."""
    words = words_of(name)
    return all(map(str.isdigit, words)) or any(re.search(r"\d{3}", word) for word in words)


def months_in(name: str) -> set[str]:
    return {word[:3] for word in words_of(name) if re.fullmatch(_MONTH, word)}


def is_standing(name: str) -> bool:
    """Tell whether the name says that it always holds the newest rows, as `latest.csv` does."""
    return not (is_numbered(name) or _STANDING_WORDS.isdisjoint(words_of(name)))


def nearly_matches(name: str, pattern: str) -> bool:
    """Tell whether the pattern misses the name only by case, by its compression, or by two letters that are swapped."""
    name, pattern = unpacked_name(name.lower()), unpacked_name(pattern.lower())
    pairs = (at for at in range(len(pattern)) if len(pair := pattern[at : at + 2]) == 2 and pair.isalpha())
    swapped = (pattern[:at] + pattern[at + 1] + pattern[at] + pattern[at + 2 :] for at in pairs)
    return any(fnmatchcase(name, each) for each in (pattern, *swapped))
