"""Hudi Streamer's source becomes one of ours. No secret is copied: a variable takes its place."""

import re
from typing import Any

from lakewright.adoption import hudi
from lakewright.adoption.job import JobOptions, is_on

_SOURCE = "hoodie.streamer.source."
TOPIC = f"{_SOURCE}kafka.topic"

_FORMAT_OF_CLASS = {"Debezium": "debezium", "Avro": "avro", "Json": "json", "Parquet": "parquet", "Csv": "csv"}
_SAME_IN_LIBRDKAFKA = ("security.protocol", "sasl.mechanism", "ssl.endpoint.identification.algorithm", "client.id")
_KNOWN_TRANSFORMERS = ("SqlQueryBasedTransformer", "AWSDmsTransformer")


def source_of(job: JobOptions, is_debezium: bool) -> dict[str, Any]:
    """Return the entry's `sources`, which are empty if we have no source like the job's."""
    source_class = job.options.get("--source-class", "").rpartition(".")[2]
    class_format = next((name for word, name in _FORMAT_OF_CLASS.items() if word in source_class), None)
    transformers = job.options.get("--transformer-class", "")
    if TOPIC in job.options and (not source_class or (class_format and "DFS" not in source_class)):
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


def _files_source(job: JobOptions, format: str | None) -> dict[str, Any]:
    root = job.location(f"{_SOURCE}dfs.root").rstrip("/")
    source: dict[str, Any] = {"files": f"{root}/**/*", "format": format, "max_batch_size": job.limit("--source-limit")}
    if format == "csv":
        source["delimiter"] = job.take("hoodie.streamer.csv.sep") or None
    return {name: value for name, value in source.items() if value}


def _kafka_source(job: JobOptions, format: str | None) -> dict[str, Any]:
    servers = re.sub(r"[^,]*@", "", job.take("bootstrap.servers"))
    kafka = {
        "bootstrap_servers": servers or "${KAFKA_BOOTSTRAP_SERVERS}",
        "topic": job.take(TOPIC),
        "group": job.take("group.id"),
        "properties": _client_properties(job),
        "schema_registry": _registry(job),
    }
    if format is None:
        is_avro = "Avro" in job.options.get(f"{_SOURCE}kafka.value.deserializer.class", "")
        format = "avro" if is_avro or "schema.registry.url" in job.options else "json"
        job.notes.append(f"Nothing says how the topic's messages are encoded. We take {format}: check `format`.")
    source = {
        "kafka": {name: value for name, value in kafka.items() if value},
        "format": format,
        "max_batch_rows": job.limit("--source-limit", "hoodie.streamer.kafka.source.maxEvents"),
    }
    if is_on(job.options, f"{_SOURCE}kafka.append.offsets"):
        job.notes.append("We do not fill the _hoodie_kafka_source_* columns: they are null in the rows that we write.")
    return {name: value for name, value in source.items() if value}


def _client_properties(job: JobOptions) -> dict[str, str]:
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


def _registry(job: JobOptions) -> dict[str, str] | str:
    given = job.take("schema.registry.url", "hoodie.streamer.schemaprovider.registry.url")
    without_login = re.sub(r"(?s)(?<=://).*@", "", given)
    url = re.split(r"/subjects/|[?#,]", without_login)[0]
    login = job.take("basic.auth.user.info", "schema.registry.basic.auth.user.info", "basic.auth.credentials.source")
    if url and (login or without_login != given):
        return {"url": url, "username": "${SCHEMA_REGISTRY_USERNAME}", "password": "${SCHEMA_REGISTRY_PASSWORD}"}
    if url and job.take("bearer.auth.token"):
        return {"url": url, "token": "${SCHEMA_REGISTRY_TOKEN}"}
    return url
