"""Play many seeds, or replay one: `python -m tests.simulation --first 1234 --seeds 1 --trace`."""

import argparse
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.seeds import history_of


def failure_of(seed, version, metadata_table, trace):
    history = history_of(seed, version, metadata_table)
    try:
        history.play()
    except Exception:
        return f"Seed {seed} failed:\n{traceback.format_exc(limit=-4)}"
    finally:
        for call in history.world.trace if trace else ():
            print(*call)
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--version", type=int, default=9, help="of the table")
    parser.add_argument("--metadata-table", action="store_true")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--trace", action="store_true", help="print every storage call")
    given, failed = parser.parse_args(), 0
    with ProcessPoolExecutor(given.processes) as pool:
        seeds = range(given.first, given.first + given.seeds)
        for played, failure in enumerate(
            pool.map(
                partial(failure_of, version=given.version, metadata_table=given.metadata_table, trace=given.trace),
                seeds,
                chunksize=10,
            ),
            1,
        ):
            failed += failure is not None
            if failure:
                print(failure, flush=True)
            if played % 500 == 0 or played == given.seeds:
                print(f"{played:,} seeds played, {failed} failed", flush=True)
    sys.exit(failed > 0)
