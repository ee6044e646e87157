"""A table's entry for the project file is made from its contract and its former job's options."""

import re
from dataclasses import dataclass, field
from typing import Any

from lakewright.adoption import hudi, job_table
from lakewright.adoption.job import JobOptions
from lakewright.adoption.job_source import TOPIC, source_of
from lakewright.adoption.no_effect import explain_unused
from lakewright.config.document import escape_variables
from lakewright.config.table import TableContract
from lakewright.schema.meta import STREAMER_COLUMNS

_NAME, _PATH = "hoodie.table.name", "hoodie.base.path"
_KEPT_BY_ADOPTION = (
    *(
        hudi.RECORD_KEY_FIELDS,
        hudi.ORDERING,
        hudi.PARTITION_FIELDS,
        hudi.TABLE_TYPE,
        hudi.PAYLOAD,
        hudi.MERGE_MODE,
        hudi.INDEX,
        hudi.BUCKETS,
        hudi.BUCKET_COLUMNS,
    ),
    *(
        hudi.KEY_GENERATOR,
        hudi.KEY_GENERATOR_TYPE,
        hudi.TIME_BASED,
        hudi.CONCURRENCY,
        _NAME,
        _PATH,
        "hoodie.write.table.version",
    ),
    *(hudi.MERGER, *hudi.DELETE_MARKER),
    *(f"hoodie.datasource.write.{name}" for name in ("hive_style_partitioning", "partitionpath.", "drop.partition.")),
)


@dataclass(frozen=True, slots=True)
class Entry:
    """An entry's `settings` go under `tables`, by its `name`. Its `cleaning` is a setting of the whole project."""

    name: str
    settings: dict[str, Any]
    cleaning: dict[str, Any] = field(default_factory=dict)
    no_effect: dict[str, str] = field(default_factory=dict)  # the job's options that we do not use, and why
    notes: tuple[str, ...] = ()


def imported_entry(options: hudi.Options) -> Entry:
    """Make the entry of a table that we will create."""
    job = JobOptions(options)
    contract = job_table.contract_of(job)
    if path := job.location(_PATH):
        job.notes.append("If the table exists, give these options to `lakewright adopt`, which makes the entry fit it.")
    settings = {"path": path} if path else {}
    return _entry(job.take(_NAME) or "table", settings | _contract_settings(contract), job, contract, writes=True)


def adopted_entry(
    name: str, location: str, contract: TableContract, options: hudi.Options, topic: str | None, writes: bool
) -> Entry:
    """Make the entry of an existing table. `topic` is the one that Hudi Streamer's checkpoint names."""
    job = JobOptions({TOPIC: topic, **options} if topic and writes else options)
    job.take(*(option for option in options if option.startswith(_KEPT_BY_ADOPTION)))
    if topic and job.options.get(TOPIC, topic) != topic:
        job.notes.append(
            f"The table's checkpoint is in the topic {topic}, not the job's, which is read from its start."
        )
    path = escape_variables(location)
    return _entry(
        name, {"path": path, **_contract_settings(contract), "version": contract.version}, job, contract, writes
    )


def _entry(name: str, settings: dict[str, Any], job: JobOptions, contract: TableContract, writes: bool) -> Entry:
    is_debezium = not set(STREAMER_COLUMNS).isdisjoint(contract.ordering)
    sources = source_of(job, is_debezium) if writes else {}
    if not contract.ordering and any(each.get("format") in ("debezium", "dms") for each in sources.values()):
        settings |= {"ordering": [], "merge": contract.merge}  # or such a source would order it by its own positions
    connections = {"catalog": job_table.catalog_of(job), "sources": sources}
    settings |= job_table.policy_of(job) | {key: value for key, value in connections.items() if value}
    cleaning = job_table.cleaning_of(job)
    name = re.sub(r"[^A-Za-z0-9_]+", "_", name)[:128] or "table"
    return Entry(name, settings, cleaning, explain_unused(job.unused), tuple(job.notes))


def _contract_settings(contract: TableContract) -> dict[str, Any]:
    """Write a contract as a person would: no default but `type`, and no list around a single name."""
    settings = contract.model_dump(mode="json", exclude_defaults=True) | {
        "type": contract.type,
        "merge": contract.merge,
    }
    if contract.merge == ("event_time" if contract.ordering else "commit_time"):
        del settings["merge"]
    return {
        name: value[0] if isinstance(value, list) and len(value) == 1 else value for name, value in settings.items()
    }
