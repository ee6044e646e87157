"""A job's options become our settings: the contract, the policy, cleaning and the catalog."""

import re
from typing import Any

from lakewright.adoption import hudi
from lakewright.adoption.indexes import is_global
from lakewright.adoption.job import JobOptions
from lakewright.adoption.merge_rule import infer_merge
from lakewright.config.table import TableContract, TablePolicy, validated
from lakewright.errors import ConfigError
from lakewright.format.merge_settings import MergeSettings
from lakewright.schema.meta import BINLOG_COLUMNS, BINLOG_SEQUENCE

_SYNC, _TTL = "hoodie.datasource.hive_sync.", "hoodie.partition.ttl.strategy."
_RETENTIONS = {
    "KEEP_LATEST_COMMITS": ("retain_commits", "hoodie.clean.commits.retained", 10),
    "KEEP_LATEST_FILE_VERSIONS": ("retain_versions", "hoodie.clean.fileversions.retained", 3),
    "KEEP_LATEST_BY_HOURS": ("retain", "hoodie.clean.hours.retained", 24),
}


def contract_of(job: JobOptions) -> TableContract:
    """Return the contract of a new table that behaves as the job's does."""
    if not (key := job.names(hudi.RECORD_KEY_FIELDS)):
        raise ConfigError(f"The options name no key. Add {hudi.RECORD_KEY_FIELDS}, or give them to `lakewright adopt`.")
    stated = {
        hudi.ORDERING: job.take(hudi.ORDERING),
        hudi.PAYLOAD: job.take(hudi.PAYLOAD),
        "hoodie.record.merge.mode": job.take(hudi.MERGE_MODE),
    }
    merging = infer_merge(MergeSettings.of("The job", 9, {name: value for name, value in stated.items() if value}))
    index, partition_by = job.take(hudi.INDEX).upper(), _partition_by(job)
    buckets = (job.number(hudi.BUCKETS) or 256) if index == "BUCKET" else None
    is_non_blocking = job.take(hudi.CONCURRENCY).upper().startswith("NON_BLOCKING")
    return validated(
        TableContract,
        key=key,
        ordering=BINLOG_COLUMNS if merging.ordering == (BINLOG_SEQUENCE,) else merging.ordering,  # as in version 9
        partition_by=partition_by,
        type=job.take(hudi.TABLE_TYPE).lower() or None,
        merge=merging.rule,
        key_scope="table" if not buckets and (is_global(index) or not partition_by) else "partition",
        buckets=buckets,
        concurrency="non_blocking" if is_non_blocking else None,
        version=job.number("hoodie.write.table.version", "hoodie.table.version"),
    )


def _partition_by(job: JobOptions) -> list[str]:
    generator, entries = job.take(hudi.KEY_GENERATOR_TYPE, hudi.KEY_GENERATOR).upper(), []
    for name, _, kind in (entry.partition(":") for entry in job.names(hudi.PARTITION_FIELDS)):
        if "TIMESTAMP" in (kind.upper() or generator):
            pattern = re.sub("'.*?'", "", job.take(f"{hudi.TIME_BASED}output.dateformat"))
            units = {"hour": "Hh", "day": "dD", "month": "M", "year": "yY"}
            unit = next((unit for unit, letters in units.items() if set(letters) & set(pattern)), "day")
            name = f"{unit}({name})"
            job.notes.append(f"{name} needs a column of timestamps or dates, and its folders are in UTC.")
        entries.append(name)
    return [] if "NONPARTITION" in generator.replace("_", "") else entries


def policy_of(job: JobOptions) -> dict[str, Any]:
    def duration(name: str, unit: str) -> str | None:
        count = job.number(name)
        return None if not count else f"{count}{unit}" if count < 10**5 or unit != "s" else f"{count // 3600}h"

    order = job.take("hoodie.layout.optimize.strategy").lower()
    expires = job.take("hoodie.partition.ttl.inline").lower() == "true"
    if expires and job.take(f"{_TTL}partition.selected", f"{_TTL}class"):
        job.notes.append("The job chooses which partitions may expire. `partition_ttl` is for all, so we left it out.")
        expires = False
    policy = {
        "max_file_size": _size_setting(job.number("hoodie.parquet.max.file.size")),
        "small_file_limit": _size_setting(job.limit("hoodie.parquet.small.file.limit")),
        "compact_after_commits": job.number("hoodie.compact.inline.max.delta.commits"),
        "compact_after": duration("hoodie.compact.inline.max.delta.seconds", "s"),
        "sort_by": job.names("hoodie.clustering.plan.strategy.sort.columns") or None,
        "sort_order": {"z-order": "z", "zorder": "z"}.get(order, order) or None,
        "partition_ttl": duration(f"{_TTL}days.retain", "d") if expires else None,
        "timeline_commits": job.number("hoodie.keep.min.commits"),
        "metadata_table": job.take("hoodie.metadata.enable").lower() == "true" or None,
        "lock_expiry": duration("hoodie.write.lock.storage.validity.timeout.secs", "s"),
    }
    validated(TablePolicy, **policy)
    policy["workload"] = "constant" if job.take("--continuous") else None
    policy["commit_interval"] = duration("--min-sync-interval-seconds", "s")
    return {name: value for name, value in policy.items() if value is not None}


def _size_setting(count: int | None) -> int | str | None:
    return f"{count >> 20}MiB" if count and not count % 2**20 else count


def cleaning_of(job: JobOptions) -> dict[str, Any]:
    """Return the project's `cleaning`. As in Hudi, a count that is given alone implies its policy."""
    if job.options.get("hoodie.clean.automatic", "").lower() == "false":
        job.notes.append("The job does not clean, but our nightly cleaning will. Set `cleaning` to keep enough.")
    implied = next((policy for policy, (_, option, _) in _RETENTIONS.items() if option in job.options), "")
    if not (policy := job.take("hoodie.clean.policy").upper() or implied):
        return {}
    if policy not in _RETENTIONS:
        raise ConfigError(f"hoodie.clean.policy must be one of {', '.join(_RETENTIONS)}. Correct it.")
    name, option, default = _RETENTIONS[policy]
    count = job.number(option) or default
    return {name: f"{count}h" if name == "retain" else count}


def catalog_of(job: JobOptions) -> dict[str, str]:
    switches = ("hoodie.datasource.meta.sync.enable", f"{_SYNC}enable")
    if not any(job.take(name).lower() == "true" for name in switches):
        return {}
    if "Glue" in job.take("hoodie.meta.sync.client.tool.class"):
        catalog = {"type": "glue", "catalog_id": job.take("hoodie.datasource.meta.sync.glue.catalogId")}
    elif uris := job.take(f"{_SYNC}metastore.uris", "spark.hadoop.hive.metastore.uris"):
        catalog = {"type": "hive", "uri": re.sub(r"(?<=://)[^,]*@", "", uris)}
    else:
        job.notes.append("The job syncs to its cluster's catalog, which it does not name. Give the table a `catalog`.")
        return {}
    catalog |= {"database": job.take(f"{_SYNC}database", "hoodie.database.name"), "table": job.take(f"{_SYNC}table")}
    return {name: value for name, value in catalog.items() if value}
