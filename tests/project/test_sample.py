import duckdb
import pytest

from lakewright.errors import ConfigError
from lakewright.project import Project
from lakewright.project.sample import write_sample_project


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_sample_has_work_for_every_step_and_ends_as_its_files_say(tmp_path):
    with Project.open(write_sample_project(tmp_path)) as project:
        for name in project.config.tables:
            list(project.load(name))
            summaries = [batch.instant.summary for batch in project.ingest(name)]
            assert len(summaries) == 3
            assert all(summary.rows_inserted and summary.rows_updated and summary.rows_deleted for summary in summaries)
        assert [done.reports["compact"].slices for done in project.run_window("nightly").tables] == [3]
        assert project.upkeep("customers").run("clean").report.files > 0
        project.upkeep("orders").run("clean")

        for name, key, ordering, value, changes in [
            ("orders", "order_id", "updated_at", "status", "parquet"),
            ("customers", "customer_id", "version", "tier", "jsonl"),
        ]:
            expected = duckdb.sql(f"""
                SELECT {key}, {value}
                FROM (FROM '{tmp_path}/exports/{name}/*.csv'
                      UNION ALL BY NAME FROM '{tmp_path}/changes/{name}/*.{changes}')
                QUALIFY row_number() OVER (PARTITION BY {key} ORDER BY {ordering} DESC) = 1 AND NOT deleted
            """).fetchall()
            rows = project.table(name).scan(columns=[key, value]).to_arrow().to_pylist()
            assert sorted((row[key], row[value]) for row in rows) == sorted(expected)


@pytest.mark.slow
def test_a_second_demo_restores_what_is_missing_and_touches_nothing_else(tmp_path):
    write_sample_project(tmp_path)
    first = contents(tmp_path)
    kept = tmp_path / "exports/orders/part-1.csv"
    modified = kept.stat().st_mtime_ns
    (tmp_path / "changes/orders/day-2.parquet").unlink()

    write_sample_project(tmp_path)

    assert contents(tmp_path) == first
    assert kept.stat().st_mtime_ns == modified


@pytest.mark.parametrize("theirs", ["lakewright.yaml", "exports/orders/part-1.csv", "lake/orders/data.parquet"])
def test_a_users_own_files_are_never_overwritten_or_mixed_with_the_sample(tmp_path, theirs):
    (tmp_path / theirs).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / theirs).write_text("mine")

    with pytest.raises(ConfigError, match="another folder"):
        write_sample_project(tmp_path)

    assert list(contents(tmp_path).values()) == [b"mine"]
