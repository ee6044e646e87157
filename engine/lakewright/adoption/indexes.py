"""A table's index is an option of its job, so it must be inferred from the traces that it leaves."""

import json
import math
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lakewright.adoption import hudi
from lakewright.config.table import TableContract
from lakewright.format.dialects import DIALECTS
from lakewright.format.file_names import bucket_of
from lakewright.format.merge_settings import names_in
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write.buckets import key_hashes

_MAX_COLUMNS_COMBINED = 8


def is_global(index: str) -> bool:
    return index.upper().startswith("GLOBAL") or index.upper() in ("RECORD_INDEX", "FLINK_STATE", "HBASE")


def index_type(snapshot: Snapshot, options: hudi.Options) -> str:
    """Tell the index by the file ids, the job's option or the metadata table, or else return empty text."""
    slices, values = snapshot.latest_slices, snapshot.properties.values
    # Only one random id in 170,000 begins as a bucket's does.
    if slices and all(each.file_id.startswith("000") and each.file_id[:8].isdigit() for each in slices):
        return "BUCKET"
    if stated := options.get(hudi.INDEX):
        return stated.upper()
    if "record_index" not in (partitions := names_in(values, "hoodie.table.metadata.partitions")):
        return "BLOOM" if "bloom_filters" in partitions else ""
    with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
        definitions = json.loads(snapshot.storage.get(values["hoodie.table.index.defs.path"]))["indexDefinitions"]
        if definitions["record_index"]["indexOptions"]["isPartitioned"] == "true":
            return "RECORD_LEVEL_INDEX"
    return "RECORD_INDEX"


class Hashing(NamedTuple):
    bucket_columns: tuple[str, ...]
    buckets_hash_name: bool


class BucketInference:
    """This infers the number of buckets, and what is hashed, from the keys in each bucket.

    A key's hash less its bucket's number is a multiple of the number of buckets, so a few keys give that number away.
    """

    def __init__(self, contract: TableContract, options: hudi.Options) -> None:
        key, stated = contract.key, names_in(options, hudi.BUCKET_COLUMNS)
        sizes = range(len(key), 0, -1) if len(key) <= _MAX_COLUMNS_COMBINED else [len(key)]
        subsets = [each for size in sizes for each in combinations(key, size)]
        subsets = [tuple(name for name in key if name in stated)] if set(stated) & set(key) else subsets
        likely = DIALECTS[contract.version].buckets_hash_key_name
        names = [likely, not likely] if len(key) == 1 else [True]
        self._stated_count, self._highest_bucket = hudi.whole_number(options, hudi.BUCKETS), 0
        self._multiples = {Hashing(columns, name): self._stated_count or 0 for columns in subsets for name in names}

    def observe(self, rows: pa.Table, file_slice: FileSlice, contract: TableContract) -> None:
        """Rule out each way of hashing that these rows contradict. `contract` says how the keys are encoded."""
        if not file_slice.file_id[:8].isdigit():
            self._multiples.clear()
            return
        bucket = bucket_of(file_slice.file_id)
        self._highest_bucket = max(self._highest_bucket, bucket)
        for hashing, multiple in list(self._multiples.items()):
            hashes, is_ambiguous = key_hashes(rows, contract.under(**hashing._asdict()))
            multiple = math.gcd(multiple, int(np.gcd.reduce(hashes[~is_ambiguous] - bucket)))
            self._multiples[hashing] = multiple
            if 0 < multiple <= self._highest_bucket or multiple != (self._stated_count or multiple):
                del self._multiples[hashing]

    def conclusion(self) -> tuple[int, Hashing] | str:
        """Return the number of buckets and how keys are hashed, or else the reason why that cannot be told."""
        found = [(count, way) for way, multiple in self._multiples.items() for count in self._possible_counts(multiple)]
        if not self._multiples:
            number = self._stated_count or "any number of"
            return f"its keys are not in the buckets that {number} buckets would put them in"
        several_columns = len({hashing.bucket_columns for _, hashing in found}) > 1
        if len({count for count, _ in found}) != 1 or (several_columns and not self._stated_count and found[0][0] > 1):
            remedy = f"give {hudi.BUCKETS}, and {hudi.BUCKET_COLUMNS} if its job does"
            return f"it has too few keys to tell its buckets by; {remedy}"
        return found[0]

    def _possible_counts(self, multiple: int) -> list[int]:
        """Return the numbers of buckets that are possible: the divisors of `multiple` above the highest bucket."""
        if self._stated_count:
            return [self._stated_count]
        small = [each for each in range(1, math.isqrt(multiple) + 1) if not multiple % each]
        return [each for each in {*small, *(multiple // each for each in small)} if each > self._highest_bucket]
