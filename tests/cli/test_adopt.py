"""`adopt` and `import-options`."""

import json

import pyarrow as pa
import pytest
import yaml

from lakewright.config.project import load_project
from tests.support.foreign import MODEL, foreign_table, payload, properties_of

SECRET = "hunter2"
COMMON = f"""\
bootstrap.servers=k1:9092,k2:9092
security.protocol SASL_SSL
sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\
    username="me" password="{SECRET}";
ssl.keystore.password={SECRET}
{SECRET}
hoodie.clustering.plan.strategy.sort.columns=overridden
"""
ORDERS = f"""\
# Für München, from C:\\users
include=common.properties
hoodie.datasource.write.recordkey.field = id
hoodie.datasource.write.partitionpath.field: region
spark.hoodie.parquet.max.file.size   134217728
hoodie.cleaner.commits.retained=12
hoodie.upsert.shuffle.parallelism=200
hoodie.clustering.plan.strategy.sort.columns=region, id
hoodie.streamer.source.kafka.topic=shop.orders
hoodie.deltastreamer.source.kafka.topic=old.name
hoodie.deltastreamer.schemaprovider.registry.url=https://me:{SECRET}@registry:8081/subjects/o-value/versions/latest
hoodie.datasource.hive_sync.enable=true
hoodie.datasource.hive_sync.metastore.uris=thrift://hive:9083
"""
COMMAND = """\
spark-submit --master yarn utilities.jar \\
  --hoodie-conf hoodie.cleaner.commits.retained=30 --props s3://conf/orders.properties \\
  --source-class org.apache.hudi.utilities.sources.AvroKafkaSource --continuous \\
  --table-type MERGE_ON_READ --source-ordering-field seq --target-table 'orders'
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    for name, text in {"common.properties": COMMON, "orders.properties": ORDERS, "job.sh": COMMAND}.items():
        (tmp_path / name).write_text(text)
    for name in ("KAFKA_USERNAME", "KAFKA_PASSWORD", "SCHEMA_REGISTRY_USERNAME", "SCHEMA_REGISTRY_PASSWORD"):
        monkeypatch.setenv(name, name.lower())
    return tmp_path / "job.sh"


def test_a_jobs_options_become_a_project_file_with_no_secret(lakewright, job):
    printed = lakewright("import-options", job).output
    job.with_name("lakewright.yaml").write_text(printed)

    project = load_project(job.parent)
    table = project.tables["orders"]
    contract, source = table.contract, table.sources["stream"]
    assert (contract.key, contract.ordering, contract.partition_by) == (("id",), ("seq",), ("region",))
    assert (contract.type, contract.key_scope, table.workload) == ("merge_on_read", "partition", "constant")
    assert (table.policy.max_file_size, table.policy.sort_by) == (2**27, ("region", "id"))
    assert (project.cleaning.retain_commits, table.catalog.uri) == (30, "thrift://hive:9083")
    assert (source.format, source.kafka.topic, source.kafka.bootstrap_servers) == (
        "avro",
        "shop.orders",
        "k1:9092,k2:9092",
    )
    assert source.kafka.properties["sasl.password"].get_secret_value() == "kafka_password"
    assert source.kafka.schema_registry.url.get_secret_value() == "https://registry:8081"
    as_json = lakewright("import-options", job, "--json").output
    assert list(json.loads(as_json)[0]["no_effect"]) == [
        "--master",
        "hoodie.upsert.shuffle.parallelism",
        "ssl.keystore.password",
    ]
    assert SECRET not in printed + as_json


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", " \r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.strip().encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(lakewright, job, save):
    expected = lakewright("import-options", job).output
    for file in list(job.parent.iterdir()):
        file.write_bytes(save(file.read_text()))

    assert lakewright("import-options", job).output == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_file_in_another_encoding_is_refused_and_not_guessed_at(lakewright, job, encoding):
    job.write_text("hoodie.datasource.write.recordkey.field=größe", encoding)

    assert "Save it as UTF-8" in lakewright("import-options", job, status=1).stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("include=bad.properties", "includes itself"),
        ("include=s3://conf/absent.properties", "absent.properties cannot be read"),
        (f"--hoodie-conf 'password={SECRET}", "quote"),
        ("id,name\n1,a", "holds no option"),
        ("hoodie.table.name=orders", "name no key"),
        ("include=orders.properties\nhoodie.keep.min.commits=many", "hoodie.keep.min.commits must be a whole number"),
        ("include=orders.properties\nhoodie.compaction.payload.class=com.shop.Mine", "com.shop.Mine"),
        pytest.param("#" * 2**21, "larger than", id="large"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(lakewright, job, content, cause):
    job.with_name("bad.properties").write_text(content)

    printed = lakewright("import-options", "bad.properties", status=1).output

    assert cause in printed
    assert SECRET not in printed


def test_keys_in_an_s3_url_are_left_out(lakewright, job):
    job.write_text(
        "hoodie.datasource.write.recordkey.field=id\n"
        f"hoodie.base.path=s3a://AKIA:{SECRET}/+@lake/orders@2\n"
        f"hoodie.streamer.source.dfs.root=s3a://AKIA:{SECRET}@raw/orders\n"
    )

    (entry,) = yaml.safe_load(lakewright("import-options", job).output)["tables"].values()

    assert (entry["path"], entry["sources"]["files"]["files"]) == ("s3a://lake/orders@2", "s3a://raw/orders/**/*")


def test_the_multi_table_streamer_gives_an_entry_for_each_table(lakewright, job):
    job.with_name("shop_lines_config.properties").write_text("hoodie.datasource.write.recordkey.field=id,line")
    job.write_text(
        "--base-path-prefix s3://lake\n"
        "hoodie.deltastreamer.ingestion.tablesToBeIngested=shop.orders,shop.lines\n"
        "hoodie.deltastreamer.ingestion.shop.orders.configFile=file:///conf/orders.properties\n"
    )

    tables = yaml.safe_load(lakewright("import-options", job).output)["tables"]

    assert {name: (each["path"], each["key"]) for name, each in tables.items()} == {
        "orders": ("s3://lake/shop/orders", "id"),
        "lines": ("s3://lake/shop/lines", ["id", "line"]),
    }


def test_an_adopted_dms_table_joins_the_project_file_and_takes_its_files(lakewright, tmp_path):
    schema = pa.schema({"Op": pa.string(), "id": pa.int64(), "status": pa.string()})
    stored = [(str(id), "", {"id": id, "status": "open"}) for id in (1, 2)]
    path = foreign_table(tmp_path, schema, stored, payload("AWSDmsAvroPayload"), version=6, ordering="ts")
    (tmp_path / "dms").mkdir()
    (tmp_path / "dms/20260301-100000000.csv").write_text("Op,id,status\nU,1,paid\nD,2,\n")
    options = f"hoodie.streamer.source.dfs.root=dms\nhoodie.datasource.write.payload.class={MODEL}.AWSDmsAvroPayload"
    (tmp_path / "job.properties").write_text(options)
    project = "# Ours\ntables:  # all of them\n\n    lines: {key: id}\nroot: lake\n"
    (file := tmp_path / "lakewright.yaml").write_text(project)
    adopt, before = ("adopt", path, "--properties", "job.properties", "--save"), properties_of(path)

    assert json.loads(lakewright(*adopt, "--dry-run", "--json").stdout)["contract"]["version"] == 6
    assert (properties_of(path), file.read_text()) == (before, project)

    lakewright(*adopt)
    assert "Nothing to change" in lakewright("adopt", "orders", *adopt[2:]).stdout
    assert set(project.splitlines()) < set(file.read_text().splitlines())
    lakewright("ingest", "orders")
    printed = lakewright("read", "orders", "--columns", "Op,id,status", "--format", "csv").stdout
    assert printed.replace('"', "").split() == ["Op,id,status", "U,1,paid"]
