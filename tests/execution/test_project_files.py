"""A project's files, read by workers, give what reading them here gives: rows, types, quarantine and errors."""

import pytest
import yaml

import lakewright as lw
from lakewright.config.project import load_project
from lakewright.execution.dask import DaskCluster
from lakewright.ingest.transform.lineage import digest_of_lookups
from lakewright.project import Project
from tests.execution.doubling import Doubling
from tests.support.tables import canonical

HEADER = "id,seq,note\n"
GOOD = "".join(f"g{n},1,good\n" for n in range(30))


@pytest.fixture
def cluster(monkeypatch):
    doubling = Doubling()
    monkeypatch.setattr(DaskCluster, "slots", lambda _: doubling.slots())
    monkeypatch.setattr(DaskCluster, "stream", lambda _, tasks: doubling.stream(tasks))
    return doubling


def outcome(folder, executor, batches, **source):
    """After a load of the first batch of files, and an ingest of each other."""
    table = {"key": "id", "ordering": "seq", "columns": {"seq": "long"}}
    table |= {"initial_load": {"files": "0-*.csv", **source}, "sources": {"drops": {"files": "1-*.csv", **source}}}
    folder.mkdir()
    (folder / "lakewright.yaml").write_text(yaml.safe_dump({"executor": executor, "tables": {"orders": table}}))
    with Project.open(folder) as project:
        results = []
        for number, (files, take) in enumerate(zip(batches, (project.load, project.ingest), strict=False)):
            for name, text in zip("abc", files, strict=False):
                (folder / f"{number}-{name}.csv").write_text(text)
            try:
                results += [(each.rows, each.quarantined, each.files) for each in take("orders")]
            except lw.InputError as error:
                return str(error).replace(str(folder), "")
        assert [*project.load("orders"), *project.ingest("orders")] == []
        rows, bad = project.table("orders").scan().to_arrow(), project.sources("orders").quarantined()
        return results, rows.schema, canonical(rows), [(each.rejected.position, each.rejected.reason) for each in bad]


def on_both(tmp_path, cluster, *batches, **source):
    near = outcome(tmp_path / "near", None, batches, **source)
    assert not cluster.sent
    assert outcome(tmp_path / "far", {"dask": "tcp://127.0.0.1:1", "min_size": 0}, batches, **source) == near
    assert cluster.sent
    return near


def test_ties_bad_rows_and_new_columns(tmp_path, cluster):
    load = [f"{HEADER}a,1,first\nb,2,newer\n,1,no key\n{GOOD}", f"{HEADER}a,1,second\nb,1,older\nc,x,bad\n"]
    drops = ["id,seq,price\nd,1,5\n", "id,seq,price\ne,1,5.5\n"]
    _, schema, rows, bad = on_both(tmp_path, cluster, load, drops)
    assert ("second" in rows[0], "newer" in rows[1], schema.field("price").type) == (True, True, "double")
    assert [position[:7] for position, _ in bad] == ["0-a.csv", "0-b.csv"]


def test_too_many_bad_rows_are_counted_over_the_whole_batch(tmp_path, cluster):
    assert "12 of the 72 rows" in on_both(tmp_path, cluster, [HEADER + GOOD + ",1,no key\n" * 6] * 2)


def test_the_first_broken_file_is_the_one_that_is_named(tmp_path, cluster):
    assert "0-b.csv: the key column" in on_both(tmp_path, cluster, [HEADER + GOOD, "seq\n1\n", "seq\n2\n"])


def test_files_that_the_workers_cannot_see_are_read_here_with_one_warning(tmp_path, cluster, caplog):
    run = cluster.run
    cluster.run = lambda content: run(content.replace(b"0-a.csv", b"0-z.csv"))
    assert len(on_both(tmp_path, cluster, [HEADER + GOOD])[2]) == 30
    assert caplog.text.count("not by the cluster: a worker does not find the same files") == 1


@pytest.mark.parametrize("theirs", ["fresh", "stale"])
def test_a_workers_stale_lookup_is_never_joined(tmp_path, cluster, caplog, theirs):
    def run_with_its_own(content, run=cluster.run):
        lookup.write_text(f"label\n{theirs}\n")
        try:
            return run(content)
        finally:
            lookup.write_text("label\nfresh\n")

    (lookup := tmp_path / "lookup.csv").write_text("label\nfresh\n")
    cluster.run = run_with_its_own
    query = "SELECT * FROM source, read_csv('../lookup.csv', header = true)"
    assert "fresh" in on_both(tmp_path, cluster, [HEADER + GOOD], transform=query)[2][0]
    assert ("another version of it" in caplog.text) == (theirs == "stale")


@pytest.mark.parametrize("name", ["'a.csv'", "a.csv", "read_csv(['*.csv'])", '(FROM read_csv("a.csv"))'])
def test_a_lookup_is_found_however_it_is_named(tmp_path, name):
    digests = set()
    for text in "ab":
        (tmp_path / "a.csv").write_text(text)
        digests.add(digest_of_lookups(f"FROM source, {name}", tmp_path))
    assert len(digests - {None}) == 2


def test_a_computed_path_has_no_digest(tmp_path):
    assert digest_of_lookups("FROM source, read_csv('a' || '.csv')", tmp_path) is None


def test_no_task_holds_the_settings_of_other_systems(tmp_path, cluster):
    database = {"url": "postgresql://user:telltale@127.0.0.1:1/shop", "table": "orders"}
    table = {"key": "id", "sources": {"drops": {"files": "*.csv"}}, "verify": {"database": database}}
    project = {"executor": {"dask": "tcp://127.0.0.1:1", "min_size": 0}, "tables": {"orders": table}}
    (tmp_path / "lakewright.yaml").write_text(yaml.safe_dump(project))
    (tmp_path / "a.csv").write_text(HEADER + GOOD)
    with Project.open(tmp_path) as opened:
        assert [each.rows for each in opened.ingest("orders")] == [30]
    assert any(b"a.csv" in task for task in cluster.sent)
    assert not any(b"telltale" in task for task in cluster.sent)


@pytest.mark.slow
def test_a_workers_error_does_not_quote_a_variable_that_only_this_process_has(tmp_path, cluster, monkeypatch):
    def run_without_it(content, run=cluster.run):
        with monkeypatch.context() as worker:
            worker.delenv("SALT")
            return run(content)

    monkeypatch.setenv("SALT", "hunter2-hunter2")
    cluster.run = run_without_it
    error = on_both(tmp_path, cluster, [HEADER + GOOD], transform='SELECT *, "${SALT}" AS salted FROM source')
    assert ("${SALT}" in error, "hunter2" in error) == (True, False)


def test_a_table_may_have_another_executor_than_the_project_or_none(tmp_path):
    tables = {"a": {}, "b": {"executor": {"dask": "tls://other:1"}}, "c": {"executor": None}}
    project = {"executor": {"dask": "common:8786"}, "defaults": {"key": "id"}, "tables": tables}
    (tmp_path / "lakewright.yaml").write_text(yaml.safe_dump(project))
    found = [table.executor and table.executor.dask for table in load_project(tmp_path).tables.values()]
    assert found == ["common:8786", "tls://other:1", None]
