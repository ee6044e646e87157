"""Adoption has these effects on a table's other writers and its readers."""

from collections.abc import Iterator

from lakewright.adoption import hudi
from lakewright.adoption.job import by_present_name, present_name
from lakewright.format.interop_state import TopicOffsets
from lakewright.format.properties import TableProperties
from lakewright.metadata.properties import unmaintained_indexes
from lakewright.schema.meta import DEBEZIUM_OPERATION
from lakewright.snapshot.snapshot import Snapshot

_LOCK, _ORDERING_FIELD = "hoodie.write.lock.provider", "hoodie.payload.ordering.field"
_SHARED_LOCK, _FAILED_WRITES = "StorageBasedLockProvider", "hoodie.cleaner.policy.failed.writes"
_PURPOSES = {
    hudi.CONCURRENCY: "Spark checks its commits against ours",
    _LOCK: "the lock that this mode needs",
    _FAILED_WRITES: "Spark leaves our unfinished commits alone",
    "hoodie.write.auto.upgrade": "a newer Hudi does not upgrade the table",
    "hoodie.write.table.version": "the version that it keeps",
    _ORDERING_FIELD: "Spark's compaction lets the newer row win",
}


def write_options(adopted: TableProperties, job_options: hudi.Options) -> dict[str, str]:
    """Return the options that keep Spark from harming our work, but none that its job sets: that would fail it."""
    options, ordering = adopted.sharing_options, adopted.merging.ordering
    needs_the_field = adopted.dialect.logs_merge_by_ordering_field and adopted.contract.type == "merge_on_read"
    if needs_the_field and ordering == adopted.contract.ordering != ():
        options[_ORDERING_FIELD] = ordering[0]
    stated = {*by_present_name(adopted.values), *job_options}
    return {name: value for name, value in options.items() if name in _PURPOSES and present_name(name) not in stated}


def changes(
    before: Snapshot, adopted: TableProperties, spark_options: hudi.Options, checkpoint: str | None
) -> Iterator[str]:
    """Describe, a paragraph each, what adoption changes."""
    if adopted.values != before.properties.values:
        yield "hoodie.properties records what we learnt, under `lakewright.`. Hudi ignores it."
    for name, value in spark_options.items():
        yield f"It gains {name}={value}: {_PURPOSES[name]}."
    if spark_options:
        yield (
            "Spark takes these as write options. A job that gives one another value fails with `Config conflict`: "
            "take it out of the job, or first show us the job's options, and we leave it to the job."
        )
    if indexes := unmaintained_indexes(adopted):
        yield (
            f"Our first commit or service drops {', '.join(indexes)} from the metadata table, and keeps its files. "
            "Spark builds them again at its next write, if its options ask for them."
        )
    timeline = before.timeline
    for each in timeline.pending("clustering", "replacecommit"):
        if each not in timeline.unfinished_writes and not timeline.is_revocable(each):
            yield (
                f"Our writes to the files of the clustering {each.requested} are refused while it is pending. Let the "
                "job finish it, or remove it with `lakewright rollback --outside`."
            )
    if checkpoint and not (adopted.adopted and adopted.adopted.write_refusal):
        yield from _checkpoint_notes(before, checkpoint)


def _checkpoint_notes(snapshot: Snapshot, checkpoint: str) -> Iterator[str]:
    if not (offsets := TopicOffsets.parse(checkpoint)):
        yield (
            "Hudi Streamer's checkpoint is not one of Kafka's, so a source of ours starts from its beginning. "
            "To start it later, use `lakewright checkpoint`."
        )
        return
    yield (
        f"A source on the topic {offsets.topic} goes on from Hudi Streamer's checkpoint, now {checkpoint:.200}, and "
        "keeps that up to date. Stop Hudi Streamer first."
    )
    if DEBEZIUM_OPERATION in snapshot.schema.names:
        yield (
            "That source adds columns of its own, such as _lakewright_position. To go back to Hudi Streamer, give it "
            "hoodie.write.set.null.for.missing.columns=true."
        )


def locking_notes(adopted: TableProperties, job_options: hudi.Options, spark_options: hudi.Options) -> Iterator[str]:
    """Say what the job needs if it is to go on writing beside us."""
    settings = by_present_name({**spark_options, **adopted.values}) | dict(job_options)
    is_single_writer = settings.get(hudi.CONCURRENCY, "single_writer").lower() == "single_writer"
    is_eager = settings.get(present_name(_FAILED_WRITES), "").upper() == "EAGER"
    if is_single_writer or is_eager or not settings.get(_LOCK, "").endswith(_SHARED_LOCK):
        yield "The job shares no lock with us. Stop it, or let the two take turns in a window."
    elif _LOCK in spark_options:
        yield f"If the job goes on, it needs Hudi 1.0.2 or later and the hudi-aws bundle, for {_SHARED_LOCK}."
