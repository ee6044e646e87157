from datetime import timedelta

import pyarrow as pa
import pytest

from lakewright.config.column_types import parse_type, type_name
from lakewright.config.project import load_project
from lakewright.errors import ConfigError
from lakewright.services.retention import Retention

ONE_TABLE = "tables: {orders: {key: id}}\n"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "lakewright.yaml").write_text(text)
        return load_project(tmp_path / "lakewright.yaml")

    return load


def problems(load, text):
    with pytest.raises(ConfigError) as raised:
        load(text)
    return str(raised.value)


def test_a_full_project_file_is_read_with_paths_from_its_folder(load, tmp_path):
    project = load("""
root: ./lake
defaults: {type: merge_on_read, partition_by: region}
tables:
  shop.order-items:
    key: [order_id, line]
    ordering: seq
    max_file_size: 64MiB
    columns: {seq: int64, on: date}
    initial_load: {files: exports/*.csv}
    sources: {drops: {files: [a/*.json, b/*.json], format: jsonl}}
  customers: {key: id, path: elsewhere/c, type: copy_on_write, partition_by: null}
windows:
  nightly: {cron: "@daily", timezone: Asia/Kolkata, duration: 1h30m}
cleaning: {retain_commits: 3}
""")
    items, customers = project.tables.values()
    assert items.location == str(tmp_path / "lake" / "shop.order-items")
    assert (items.contract.type, items.contract.merge) == ("merge_on_read", "event_time")
    assert items.policy.max_file_size == 64 * 2**20
    assert items.columns == {"seq": pa.int64(), "on": pa.date32()}
    assert (items.sources["drops"].folder, items.sources["drops"].format) == (tmp_path, "json")
    assert customers.location == str(tmp_path / "elsewhere" / "c")
    assert (customers.contract.type, customers.contract.partition_by) == ("copy_on_write", ())
    nightly = project.windows["nightly"]
    assert (nightly.cron, nightly.duration) == ("0 0 * * *", timedelta(minutes=90))
    assert (nightly.tables, nightly.services) == (("shop.order-items", "customers"), ("auto",))
    assert (project.cleaning.retain, project.cleaning.retain_commits) == (None, 3)


def test_upkeep_has_defaults(load):
    project = load(ONE_TABLE + "windows:\n")
    assert Retention.of(project.tables["orders"].policy) == Retention(period=timedelta(hours=24))
    assert project.ingestion.cron == "0 * * * *"
    assert project.alerts.stuck_after == timedelta(minutes=30)


def test_one_error_lists_every_problem_by_file_table_and_field(load, tmp_path):
    text = """
defaults: {type: mor}
tables:
  a: {ordring: seq}
  b: {key: id, sources: {drops: {files: x, format: xml}}}
windows:
  nightly: {cron: "0 0 * * *", tables: [c]}
"""
    assert sorted(problems(load, text).splitlines()) == [
        f"{tmp_path}/lakewright.yaml: {line}"
        for line in (
            "defaults.type: Input should be 'copy_on_write' or 'merge_on_read' (found 'mor')",
            "table 'a', field key: is required",
            "table 'a', field ordring: is not a setting here; did you mean `ordering`?",
            "table 'b', field sources.drops.format: Input should be 'parquet', 'csv', 'json', 'avro', "
            "'orc', 'debezium' or 'dms' (found 'xml')",
            "window 'nightly', field tables.0: is not a table of this project (found 'c')",
        )
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "YAML mapping"),
        ("tables: [a", "not valid YAML"),
        ("tables:\n  a: {key: id}\n  a: {key: other}", "line 3: not valid YAML: 'a' is set twice"),
        ("tables: {../a: {key: id}}", "table '../a': a name is"),
        ("tables: {a-b: {key: id}, A_b: {key: id}}", "differs from 'a-b' only"),
        ("tables: {a: {key: id}, b: {key: id, path: lake/a}}", "folder of table 'a'"),
        ("tables: {a: {key: id, path: lake/b/a}, b: {key: id}}", "folder of table 'b'"),
        ("tables: {a: {key: id, path: 'gs://lake/a'}}", "s3:// or s3a:// URL"),
        ("tables: {a: {key: id, path: 's3:/lake/a'}}", "s3:// or s3a:// URL"),
        ("tables: {a: {key: id, path: 's3:///a'}}", "s3://BUCKET/FOLDER"),
        ("tables: {a: {key: id, path: 's3://b/a'}, b: {key: id, path: 's3a://b//a/b'}}", "folder of table 'a'"),
        ("tables: {a: {key: id, sources: {s: {files: 'gs://b/*.csv'}}}}", "source files lie on a local disk"),
        ("tables: {a: {key: id, sources: {s: {format: csv}}}}", "exactly one of `files`, `kafka` and `database`"),
        ("tables: {a: {key: id, sources: {s: {files: x, truncates: ignore}}}}", "apply only to `format: debezium`"),
        ("tables: {a: {key: id, sources: {s: {database: {url: x, table: y}}}}}", "put it under `initial_load`"),
        ("tables: {a: {key: id, concurrency: non_blocking}}", "needs type 'merge_on_read'"),
        ("tables: {a: {key: id, merge: event_time}}", "set `ordering`"),
        ("tables: {a: {key: id, columns: {n: number}}}", "field columns.n: not a column type"),
        ("tables: {a: {key: id, columns: {n: decimal(12,2)}}}", "quotes around a type"),
        ("tables: {a: {key: id, sources: {initial_load: {files: x}}}}", "belongs to the initial load"),
        (ONE_TABLE + "cleaning: {retain: 24}", "cleaning.retain: a duration is"),
        (ONE_TABLE + "cleaning: {retain: 0h}", "longer than zero"),
        (ONE_TABLE + "cleaning: {retain: 1d, retain_commits: 2}", "only one of"),
        (ONE_TABLE + "cleaning: {cron: '0 0 30 2 *'}", "not a cron line"),
        (ONE_TABLE + "cleaning: {cron: '0 0 0 * * *'}", "not a cron line"),
        (ONE_TABLE + "cleaning: {timezone: Mars/Olympus}", "not a time zone"),
        (ONE_TABLE + "root: ${LAKEWRIGHT_UNSET}/lake", "root: the environment variable LAKEWRIGHT_UNSET is not set"),
        ("tables: &a {a: *a}", "nests over"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(load, text, message):
    assert message in problems(load, text)


def test_a_variable_is_filled_in_as_text_and_never_shown(load, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2: [x")
    project = load(ONE_TABLE + "control: postgresql://u:${SECRET}@db/$${KEPT}")
    assert project.control.get_secret_value() == "postgresql://u:hunter2: [x@db/${KEPT}"
    assert "hunter2" not in repr(project)

    wrong = """
contrl: postgresql://u:hunter2@db/x
tables: {a: {key: id, type: "${SECRET}", max_file_size: "1 ${SECRET}", columns: {n: "${SECRET}"}}}
cleaning: {cron: "${SECRET}", timezone: "${SECRET}", retain: "${SECRET}"}
"""
    assert len(problems(load, wrong).splitlines()) == 7
    assert "hunter" not in problems(load, wrong)
    assert "hunter" not in problems(load, "control: 'postgresql://u:hunter2@db/x\ntables: {}")


def test_a_tables_storage_options_go_over_the_projects_and_are_never_shown(load):
    project = load("""
root: s3a://lake/cdc/
storage_options: {endpoint_url: "http://127.0.0.1:9", secret: hunter2, token: hunter3}
tables:
  a: {key: id}
  b: {key: id, path: s3://other/b, storage_options: {secret: hunter4, token: null}}
""")
    a, b = project.tables.values()
    assert (a.location, b.location) == ("s3a://lake/cdc/a", "s3://other/b")
    assert a.storage_options.get_secret_value()["token"] == "hunter3"
    assert b.storage_options.get_secret_value() == {"endpoint_url": "http://127.0.0.1:9", "secret": "hunter4"}
    assert "hunter" not in repr(project)


@pytest.mark.parametrize(
    "text",
    [
        ONE_TABLE + "storage_options: secret=hunter2",
        ONE_TABLE + "storage_options: {secret:hunter2}",
        ONE_TABLE + "storage_options: {secret: *hunter2}",
        ONE_TABLE + "storage_options: {secret: !hunter2 }",
        ONE_TABLE + "defaults: {storage_options: hunter2}",
        ONE_TABLE + "root: s3://ann:hunter2@lake/cdc",
        "tables: {a: {key: id, storage_options: hunter2}}",
    ],
)
def test_a_misplaced_secret_is_refused_and_not_repeated(load, text):
    assert "hunter" not in problems(load, text)


def test_a_missing_file_says_how_to_start(tmp_path):
    with pytest.raises(ConfigError, match="lakewright init"):
        load_project(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("BIGINT", pa.int64()),
        ("decimal(12, 2)", pa.decimal128(12, 2)),
        ("timestamp", pa.timestamp("us", "UTC")),
        ("timestamp_ntz", pa.timestamp("us")),
        ("map<string, list<date>>", pa.map_(pa.string(), pa.list_(pa.date32()))),
        ("struct<Sku: string, n: decimal(4,1)>", pa.struct({"Sku": pa.string(), "n": pa.decimal128(4, 1)})),
    ],
)
def test_a_column_type_is_parsed_and_printed_alike(text, expected):
    assert parse_type(text) == parse_type(type_name(expected)) == expected
