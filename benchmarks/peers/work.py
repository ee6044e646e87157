"""What every engine is given, and the rows that it must end with."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.datasets import ORDERS, Dataset
from benchmarks.expected import differences, expected_query, row_hashes
from benchmarks.orders import PUNCTUAL
from benchmarks.workload import change_files, load_files

ONE_ROW_COMMITS = 5
ONE_ROW_SEQ = 2 * PUNCTUAL


@dataclass(frozen=True)
class Work:
    folder: Path
    full: bool = False
    dataset: Dataset = ORDERS

    @property
    def batches(self) -> list[Path]:
        return change_files(self.folder)

    @property
    def copy_on_write_batches(self) -> list[Path]:
        return self.batches if self.full else self.batches[:1]

    @property
    def single_rows(self) -> list[Path]:
        return sorted(self.folder.glob("one-row-*.parquet"))

    def write_single_rows(self) -> None:
        """Each file updates one loaded key."""
        rows = pa.table(next(pq.ParquetFile(load_files(self.folder)[0]).iter_batches(ONE_ROW_COMMITS)))
        rows = rows.set_column(1, "seq", pa.array([ONE_ROW_SEQ] * len(rows)))
        for number in range(len(rows)):
            pq.write_table(rows.slice(number, 1), self.folder / f"one-row-{number}.parquet")

    def compare(self, batches: int, query: str, **views: object) -> dict[str, int]:
        """How the query's rows differ from `EXPECTED` of the first so many batches."""
        kept = self.folder / f"expected-{batches}.npy"
        if not kept.exists():
            key, has_deletes = self.dataset.key, bool(self.dataset.delete_marker)
            np.save(kept, row_hashes(expected_query(self.folder / "workload", batches, key, has_deletes)))
        return differences(row_hashes(query, **views), np.load(kept))
