import gc
import threading
import time
from collections import Counter
from contextlib import closing
from datetime import timedelta

import psutil
import pytest

from lakewright.errors import BusyError, DataError
from lakewright.ingest.loop import Ingestor
from lakewright.ingest.sink import TableSink
from lakewright.project import Project, SourceFailure
from lakewright.sources.files.source import FilesSource
from lakewright.sources.registry import open_source
from lakewright.storage import LocalStorage
from lakewright.table import Table
from tests.project.shop import Shop, statuses

PATIENCE = timedelta(seconds=120)


@pytest.fixture
def fleet(tmp_path):
    shop = Shop(tmp_path)

    def configure(*names):
        tables = {name: {"sources": {"drops": {"files": f"changes/{name}/*", "max_batch_files": 1}}} for name in names}
        for name in names:
            (tmp_path / "changes" / name).mkdir(exist_ok=True)
        shop.configure(tables=tables, defaults={"key": "id", "ordering": "seq", "commit_interval": "1s"})
        return shop, Project.open(shop.file)

    return configure


def follow(project, **options):
    return closing(project.ingest_many(continuous=True, duration=PATIENCE, **options))


def test_tables_take_turns_and_a_broken_or_idle_one_holds_up_none(fleet):
    shop, project = fleet("busy", "broken", "idle", "quiet")
    for number in range(3):
        shop.drop("busy", f"{number},1,new")
    shop.drop("quiet", "a,1,new")
    shop.write("changes/broken/1.parquet")
    with project:
        outcomes = list(project.ingest_many(workers=1))
        order = [each.table for each in outcomes]
        assert sorted(order) == ["broken", "busy", "busy", "busy", "quiet"]
        assert order[-1] == "busy"
        assert [(each.rows, each.lag) for each in outcomes if each.table == "busy"] == [(1, 2), (1, 1), (1, 0)]
        (failure,) = (each for each in outcomes if isinstance(each, SourceFailure))
        assert isinstance(failure.error, DataError)
        assert [run.outcome for run in project.runs("broken")] == ["failed"]
        assert project.runs("idle") == []
    assert not (shop.folder / "lake" / "idle").exists()


def test_a_table_that_hangs_gives_up_its_worker(fleet, monkeypatch):
    shop, project = fleet("slow", "quick")
    shop.drop("slow", "a,1,new")
    shop.drop("quick", "a,1,new")
    released, next_batch = threading.Event(), FilesSource.next_batch

    def hanging(source, *arguments):
        if "slow" in source.config.files[0]:
            assert released.wait(PATIENCE.seconds)
        return next_batch(source, *arguments)

    monkeypatch.setattr(FilesSource, "next_batch", hanging)
    monkeypatch.setattr("lakewright.project.runner.SLOW_SECONDS", 0.05)
    with project, closing(project.ingest_many(workers=1)) as outcomes:
        assert next(outcomes).table == "quick"
        released.set()
        assert [each.table for each in outcomes] == ["slow"]


@pytest.mark.slow
def test_a_process_that_is_busy_computing_takes_on_few_more_turns(fleet, monkeypatch):
    _, project = fleet(*"abcde")
    inside, counts = set(), []

    def slow(source, *arguments):
        inside.add(source)
        time.sleep(0.5)
        counts.append(len(inside))
        inside.remove(source)

    monkeypatch.setattr(FilesSource, "next_batch", slow)
    monkeypatch.setattr("lakewright.project.runner.SLOW_SECONDS", 0.01)
    monkeypatch.setattr("lakewright.project.runner._WAKE_SECONDS", 0.02)
    monkeypatch.setattr("lakewright.project.runner.BUSY_CORES", -1)
    with project:
        assert list(project.ingest_many(workers=1)) == []
    assert (len(counts), max(counts)) == (5, 2)


@pytest.mark.slow
def test_a_paused_table_waits_without_a_worker_and_a_late_row_lands(fleet):
    shop, project = fleet("paused", "other")
    shop.drop("paused", "a,1,new")
    shop.drop("other", "a,1,new")
    with project, follow(project, workers=1) as outcomes:
        with project.paused("paused", "a test"):
            assert next(outcomes).table == "other"
            shop.drop("other", "a,2,paid")
            assert next(outcomes).table == "other"
            assert project.runs("paused") == []
        assert next(outcomes).table == "paused"
        assert statuses(project.table("other")) == {"a": "paid"}


@pytest.mark.slow
def test_a_table_that_stays_paused_is_passed_over_once_patience_ends(fleet):
    shop, project = fleet("paused", "other")
    shop.drop("paused", "a,1,new")
    shop.drop("other", "a,1,new")
    steps = []
    with project, project.paused("paused", "a test"):
        outcomes = list(project.ingest_many(patience=timedelta(0), on_step=steps.append))

    assert ([each.table for each in outcomes], steps[-1]) == (["other"], "paused: passed over, as it is still paused")


@pytest.mark.slow
def test_only_a_continuous_run_waits_out_a_pause_by_hand(fleet):
    shop, project = fleet("orders")
    shop.drop("orders", "a,1,new")
    with project:
        project.pause("orders")
        assert [type(each.error) for each in project.ingest_many()] == [BusyError]
        with follow(project, on_step=lambda step: project.resume("orders")) as outcomes:
            assert next(outcomes).rows == 1


@pytest.mark.slow
def test_a_broken_source_recovers_once_it_is_mended(fleet):
    shop, project = fleet("orders")
    broken = shop.write("changes/orders/0.parquet")
    with project, follow(project) as outcomes:
        assert isinstance(next(outcomes), SourceFailure)
        broken.unlink()
        shop.drop("orders", "a,1,new")
        assert next(each for each in outcomes if not isinstance(each, SourceFailure)).rows == 1


def test_an_idle_source_does_not_even_open_its_table(fleet, monkeypatch):
    shop, project = fleet("orders")
    shop.drop("orders", "a,1,new")
    config = project.table_config("orders")
    with project, closing(Ingestor(open_source(config.sources["drops"]), TableSink(config))) as ingestor:
        assert ingestor.commit_next()
        monkeypatch.delattr(Table, "open")
        ingestor.source.refresh()
        assert not ingestor.prefetch()
        shop.drop("orders", "a,2,paid")
        ingestor.source.refresh()
        assert ingestor.prefetch()


@pytest.mark.slow
def test_no_table_or_file_stays_open_between_turns(fleet):
    names = [f"t{number}" for number in range(6)]
    shop, project = fleet(*names)
    held = []
    with project, follow(project, workers=1) as outcomes:
        for version in range(3):
            for name in names:
                shop.drop(name, f"a,{version},new")
            assert {next(outcomes).table for _ in names} == set(names)
            gc.collect()
            held.append((psutil.Process().num_fds(), sum(type(each) is Table for each in gc.get_objects())))
    assert all(last - first < len(names) for first, last in zip(held[0], held[-1], strict=True))


@pytest.mark.slow
def test_a_stream_reads_each_of_its_commits_once(fleet, monkeypatch):
    shop, project = fleet("busy")
    for number in range(4):
        shop.drop("busy", f"a,{number},new")
    reads, get = Counter(), LocalStorage.get
    monkeypatch.setattr(LocalStorage, "get", lambda storage, path: reads.update([path]) or get(storage, path))

    with project, follow(project) as outcomes:
        for _ in zip(range(4), outcomes, strict=False):
            gc.collect()

    assert {count for path, count in reads.items() if path.endswith("commit")} == {1}
