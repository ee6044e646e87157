"""A benchmark's scratch folder, with a workload in it as `workload`, and the options that shape both."""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks import orders
from benchmarks.measuring import in_new_process

SEED = 7


def load_files(folder: Path) -> list[Path]:
    return sorted((folder / "workload/initial").glob("*.parquet"))


def change_files(folder: Path) -> list[Path]:
    return sorted((folder / "workload/changes").glob("*.parquet"))


def command_line(description: str | None, rows: int = 10_000_000, batches: int = 10) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=rows, help="of the load (default: %(default)s)")
    parser.add_argument("--batches", type=int, default=batches, help="of changes (default: %(default)s)")
    parser.add_argument("--scratch", type=Path, metavar="FOLDER", help="where the tables are made")
    parser.add_argument("--workload", type=Path, metavar="FOLDER", help="keeps the generated data for later runs")
    return parser


@contextmanager
def scratch_with_orders(given: argparse.Namespace, rows: int | None = None) -> Iterator[Path]:
    """A batch has a hundredth of `--rows`, even if `rows` asks for a load of another size."""
    rows, batch_rows = rows or given.rows, given.rows // 100
    write = partial(orders.write, rows=rows, batches=given.batches, batch_rows=batch_rows, seed=SEED)
    with scratch_with(given, f"orders-{rows}-{given.batches}x{batch_rows}", write) as folder:
        yield folder


@contextmanager
def scratch_with(given: argparse.Namespace, name: str, write: Callable[[Path], None]) -> Iterator[Path]:
    """`write` fills a folder with the workload, which `--workload` keeps under `name`."""
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        folder = Path(scratch).resolve()
        kept = (given.workload or folder).resolve() / name
        if not kept.exists():
            unfinished = kept.with_suffix(".unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            in_new_process(write, unfinished)
            unfinished.rename(kept)
        (folder / "workload").symlink_to(kept)
        yield folder


def run_from_command_line(run: Callable[[Path], None], description: str | None, **defaults: int) -> None:
    with scratch_with_orders(command_line(description, **defaults).parse_args()) as folder:
        run(folder)
