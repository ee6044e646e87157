"""A load may run after its table's first changes, unless those lack a column of which only the load has the values."""

from collections.abc import Sequence
from contextlib import closing, suppress

import pyarrow as pa

from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.errors import ConfigError, InputError
from lakewright.ingest.carried import Run
from lakewright.ingest.reader import infer_source
from lakewright.ingest.source_columns import data_paths
from lakewright.ingest.subscriptions import subscribe
from lakewright.merge.registry import record_merger
from lakewright.schema.renames import folded_paths
from lakewright.sources.registry import open_source
from lakewright.table import Table


def awaits_load(config: TableConfig, table: Table | None) -> bool:
    """Say whether the initial load has not begun, or has chunks to go. No database is asked, and no file is read."""
    if config.initial_load is None:
        return False
    if table is None or (checkpoint := table.checkpoints().get(INITIAL_LOAD)) is None:
        return True
    with closing(open_source(config.initial_load)) as source:
        return bool(source.lag(subscribe(config, checkpoint, table.read_side_file)))


class LateLoad:
    """This asks the load for its columns only when some change lacks one, and remembers the answer."""

    def __init__(self) -> None:
        self._paths: set[str] | None = None  # those that the load has yet to bring

    def check(self, config: TableConfig, table: Table, schema: pa.Schema, runs: Sequence[Run]) -> None:
        """Raise if these changes would keep a null where the load, whose rows lose to them, has a value."""
        if not config.initial_load or record_merger(config.contract).merges_late_rows or self._paths == set():
            return
        stored = data_paths(schema, config)
        lacking = {path for run in runs if run.paths and not run.omits_nulls for path in stored - run.paths}
        if not lacking or (self._paths and self._paths.isdisjoint(lacking)):
            return
        is_awaited = False
        with suppress(InputError):  # a load's folder may be removed once it has run
            is_awaited = awaits_load(config, table)
        with closing(open_source(config.initial_load)) as source:
            self._paths = folded_paths(infer_source(config, source).schema) if is_awaited else set()
        if awaited := lacking & self._paths:
            raise ConfigError(
                f"its rows lack the column {min(awaited)!r}, whose values the initial load has yet to bring. "
                f"Run `lakewright load {config.name}` first."
            )
