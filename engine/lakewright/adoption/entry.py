"""A table's entry for the project file is made from its contract and its former job's options."""

import re
from dataclasses import dataclass, field
from typing import Any

from lakewright.adoption import hudi, job_settings
from lakewright.config.document import escape_variables
from lakewright.config.table import TableContract
from lakewright.schema.meta import STREAMER_COLUMNS

_NAME, _PATH = "hoodie.table.name", "hoodie.base.path"
_KEPT_BY_ADOPTION = (
    *(_NAME, _PATH, hudi.TABLE_TYPE, "hoodie.write.table.version", hudi.CONCURRENCY),
    *(hudi.RECORD_KEY_FIELDS, hudi.KEY_GENERATOR, hudi.KEY_GENERATOR_TYPE, hudi.PARTITION_FIELDS, hudi.TIME_BASED),
    *(hudi.ORDERING, hudi.PAYLOAD, hudi.MERGE_MODE, hudi.MERGER, *hudi.DELETE_MARKER),
    *(hudi.INDEX, hudi.BUCKETS, hudi.BUCKET_COLUMNS),
    *(f"hoodie.datasource.write.{name}" for name in ("hive_style_partitioning", "partitionpath.", "drop.partition.")),
)

# What does not look like this may be a piece of a password that ran over its line.
_OPTION = re.compile(r"--[a-z][a-z-]{0,60}|[a-z]{1,20}(\.[\w-]{1,60}){1,12}", re.ASCII)
_WHY_UNUSED = {
    r"spark\.hadoop\.fs\.|fs\.": "give S3's address and keys as `storage_options`, or in the environment",
    r"spark\.|.*parallelism|hoodie\.(embed|memory|filesystem\.view|write\.markers|write\.buffer)": "there is no Spark",
    r"--(class|jars|packages|master|deploy-mode|files|name|driver|executor|num-exec)": "there is no Spark",
    r"hoodie\.write\.lock\.|hoodie\.clean\.failed\.": "we always use Hudi's storage lock, and roll back lazily",
    r"hoodie\.(compact|log\.compact|clean|clustering|archive|keep)|--disable-compaction": "we schedule services",
    r"hoodie\.(bloom|simple|record|global)\..*index|hoodie\.(bloom|simple|index)\.": "we look keys up in the files",
    r"hoodie\.metadata\.": "we keep only the metadata table's list of files",
    r"hoodie\.(parquet|logfile|copyonwrite)\.": "we choose the encoding of files, and compress with zstd",
    r"hoodie\.(keygen|bucket)\.|.*\.(hive_style_partitioning|urlencode|drop\.partition\.columns)$": (
        "only an adopted table keeps this"
    ),
    r"hoodie\.streamer\.schemaprovider\.|--schemaprovider-class": "columns come from the data, and from `columns`",
    r"auto\.offset\.reset|--checkpoint": "a new source starts at the earliest offset; `lakewright checkpoint` moves it",
    r"hoodie\.datasource\.write\.operation|hoodie\.combine\.|--filter-dupes": "every write keeps one row for a key",
    r"hoodie\.payload\.delete\.": "such rows would be kept; have a `transform` set `_hoodie_is_deleted` for them",
    r"hoodie\.metrics\.": "see `lakewright metrics`",
    r"hoodie\.datasource\.(hive_sync|meta)": "`catalog` has no such setting",
    r"ssl\.|sasl\.": "it is the Java client's; librdkafka's go under the Kafka `properties`",
}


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
    job = hudi.JobOptions(options)
    contract = job_settings.contract_of(job)
    if path := job.location(_PATH):
        job.notes.append("If the table exists, give these options to `lakewright adopt`, which makes the entry fit it.")
    settings = {"path": path} if path else {}
    return _entry(job.take(_NAME) or "table", settings | _contract_settings(contract), job, contract, writes=True)


def adopted_entry(
    name: str, location: str, contract: TableContract, options: hudi.Options, topic: str | None, writes: bool
) -> Entry:
    """Make the entry of an existing table. `topic` is the one that Hudi Streamer's checkpoint names."""
    job = hudi.JobOptions({hudi.TOPIC: topic, **options} if topic and writes else options)
    job.take(*(option for option in options if option.startswith(_KEPT_BY_ADOPTION)))
    if topic and job.options.get(hudi.TOPIC, topic) != topic:
        job.notes.append(
            f"The table's checkpoint is in the topic {topic}, not the job's, which is read from its start."
        )
    settings = {"path": escape_variables(location), **_contract_settings(contract), "version": contract.version}
    return _entry(name, settings, job, contract, writes)


def _entry(name: str, settings: dict[str, Any], job: hudi.JobOptions, contract: TableContract, writes: bool) -> Entry:
    is_debezium = not set(STREAMER_COLUMNS).isdisjoint(contract.ordering)
    sources = job_settings.source_of(job, is_debezium) if writes else {}
    if not contract.ordering and any(each.get("format") in ("debezium", "dms") for each in sources.values()):
        settings |= {"ordering": [], "merge": contract.merge}  # or such a source would order it by its own positions
    connections = hudi.without_empty({"catalog": job_settings.catalog_of(job), "sources": sources})
    settings |= job_settings.policy_of(job) | connections
    cleaning = job_settings.cleaning_of(job)
    name = re.sub(r"[^A-Za-z0-9_]+", "_", name)[:128] or "table"
    return Entry(name, settings, cleaning, _explain_unused(job.unused), tuple(job.notes))


def _contract_settings(contract: TableContract) -> dict[str, Any]:
    """Write a contract as a person would: no default but `type`, and no list around a single name."""
    settings = contract.model_dump(mode="json", exclude_defaults=True)
    settings |= {"type": contract.type, "merge": contract.merge}
    if contract.merge == ("event_time" if contract.ordering else "commit_time"):
        del settings["merge"]
    return {name: each[0] if isinstance(each, list) and len(each) == 1 else each for name, each in settings.items()}


def _explain_unused(names: list[str]) -> dict[str, str]:
    """Map each option's name to the reason. Values are never shown."""
    found = {
        name: next((why for start, why in _WHY_UNUSED.items() if re.match(start, name)), "we have no such setting")
        for name in filter(_OPTION.fullmatch, names)
    }
    if hidden := len(names) - len(found):
        found[f"{hidden} more"] = "not shown, since they do not look like options"
    return found
