"""Schema registries' producers wrap a message in ways that its format knows nothing of. This module undoes them.

Afterwards JSON is bare, and Avro is uncompressed and begins with its schema's id.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.kafka import RegistrySettings
from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.sources.codecs.avro.framing import GLUE, GLUE_HEAD_BYTES, GLUE_ZLIB, SchemaId, begins_with, heads
from lakewright.sources.codecs.messages import MAX_MESSAGE_BYTES, DecodedMessages, DecodeError, MessageDecoder, Messages

_Getter = Callable[[Any], bytes | None]

_MOST_UNPACKED_BYTES = 256 * 2**20
_FRAMED_FORMATS = (None, "json", "avro", "debezium")


def contents_of_records(config: SourceConfig) -> tuple[_Getter, _Getter]:
    """Return the functions that get a client's record's value, and its key."""
    value, key = methodcaller("value"), methodcaller("key")
    has_registry = config.kafka is not None and isinstance(config.kafka.schema_registry, RegistrySettings)
    if not (has_registry and config.format in ("avro", "debezium")):
        return value, key
    return partial(_with_schema_id, value, "__value_schema_id"), partial(_with_schema_id, key, "__key_schema_id")


def _with_schema_id(get: _Getter, header: str, record: Any) -> bytes | None:
    """Put the id that a header holds before the content, so that a quarantined copy has it too."""
    if (content := get(record)) is not None:
        for name, schema_id in record.headers() or ():
            if name == header and schema_id:
                return bytes(schema_id) + content
    return content


@dataclass(frozen=True, slots=True)
class GlueDecoder:
    """This takes Glue's framing off messages for another decoder. `is_json` judges a schema that Avro's may be."""

    decoder: MessageDecoder
    is_json: Callable[[SchemaId], bool] | None

    @classmethod
    def around(cls, decoder: MessageDecoder, config: SourceConfig) -> Self | MessageDecoder:
        if config.format not in _FRAMED_FORMATS:
            return decoder
        if config.format in (None, "json") or not (config.kafka and config.kafka.schema_registry):
            return cls(decoder, None)
        if config.kafka.schema_registry != "glue":
            return decoder  # its registry says what is wrong with a message of Glue's
        from lakewright.sources.codecs.avro.glue import GlueRegistry  # botocore is slow to import

        registry = GlueRegistry(config.kafka)
        return cls(decoder, lambda schema_id: config.format != "avro" and registry.data_format(schema_id) == "JSON")

    def __call__(self, messages: Messages) -> DecodedMessages:
        def key(index: int) -> bytes | None:
            return self._one(messages.key(index))

        tombstones = {index: self._one(raw) or raw for index, raw in messages.lone_tombstones.items()}
        return self.decoder(replace(messages, values=self._all(messages.values), key=key, lone_tombstones=tombstones))

    def _one(self, raw: bytes | None) -> bytes | None:
        return self._all(pa.array([raw], pa.large_binary()))[0].as_py() if raw and raw[0] == GLUE[0] else raw

    def _all(self, values: pa.Array) -> pa.Array:
        if not pc.starts_with(values, GLUE[:1]).true_count:
            return values
        if (is_packed := begins_with(values, GLUE_ZLIB, GLUE_HEAD_BYTES)).any():
            values = pc.replace_with_mask(values, pa.array(is_packed), _unpacked(values.filter(is_packed).to_pylist()))
        bodies = pc.binary_replace_slice(values, 0, GLUE_HEAD_BYTES, b"")
        bare = begins_with(values, GLUE, GLUE_HEAD_BYTES)
        if self.is_json:
            bare = bare & begins_with(bodies, b"{", 1)
            named = heads(values.filter(bare))
            of_json = [head for head in named.unique().to_pylist() if self._is_json(head)]
            bare[bare] = np.asarray(pc.is_in(named, pa.array(of_json, named.type)))
        return pc.if_else(bare, bodies, values)

    def _is_json(self, head: bytes) -> bool:
        with suppress(DecodeError):  # the reader of Avro will say so
            return bool(self.is_json and self.is_json(SchemaId.parse(head)))
        return False


def _unpacked(messages: Sequence[bytes]) -> pa.Array:
    """One that is damaged stays as it is, and one that is too large is cut past the limit. Both are then refused."""
    unpacked, total = [], 0
    for raw in messages:
        with suppress(zlib.error):
            body = (stream := zlib.decompressobj()).decompress(raw[GLUE_HEAD_BYTES:], MAX_MESSAGE_BYTES + 1)
            if stream.eof or len(body) > MAX_MESSAGE_BYTES:
                raw = GLUE + raw[len(GLUE) : GLUE_HEAD_BYTES] + body
        unpacked.append(raw)
        if (total := total + len(raw)) > _MOST_UNPACKED_BYTES:
            limit = _MOST_UNPACKED_BYTES // 2**20
            raise DataError(f"{len(unpacked):,} messages unpack to over {limit} MiB. Set `max_batch_rows` below that.")
    return pa.array(unpacked, pa.large_binary())
