"""This module reads an event's `source`, which says where in its database's log the change stands, and when."""

import zlib
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Positions, as_mask
from lakewright.execution.hashing import hash_text

# A MySQL position is the number of the binlog's file, then this many bits for the place in it.
PLACE_BITS = 38

# The op of a Kafka tombstone that stands for a delete, and of one that does unless it follows that delete.
TOMBSTONE, POSSIBLE_TOMBSTONE = b"x", b"y"

SOURCE_FIELDS = ("lsn", "file", "pos", "ts_ms", "sequence", "txId", "server_id", "gtid", "scn", "name")

# This is all that orders a message. A number is zero if the message does not have it.
EVENT = np.dtype(
    [
        ("position", np.int64),  # PostgreSQL's `lsn`, or the place in MySQL's binlog
        ("last_commit", np.int64),  # the `lsn` of the commit before this transaction, which never falls
        ("time", np.int64),  # of the commit, in epoch milliseconds
        ("clock", np.int64),  # roughly orders the changes that have no position: Oracle's `scn`, or the time
        ("server", np.int64),  # where a change of MySQL was first made
        ("serial", np.int64),  # the number of its transaction among those of that server
        ("transaction", np.int64),
        ("connector", np.int64),  # a hash of its connector's name
        ("op", "S1"),
        ("is_binlog", np.bool_),
        ("is_malformed", np.bool_),  # it has a position that is no number
        ("changes_key", np.bool_),  # it puts a row under another key
    ],
    align=True,
)


def read_events(ops: np.ndarray, source: Mapping[str, pa.Array]) -> np.ndarray:
    """Return an `EVENT` for each op. `source` has the fields in JSON or in Avro's types, and may lack any."""
    events = np.zeros(len(ops), EVENT)
    texts = {name: values.cast(pa.string()) for name, values in source.items() if values.null_count < len(ops)}

    def numbers(name: str, digits_of: Callable[[pa.Array], pa.Array] = lambda some: some) -> Positions:
        return _integers(digits_of(texts[name])) if name in texts else np.zeros(len(ops), np.int64)

    events["op"], events["time"], events["position"] = ops, numbers("ts_ms"), numbers("lsn")
    events["last_commit"] = numbers("sequence", _first_item)
    events["transaction"] = _hashed(texts["txId"]) if "txId" in texts and "scn" in texts else numbers("txId")
    scn = numbers("scn", lambda some: pc.ascii_trim(some, '"'))
    events["clock"] = np.where(scn > 0, scn, events["time"])
    if "name" in texts:
        names = pc.dictionary_encode(texts["name"].fill_null(""))
        hashes = [zlib.crc32(name.strip('"').encode()) for name in names.dictionary.to_pylist()]
        events["connector"] = np.array(hashes)[names.indices.to_numpy()]
    has_position = as_mask(texts["lsn"].is_valid()) if "lsn" in texts else False
    if "file" in texts:
        files, places, is_binlog = numbers("file", _file_numbers), numbers("pos"), as_mask(texts["file"].is_valid())
        fits = (files < 2 ** (63 - PLACE_BITS)) & (places < 2**PLACE_BITS)
        events["position"] = np.where(is_binlog, np.where(fits, files << PLACE_BITS | places, 0), events["position"])
        events["server"], events["serial"] = numbers("server_id"), numbers("gtid", _serials)
        events["is_binlog"], has_position = is_binlog, has_position | is_binlog
    events["is_malformed"] = has_position & (events["position"] == 0) & (ops != b"r") & (ops != b"m")
    return events


def _integers(texts: pa.Array) -> Positions:
    """Return zero for anything but a count of up to 18 digits."""
    is_count = pc.and_(pc.ascii_is_decimal(texts), pc.less_equal(pc.binary_length(texts), 18))
    counts = pc.if_else(is_count, texts, None) if is_count.false_count else texts
    return np.asarray(counts.cast(pa.int64()).fill_null(0).to_numpy())


def _hashed(names: pa.Array) -> Positions:
    """Return a number for each name of one of Oracle's transactions, or zero for a null."""
    hashes = hash_text(pc.ascii_trim(names.fill_null(""), '"')) >> np.uint64(24)
    return np.asarray(hashes.astype(np.int64) * as_mask(names.is_valid()))


def _first_item(sequences: pa.Array) -> pa.Array:
    firsts = pc.list_element(pc.split_pattern(sequences, ",", max_splits=1), 0)
    return pc.ascii_trim(firsts, '"[\\')


def _file_numbers(names: pa.Array) -> pa.Array:
    distinct = pc.dictionary_encode(names)
    return pc.replace_substring_regex(pc.ascii_rtrim(distinct.dictionary, '"'), r"^.*\D", "").take(distinct.indices)


def _serials(texts: pa.Array) -> pa.Array:
    """Return the last part of each GTID, which is `<uuid>:7` in MySQL and `0-1-7` in MariaDB."""
    separator = ":" if ":" in texts.drop_null()[0].as_py() else "-"
    parts = pc.split_pattern(pc.ascii_rtrim(texts.fill_null(""), '"'), separator, max_splits=1, reverse=True)
    return parts.values.take(parts.offsets.to_numpy()[1:] - 1)
