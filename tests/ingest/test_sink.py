"""A source that knows no table feeds real sinks, under a clock and a storage that the test gives them."""

from contextlib import nullcontext
from datetime import timedelta

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.ingest.loop import CHECKPOINT_CACHE_SECONDS, Ingestor
from lakewright.ingest.quarantine.store import Quarantine
from lakewright.ingest.sink import TableSink
from lakewright.ingest.subscriptions import error_context
from lakewright.sources.rows import Part, Rows
from lakewright.sources.source import ChangeBatch, Checkpoint, PartSplit, Source, SourceContext
from lakewright.storage import open_storage
from tests.control.clocks import SteppedClock


class ListSource(Source):
    """Gives one batch for each table in `log`. Its checkpoint counts the batches that were taken."""

    def __init__(self, config, log):
        super().__init__(config, SourceContext())
        self.log, self.acknowledged = log, []

    def next_batch(self, subscription):
        if not self.lag(subscription):
            return None
        taken = int(subscription.checkpoint or 0)
        rows = Rows(self.log[taken].schema, lambda: iter(self.log[taken].to_batches()), is_text=False)
        part = Part(f"batch {taken}", lambda known, workspace: nullcontext(rows))
        return ChangeBatch("list", [PartSplit(part)], Checkpoint(str(taken + 1)))

    def lag(self, subscription):
        return len(self.log) - int(subscription.checkpoint or 0)

    def describe(self, subscription):
        return {"taken": subscription.checkpoint}

    def seek(self, subscription, to):
        return Checkpoint(to)

    def acknowledge(self, subscription):
        self.acknowledged.append(subscription.checkpoint)


class SimulatedClock(SteppedClock):
    def elapsed(self):
        return self.seconds_passed


@pytest.fixture
def source(shop):
    shop.configure(initial_load=None)
    log = [pa.table({"id": [1, 2, None], "seq": [1, 1, 1]}), pa.table({"id": [1], "seq": [2], "note": ["new"]})]
    return ListSource(shop.config.sources["drops"], log)


def drain(ingestor):
    return [(batch.rows, batch.quarantined, batch.lag) for batch in iter(ingestor.commit_next, None)]


def test_one_source_feeds_two_sinks_that_each_keep_their_own_checkpoint(shop, source, tmp_path):
    first, second = (TableSink(shop.config, storage=open_storage(tmp_path / name)) for name in "ab")
    assert drain(Ingestor(source, first)) == [(2, 1, 1), (1, 0, 0)]
    assert Ingestor(source, second).commit_next().rows == 2

    assert [lw.Table.open(tmp_path / name).checkpoints()["drops"] for name in "ab"] == ["2", "1"]
    assert first.open().scan().to_arrow().sort_by("id")["note"].to_pylist() == ["new", None]
    assert source.acknowledged == ["1", "2", "1"]
    assert not (shop.folder / "lake").exists()


def test_commits_and_the_quarantine_go_by_the_given_clock(shop, source):
    clock = SimulatedClock()
    clock.sleep(timedelta(days=400).total_seconds())
    batch = Ingestor(source, TableSink(shop.config, clock)).commit_next()

    [row] = Quarantine("drops", shop.table.checkpoints(), shop.table.read_side_file)
    assert batch.instant.requested.startswith(f"{clock.now():%Y%m%d}")
    assert abs(row.set_aside_at - clock.now()) < timedelta(seconds=5)


def test_an_idle_source_notices_a_moved_checkpoint_once_its_cached_one_expires(shop, source):
    ingestor = Ingestor(source, TableSink(shop.config, clock := SimulatedClock()))
    drain(ingestor)
    shop.table.upsert(shop.table.schema.empty_table(), checkpoint=lw.CheckpointMove("drops", "2", "1"))
    assert not ingestor.prefetch()
    clock.sleep(CHECKPOINT_CACHE_SECONDS)
    assert ingestor.prefetch()


def test_an_error_of_several_lines_keeps_them_when_it_is_given_its_source(shop):
    with pytest.raises(lw.ConfigError) as raised, error_context(shop.config, "drops"):
        raise lw.ConfigError("Declare `a`.", "Declare `b`.")
    assert str(raised.value).splitlines() == ["Table 'orders', source 'drops': Declare `a`.", "Declare `b`."]
