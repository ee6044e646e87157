"""The workloads that the peers are timed on. Each is a load and batches of changes, ordered by `seq`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import lakeloader, orders

TINY_PARTITIONS, LOAD_FILES = 5000, 4


@dataclass(frozen=True)
class Dataset:
    name: str
    write: Callable[[Path, int, int, int], None]  # takes the folder, the load's rows, the batches and a seed
    rows: int
    key: str
    partition_by: str | None
    delete_marker: str | None = None
    batches: int = 10

    def generate(self, rows: int, batches: int, seed: int, out: Path) -> None:
        self.write(out, rows, batches, seed)

    @property
    def contract(self) -> dict[str, object]:
        return {"key": self.key, "partition_by": self.partition_by, "delete_marker": self.delete_marker}


def _write_orders(out: Path, rows: int, batches: int, seed: int) -> None:
    orders.write(out, rows, batches, rows // 100, seed)


def _write_tiny_partitions(out: Path, rows: int, batches: int, seed: int) -> None:
    """These are orders with a `shop`, which follows from the key. The load has a file for each core to copy."""
    _write_orders(out, rows, batches, seed)
    for file in list(out.glob("*/*.parquet")):
        table = pq.read_table(file)
        numbers = pc.utf8_slice_codeunits(table["order_id"], len("ord-")).cast(pa.int64()).to_numpy()
        table = table.append_column("shop", pa.array(numbers // 7 % TINY_PARTITIONS, pa.int32()))
        file.unlink()
        size = -(-len(table) // (LOAD_FILES if file.parent.name == "initial" else 1))
        for number, first in enumerate(range(0, len(table), size)):
            pq.write_table(table.slice(first, size), file.with_stem(f"{file.stem}-{number}"))


ORDERS = Dataset("orders", _write_orders, 10_000_000, "order_id", "region", "deleted")
DATASETS = {
    each.name: each
    for each in (
        ORDERS,
        Dataset("fact", partial(lakeloader.write, "fact"), 1_000_000, "id", "day"),
        Dataset("dim", partial(lakeloader.write, "dim"), 1_000_000, "id", None),
        Dataset("partitions", _write_tiny_partitions, 1_000_000, "order_id", "shop", "deleted", batches=1),
    )
}
