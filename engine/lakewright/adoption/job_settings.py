"""A job's options become our settings. No secret is copied: a variable takes its place."""

import re
from typing import Any

from lakewright.adoption import hudi
from lakewright.adoption.indexes import is_global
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

_SOURCE = "hoodie.streamer.source."

_FORMAT_OF_CLASS = {"Debezium": "debezium", "Avro": "avro", "Json": "json", "Parquet": "parquet", "Csv": "csv"}
_SAME_IN_LIBRDKAFKA = ("security.protocol", "sasl.mechanism", "ssl.endpoint.identification.algorithm", "client.id")
_KNOWN_TRANSFORMERS = ("SqlQueryBasedTransformer", "AWSDmsTransformer")


def contract_of(job: hudi.JobOptions) -> TableContract:
    """Return the contract of a new table that behaves as the job's does."""
    if not (key := job.names(hudi.RECORD_KEY_FIELDS)):
        raise ConfigError(f"The options name no key. Add {hudi.RECORD_KEY_FIELDS}, or give them to `lakewright adopt`.")
    stated = {name: job.take(name) for name in (hudi.ORDERING, hudi.PAYLOAD)}
    stated["hoodie.record.merge.mode"] = job.take(hudi.MERGE_MODE)
    merging = infer_merge(MergeSettings.of("The job", 9, hudi.without_empty(stated)))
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


def _partition_by(job: hudi.JobOptions) -> list[str]:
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


def policy_of(job: hudi.JobOptions) -> dict[str, Any]:
    def size(count: int | None) -> int | str | None:
        return f"{count >> 20}MiB" if count and not count % 2**20 else count

    def duration(name: str, unit: str) -> str | None:
        count = job.number(name)
        return None if not count else f"{count}{unit}" if count < 10**5 or unit != "s" else f"{count // 3600}h"

    order = job.take("hoodie.layout.optimize.strategy").lower()
    expires = job.take("hoodie.partition.ttl.inline").lower() == "true"
    if expires and job.take(f"{_TTL}partition.selected", f"{_TTL}class"):
        job.notes.append("The job chooses which partitions may expire. `partition_ttl` is for all, so we left it out.")
        expires = False
    policy = {
        "max_file_size": size(job.number("hoodie.parquet.max.file.size")),
        "small_file_limit": size(job.limit("hoodie.parquet.small.file.limit")),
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


def cleaning_of(job: hudi.JobOptions) -> dict[str, Any]:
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


def catalog_of(job: hudi.JobOptions) -> dict[str, str]:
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
    return hudi.without_empty(catalog)


def source_of(job: hudi.JobOptions, is_debezium: bool) -> dict[str, Any]:
    """Return the entry's `sources`, which are empty if we have no source like the job's."""
    source_class = job.options.get("--source-class", "").rpartition(".")[2]
    class_format = next((name for word, name in _FORMAT_OF_CLASS.items() if word in source_class), None)
    transformers = job.options.get("--transformer-class", "")
    if hudi.TOPIC in job.options and (not source_class or (class_format and "DFS" not in source_class)):
        is_debezium = is_debezium or "Debezium" in job.options.get(hudi.PAYLOAD, "")
        name, source = "stream", _kafka_source(job, "debezium" if is_debezium else class_format)
    elif f"{_SOURCE}dfs.root" in job.options and (
        not source_class or (class_format not in (None, "avro") and "DFS" in source_class)
    ):
        is_dms = "AWSDms" in job.options.get(hudi.PAYLOAD, "") + transformers
        name, source = "files", _files_source(job, "dms" if is_dms else class_format)
    else:
        if source_class:
            job.notes.append("We have no source like the job's, so the entry has none.")
        return {}
    job.take("--source-class", "--transformer-class")
    if query := job.take("hoodie.streamer.transformer.sql"):
        source["transform"] = query.replace("<SRC>", "source")
        job.notes.append("The `transform` was Spark's SQL, and is now DuckDB's. `lakewright validate` tries it.")
    if any(each and not each.strip().endswith(_KNOWN_TRANSFORMERS) for each in transformers.split(",")):
        job.notes.append("The job has a transformer that we cannot run. Write what it does as the `transform`.")
    return {name: source}


def _files_source(job: hudi.JobOptions, format: str | None) -> dict[str, Any]:
    root = job.location(f"{_SOURCE}dfs.root").rstrip("/")
    source: dict[str, Any] = {"files": f"{root}/**/*", "format": format, "max_batch_size": job.limit("--source-limit")}
    if format == "csv":
        source["delimiter"] = job.take("hoodie.streamer.csv.sep") or None
    return hudi.without_empty(source)


def _kafka_source(job: hudi.JobOptions, format: str | None) -> dict[str, Any]:
    servers = re.sub(r"[^,]*@", "", job.take("bootstrap.servers"))
    kafka = {
        "bootstrap_servers": servers or "${KAFKA_BOOTSTRAP_SERVERS}",
        "topic": job.take(hudi.TOPIC),
        "group": job.take("group.id"),
        "properties": _client_properties(job),
        "schema_registry": _registry(job),
    }
    if format is None:
        is_avro = "Avro" in job.options.get(f"{_SOURCE}kafka.value.deserializer.class", "")
        format = "avro" if is_avro or "schema.registry.url" in job.options else "json"
        job.notes.append(f"Nothing says how the topic's messages are encoded. We take {format}: check `format`.")
    max_rows = job.limit("--source-limit", "hoodie.streamer.kafka.source.maxEvents")
    if hudi.is_on(job.options, f"{_SOURCE}kafka.append.offsets"):
        job.notes.append("We do not fill the _hoodie_kafka_source_* columns: they are null in the rows that we write.")
    return hudi.without_empty({"kafka": hudi.without_empty(kafka), "format": format, "max_batch_rows": max_rows})


def _client_properties(job: hudi.JobOptions) -> dict[str, str]:
    properties = {name: job.take(name) for name in _SAME_IN_LIBRDKAFKA if name in job.options}
    if login := job.take("sasl.jaas.config"):
        if re.search(r"(Plain|Scram)LoginModule", login):
            properties |= {"sasl.username": "${KAFKA_USERNAME}", "sasl.password": "${KAFKA_PASSWORD}"}
        else:
            job.notes.append("The job logs in to Kafka by a Java module. Give librdkafka's `sasl.*` properties.")
    if job.options.get("ssl.truststore.type", "").upper() == "PEM" and "ssl.truststore.location" in job.options:
        properties["ssl.ca.location"] = job.take("ssl.truststore.location", "ssl.truststore.type")
    if {"ssl.truststore.location", "ssl.keystore.location"}.intersection(job.unused):
        job.notes.append(
            "We read no Java key store. Export it as PEM files, and name them in the Kafka `properties` "
            "ssl.ca.location, ssl.certificate.location and ssl.key.location."
        )
    return properties


def _registry(job: hudi.JobOptions) -> dict[str, str] | str:
    given = job.take("schema.registry.url", "hoodie.streamer.schemaprovider.registry.url")
    without_login = re.sub(r"(?s)(?<=://).*@", "", given)
    url = re.split(r"/subjects/|[?#,]", without_login)[0]
    login = job.take("basic.auth.user.info", "schema.registry.basic.auth.user.info", "basic.auth.credentials.source")
    if url and (login or without_login != given):
        return {"url": url, "username": "${SCHEMA_REGISTRY_USERNAME}", "password": "${SCHEMA_REGISTRY_PASSWORD}"}
    if url and job.take("bearer.auth.token"):
        return {"url": url, "token": "${SCHEMA_REGISTRY_TOKEN}"}
    return url
