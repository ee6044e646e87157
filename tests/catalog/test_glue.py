"""What a sync asks of Glue, and what happens when Glue refuses."""

import json
import threading
from pathlib import Path

import pytest

import lakewright as lw
from tests.catalog.glue import RefusalError
from tests.catalog.lake import orders

POLICY = Path(__file__).parents[2] / "deploy" / "iam-policy-glue.json"


def refusing(code, *operations):
    def interfere(operation, request):
        if operation in operations or not operations:
            raise RefusalError(code)

    return interfere


def regions(glue):
    return sorted(value for (value,) in glue.table("orders").partitions)


def test_a_commit_asks_only_about_what_is_new(lake, glue):
    lake.ingest(orders("eu", "us"))
    glue.server.reset()

    lake.ingest(orders("eu", seq=2))
    with lake.open() as project:
        project.upkeep("orders").run("cluster", sort_by="seq")
        project.upkeep("orders").run("clean", retain_commits=1)
    assert not glue.server.calls

    lake.ingest(orders("eu", "asia", seq=3))
    assert glue.server.calls == {"GetTable": 2, "BatchGetPartition": 1, "BatchCreatePartition": 1, "UpdateTable": 1}

    glue.server.reset()
    lake.ingest(orders("eu", seq=4, note=["new"]))
    assert (set(glue.server.calls), glue.table("orders").columns["note"]) == ({"GetTable", "UpdateTable"}, "string")


def test_a_partition_that_a_failed_sync_dropped_comes_back_when_it_is_written_again(lake, glue):
    lake.ingest(orders("eu", "us"))
    lake.table.delete_partitions(["region=us"])
    glue.server.interfere = refusing("AccessDeniedException", "UpdateTable")
    lake.ingest(orders("eu", seq=2))
    assert regions(glue) == ["eu"]

    glue.server.reset()
    lake.ingest(orders("us", seq=2))
    assert (regions(glue), glue.server.calls["GetPartitions"]) == (["eu", "us"], 0)


def test_an_entry_that_was_made_anew_and_left_empty_is_filled_by_the_retry(lake, glue):
    lake.ingest(orders("eu", "us"))
    glue.drop("orders")
    glue.server.interfere = refusing("AccessDeniedException", "BatchCreatePartition")
    with pytest.raises(lw.CatalogError):
        lake.sync()

    glue.server.reset()
    lake.ingest()
    assert regions(glue) == ["eu", "us"]


@pytest.mark.parametrize("version", [6, 9])
def test_commits_that_were_archived_before_any_sync_saw_them_are_not_missed(lake, glue, version):
    lake.configure(version=version)
    lake.ingest(orders("eu"))
    table = lake.table
    for seq, region in enumerate(["us", "eu", "eu"], 2):
        table.upsert(orders(region, seq=seq))
    table.maintenance.clean(retain_commits=1)
    table.maintenance.archive(keep_commits=1)
    assert len([each for each in table.history() if each.action == "commit"]) < 3

    lake.ingest(orders("eu", seq=9))
    assert regions(glue) == ["eu", "us"]


def test_a_failed_sync_spares_the_commit_shows_as_a_check_and_is_retried(lake, glue, clock, caplog):
    lake.ingest(orders("eu"))
    glue.server.interfere = refusing("AccessDeniedException", "BatchCreatePartition")

    assert len(lake.ingest(orders("us"))) == 1
    verdict, alerts = lake.check()
    assert "BatchCreatePartition failed (AccessDeniedException): access is denied" in verdict.cause
    assert ([alert.kind for alert in alerts], lake.table.scan().count()) == (["catalog_sync"], 2)
    assert "is behind" in caplog.text
    assert "key-of-the-host" not in caplog.text + verdict.cause

    lake.ingest()
    glue.server.reset()
    lake.ingest(orders("asia"))
    assert not glue.server.calls  # after two failures it rests

    clock.sleep(15)
    lake.ingest()
    verdict, alerts = lake.check()
    assert (regions(glue), verdict.passed, alerts) == (["asia", "eu", "us"], True, [])


def test_taking_the_catalog_out_of_the_project_ends_its_check_and_alert(lake, glue):
    glue.server.interfere = refusing("AccessDeniedException")
    lake.ingest(orders("eu"))
    assert lake.check()[1]
    lake.configure(catalog=None)
    assert lake.check() == (None, [])


def test_another_programs_commit_becomes_due_and_then_fails_the_check(lake, glue, clock):
    lake.ingest(orders("eu"))
    lake.table.upsert(orders("us"))
    assert lake.check()[0].passed
    clock.sleep(16 * 60)
    assert "has waited for its sync for 16m" in lake.check()[0].cause

    with lake.open() as project:
        assert project.due_syncs() == ["orders"]
        project.sync("orders", compare=False)
        assert (project.due_syncs(), regions(glue), lake.check()[0].passed) == ([], ["eu", "us"], True)

        glue.drop("orders")
        clock.sleep(24 * 3600)
        assert project.due_syncs() == ["orders"]
        assert project.sync("orders", compare=False).entries[0].created


def test_throttling_and_a_stale_version_are_tried_again(lake, glue):
    faults = {"CreateTable": "ThrottlingException", "UpdateTable": None}

    def interfere(operation, request):
        if operation in faults:
            if code := faults.pop(operation):
                raise RefusalError(code)
            glue.annotate("orders", "id", "Said meanwhile", {})

    glue.server.interfere = interfere
    lake.ingest(orders("eu"))
    assert (faults, lake.check()[0].passed) == ({}, True)
    assert (regions(glue), glue.comments("orders")) == (["eu"], {"id": "Said meanwhile"})


def test_a_batch_that_fails_for_one_partition_fails_the_sync(lake, glue):
    errors = [{"PartitionValues": ["eu"], "ErrorDetail": {"ErrorCode": "ResourceNumberLimitExceededException"}}]
    glue.server.interfere = lambda operation, request: operation == "BatchCreatePartition" and {"Errors": errors}
    lake.ingest(orders("eu"))
    assert "has reached a quota" in lake.check()[0].cause
    assert "last_commit_time_sync" not in glue.table("orders").parameters


@pytest.mark.slow
def test_a_catalog_that_never_answers_lets_the_writer_go_after_the_timeout(lake, glue):
    lake.configure(catalog={"timeout": "1s"})
    ended = threading.Event()
    glue.server.interfere = lambda operation, request: ended.wait(60) and None
    try:
        assert len(lake.ingest(orders("eu"))) == 1
    finally:
        ended.set()
    assert not lake.check()[0].passed
    assert sum(glue.server.calls.values()) <= 1


def test_a_commit_during_anothers_sync_is_taken_up_by_that_one(lake, glue):
    late = [orders("us")]

    def interfere(operation, request):
        if operation == "BatchCreatePartition" and late:
            lake.ingest(late.pop())

    glue.server.interfere = interfere
    lake.drop(orders("eu"))
    with lake.open() as project:
        next(project.ingest("orders"))
    assert regions(glue) == ["eu", "us"]


def test_hudis_entries_keep_their_view_and_their_spelling_of_values(lake, glue):
    lake.configure(type="merge_on_read")
    lake.ingest(orders("eu"))
    glue.edit(
        "orders",
        lambda t: t["StorageDescriptor"]["SerdeInfo"]["Parameters"].update({"hoodie.query.as.ro.table": "true"}),
    )
    places = {"a%2Fb": f"{lake.location}/region=a%2Fb", "archive": "s3://elsewhere/archive"}
    inputs = [{"Values": [value], "StorageDescriptor": {"Location": place}} for value, place in places.items()]
    glue.client.batch_create_partition(DatabaseName=glue.name, TableName="orders", PartitionInputList=inputs)

    lake.ingest(orders("a/b"))
    assert regions(glue) == ["a%2Fb", "archive", "eu"]
    assert glue.table("orders").input_format.endswith(".HoodieParquetInputFormat")


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        (lambda table: table.update(PartitionKeys=[]), r"has the partition keys \[\]"),
        (lambda t: t.update(Parameters={}) or t["StorageDescriptor"].update(InputFormat="Parquet"), "not .* a Hudi"),
    ],
)
def test_another_kind_of_table_in_the_same_folder_is_left_alone(lake, glue, change, refusal):
    lake.ingest(orders("eu"))
    glue.edit("orders", change)
    with pytest.raises(lw.CatalogError, match=refusal):
        lake.sync()


@pytest.mark.parametrize(
    ("endpoint", "key"), [({}, "key-of-the-lake"), ({"endpoint_url": "http://127.0.0.1:1"}, "key-of-the-host")]
)
def test_storage_keys_are_used_only_if_they_are_for_aws(lake, glue, endpoint, key):
    lake.configure(top={"storage_options": {"key": "key-of-the-lake", "secret": "dummy", **endpoint}})
    lake.ingest(orders("eu"))
    assert glue.server.keys == {key}


def test_the_iam_policy_names_exactly_what_a_sync_calls(lake, glue):
    lake.ingest(orders("eu", "us", place=[{"city": "Oslo"}] * 2))
    lake.table.delete_partitions(["region=us"])
    lake.ingest(orders("asia"))
    lake.ingest(orders("asia", seq=2, place=[{"zip": "0150"}]))

    # AWS checks a batch of updates against the action for one.
    called = {f"glue:{operation}".replace("BatchUpdate", "Update") for operation in glue.server.calls}
    assert called == set(json.loads(POLICY.read_text())["Statement"][0]["Action"])


@pytest.mark.s3
def test_an_s3a_table_is_registered_at_s3_locations(lake, glue, s3):
    s3a = s3.replace("s3:", "s3a:")
    lake.configure(path=s3a)
    lake.ingest(orders("eu"))
    table = glue.table("orders")
    assert (table.location, table.partitions) == (s3, {("eu",): f"{s3}/region=eu"})
    assert table.serde_parameters["path"] == s3a

    glue.edit("orders", lambda table: table["StorageDescriptor"].update(Location=f"{s3a}/"))
    stale = {"Values": ["eu"], "StorageDescriptor": {"Location": f"{s3a}/region=eu"}}
    glue.client.update_partition(
        DatabaseName=glue.name, TableName="orders", PartitionValueList=["eu"], PartitionInput=stale
    )
    lake.sync()
    assert (glue.table("orders").location, glue.table("orders").partitions) == (s3, table.partitions)
