"""The job that wrote a table has Hudi's options, many of which Hudi has renamed. We use their present names."""

import re
from collections.abc import Mapping
from typing import Any

from lakewright.errors import ConfigError

Options = Mapping[str, str]

INDEX = "hoodie.index.type"
BUCKETS = "hoodie.bucket.index.num.buckets"
BUCKET_COLUMNS = "hoodie.bucket.index.hash.field"
PAYLOAD = "hoodie.datasource.write.payload.class"
ORDERING = "hoodie.table.ordering.fields"
KEY_GENERATOR = "hoodie.datasource.write.keygenerator.class"
KEY_GENERATOR_TYPE = "hoodie.datasource.write.keygenerator.type"
RECORD_KEY_FIELDS = "hoodie.datasource.write.recordkey.field"
TABLE_TYPE = "hoodie.datasource.write.table.type"
MERGE_MODE = "hoodie.write.record.merge.mode"
MERGER = "hoodie.record.merge.strategy.id"
DELETE_MARKER = ("hoodie.payload.delete.field", "hoodie.payload.delete.marker")
PARTITION_FIELDS = "hoodie.datasource.write.partitionpath.field"
CONCURRENCY = "hoodie.write.concurrency.mode"
TOPIC = "hoodie.streamer.source.kafka.topic"
TIME_BASED = "hoodie.keygen.timebased."

_OLD_PREFIXES = {
    "spark.hadoop.hoodie.": "hoodie.",
    "spark.hoodie.": "hoodie.",
    "hoodie.deltastreamer.keygen.": "hoodie.keygen.",
    "hoodie.deltastreamer.": "hoodie.streamer.",
    "hoodie.cleaner.": "hoodie.clean.",
}
_OLD_NAMES = {
    "hoodie.datasource.write.precombine.field": ORDERING,
    "hoodie.table.precombine.field": ORDERING,
    "hoodie.table.recordkey.fields": RECORD_KEY_FIELDS,
    "hoodie.table.partition.fields": PARTITION_FIELDS,
    "hoodie.table.keygenerator.class": KEY_GENERATOR,
    "hoodie.table.keygenerator.type": KEY_GENERATOR_TYPE,
    "hoodie.table.type": TABLE_TYPE,
    "hoodie.datasource.write.storage.type": TABLE_TYPE,
    "hoodie.datasource.write.table.name": "hoodie.table.name",
    "hoodie.compaction.payload.class": PAYLOAD,
    "hoodie.record.merge.mode": MERGE_MODE,
    "hoodie.write.record.merge.strategy.id": MERGER,
    "hoodie.datasource.write.record.merger.strategy": MERGER,
    "hoodie.clean.policy.failed.writes": "hoodie.clean.failed.writes.policy",
    "metadata.broker.list": "bootstrap.servers",
}


def present_name(name: str) -> str:
    for old, new in _OLD_PREFIXES.items():
        if name.startswith(old):
            name = new + name.removeprefix(old)
    return _OLD_NAMES.get(name, name)


def by_present_name(options: Mapping[str, object]) -> dict[str, str]:
    """Rename the options. As in Hudi, the present name beats an old one, and an empty value counts as unset."""
    texts = {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in options.items()}
    old_first = sorted(texts, key=lambda name: present_name(name) == name)
    return {present_name(name): texts[name].strip() for name in old_first if texts[name].strip()}


def is_on(options: Options, name: str) -> bool:
    return options.get(name, "").lower() == "true"


def whole_number(options: Options, name: str) -> int | None:
    if (text := options.get(name)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ConfigError(f"{name} must be a whole number, not {text!r:.40}. Correct it.")
    return int(text)


def without_empty(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value}


class JobOptions:
    """This hands out a job's options, and keeps track of which were used and of what the user should know."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.notes: list[str] = []
        self._used: set[str] = set()

    def take(self, *names: str) -> str:
        """Return the first of these options that is set, or empty text, and mark them all as used."""
        self._used.update(names)
        return next((self.options[name] for name in names if name in self.options), "")

    def location(self, name: str) -> str:
        """Return a location without the access keys that an old S3 URL may hold."""
        return re.sub(r"^(\w+://)[^:/@]*:[^@]*@", r"\1", self.take(name))

    def number(self, *names: str) -> int | None:
        self.take(*names)
        return next((whole_number(self.options, name) for name in names if name in self.options), None)

    def limit(self, *names: str) -> int | None:
        """Return a limit. To Hudi -1 is the same as 0, and Java's largest number means that there is none."""
        text = self.take(*names)
        return 0 if text == "-1" else None if text == str(2**63 - 1) else self.number(*names)

    def names(self, name: str) -> list[str]:
        return [each.strip() for each in self.take(name).split(",") if each.strip()]

    @property
    def unused(self) -> list[str]:
        return sorted(self.options.keys() - self._used)
