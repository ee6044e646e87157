"""This module reads bytes that Debezium has spelt as text, in a message that does not say how."""

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import ConfigError
from lakewright.sources.codecs import json_text
from lakewright.sources.codecs.json_text import all_match

SAY_THE_ENCODING = "Give the source `binary_encoding: hex` or `base64`, as the connector's binary.handling.mode says."

_HEX = r"^([0-9a-f]{2})+$|^([0-9A-F]{2}){4,}$"


def to_bytes(texts: pa.Array, encoding: str | None) -> pa.Array:
    """Decode the text that Debezium made of bytes. Hex digits can be base64 too, so they must be declared."""
    if encoding is None and len(present := texts.filter(pc.not_equal(texts, ""))) and all_match(present, _HEX):
        raise ConfigError(f"its bytes may be spelt in hex or in base64. {SAY_THE_ENCODING}")
    if encoding == "hex":
        return json_text.evaluate(texts, "unhex(j)")[0]
    return json_text.evaluate(texts, "from_base64(translate(j, '-_', '+/'))" if encoding else "from_base64(j)")[0]
