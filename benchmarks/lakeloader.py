"""Write the `fact` or `dim` workload: an initial load and a series of change batches, as Parquet.

    python -m benchmarks.lakeloader fact|dim OUT [--rows N] [--batches 10] [--seed 7]

The shapes are those that Onehouse publishes for its LakeLoader benchmark, scaled down; the generator is ours.

fact  40 columns, about 1 kB a row, 365 daily partitions (`day`). A batch is 1% of the load: three quarters
      are new rows of the last day, and the rest update the last 90 days, the newest most (Zipf, 2.93).
dim   99 columns, no partitions. A batch is 0.5% of the load: half new rows, half updates spread evenly.

The key is `id`, text as unordered as a UUID, and the ordering field is `seq`. The files are laid out as
`orders.py` lays them out.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

DAYS, HOT_DAYS, FIRST_DAY = 365, 90, 20_454  # 2026-01-01
FILE_ROWS = 100_000
HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def hex_text(digits: np.ndarray) -> pa.Array:
    count, width = digits.shape
    offsets = np.arange(count + 1, dtype=np.int32) * width
    return pa.Array.from_buffers(pa.string(), count, [None, pa.py_buffer(offsets), pa.py_buffer(HEX[digits].tobytes())])


def keys(numbers: np.ndarray) -> pa.Array:
    # An odd multiplier permutes 64-bit numbers, so keys are unique.
    halves = numbers.astype(np.uint64)[:, None] * np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
    shifts = np.arange(60, -4, -4, dtype=np.uint64)
    return hex_text(((halves[:, :, None] >> shifts) & np.uint64(15)).reshape(len(numbers), 32))


def rows(rng: np.random.Generator, shape: str, numbers: np.ndarray, seq: np.ndarray, loaded: int) -> pa.Table:
    n = len(numbers)
    columns = {"id": keys(numbers), "seq": pa.array(seq)}
    if shape == "fact":
        days = np.minimum(numbers * DAYS // loaded, DAYS - 1) + FIRST_DAY
        columns["day"] = pa.array(days.astype(np.int32)).cast(pa.date32())
    total, width = (40, 80) if shape == "fact" else (99, 16)
    kinds = [
        lambda: hex_text(rng.integers(0, 16, (n, width), dtype=np.uint8)),
        lambda: pa.array(rng.integers(0, 10**9, n)),
        lambda: pa.array(rng.random(n)),
        lambda: pc.binary_join_element_wise("code-", pa.array(rng.integers(0, 200, n)).cast(pa.string()), ""),
    ]
    return pa.table(columns | {f"c{c}": kinds[c % 4]() for c in range(total - len(columns))})


def changed(rng: np.random.Generator, shape: str, count: int, loaded: int, known: int) -> np.ndarray:
    if shape == "dim":
        return rng.integers(0, known, count)
    weights = np.arange(1, HOT_DAYS + 1) ** -2.93
    day = DAYS - 1 - rng.choice(HOT_DAYS, count, p=weights / weights.sum())
    return rng.integers(-(-day * loaded // DAYS), np.where(day == DAYS - 1, known, (day + 1) * loaded // DAYS))


def write(shape: str, out: Path, loaded: int, batches: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    (out / "initial").mkdir(parents=True)
    (out / "changes").mkdir()
    for number, first in enumerate(range(0, loaded, FILE_ROWS)):
        numbers = np.arange(first, min(first + FILE_ROWS, loaded))
        pq.write_table(rows(rng, shape, numbers, numbers * 0, loaded), out / "initial" / f"part-{number:03}.parquet")

    size = loaded // 100 if shape == "fact" else loaded // 200
    updates, known = size // 4 if shape == "fact" else size // 2, loaded
    for number in range(batches):
        numbers = np.concatenate(
            [changed(rng, shape, updates, loaded, known), np.arange(known, known + size - updates)]
        )
        known += size - updates
        batch = rows(rng, shape, rng.permutation(numbers), 1 + number * size + np.arange(size), loaded)
        pq.write_table(batch, out / "changes" / f"batch-{number:03}.parquet")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=["fact", "dim"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", dest="loaded", type=int, default=2_000_000)
    parser.add_argument("--batches", type=int, default=10)
    parser.add_argument("--seed", type=int, default=7)
    write(**vars(parser.parse_args()))
