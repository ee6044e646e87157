"""One rule makes a name that Hudi can store from the name that a source or a setting gives a column."""

import re
import unicodedata
import zlib
from collections.abc import Container

# Unicode counts these as punctuation, but they tell columns apart as a currency's sign does.
_SYMBOLS = "%‰#&@*§!"


def clean_name(name: str) -> str:
    """Join the name's words with underscores, in ASCII and with no digit first: `2. Größe` gives `_2_Grosse`."""
    if not name or (name.isascii() and name.isidentifier()):
        return name
    words = [_in_ascii(token) for token in _tokens(name) if not _is_symbol(token[0])]
    cleaned = "_".join(filter(None, words)) or _symbol_names(name) or _checksum(name)
    return f"_{cleaned}" if cleaned[0].isdigit() else cleaned


def spelling(name: str) -> str:
    """Return what two names of one column have in common: all but their letter case, spaces and punctuation."""
    return "_".join(_tokens(name)).lower() or name


def distinct_name(name: str, taken: Container[str]) -> str:
    """Return the clean name, with a suffix if that is `taken`, which holds names in lower case."""
    cleaned = clean_name(name)
    choices = [cleaned, f"{cleaned}_{_symbol_names(name) or _checksum(name)}"]
    while choices[-1].lower() in taken:
        choices.append(f"{choices[-1]}_{_checksum(name)}")
    return next(choice for choice in choices if choice.lower() not in taken)


def _tokens(name: str) -> list[str]:
    """Split a name into its words and its symbols. Some scripts write vowels as marks, which belong to their word."""

    def spaced(found: re.Match[str]) -> str:
        if unicodedata.category(found[0]).startswith("M"):
            return found[0]
        return f" {found[0]} " if _is_symbol(found[0]) else " "

    return re.sub(r"\W", spaced, unicodedata.normalize("NFC", name)).split()


def _is_symbol(character: str) -> bool:
    return character in _SYMBOLS or unicodedata.category(character).startswith("S")


def _in_ascii(word: str) -> str:
    if word.isascii():
        return word
    from anyascii import anyascii  # Most projects never need it.

    return re.sub(r"\W", "", anyascii(word))


def _symbol_names(name: str) -> str:
    names = (unicodedata.name(character, "").removesuffix(" SIGN") for character in name if _is_symbol(character))
    return "_".join(re.findall(r"\w+", " ".join(names))).lower()


def _checksum(name: str) -> str:
    return f"{zlib.crc32(spelling(name).encode(errors='surrogatepass')):08x}"[:4]
