"""Many of Hudi's options have no effect here, each for a reason that the user is told."""

import re
from collections.abc import Iterable

# What does not look like this may be a piece of a password that ran over its line.
_OPTION = re.compile(r"--[a-z][a-z-]{0,60}|[a-z]{1,20}(\.[\w-]{1,60}){1,12}", re.ASCII)
_REASONS = {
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


def explain_unused(names: Iterable[str]) -> dict[str, str]:
    """Map each option's name to the reason. Values are never shown."""
    names = list(names)
    found = {
        name: next((reason for start, reason in _REASONS.items() if re.match(start, name)), "we have no such setting")
        for name in filter(_OPTION.fullmatch, names)
    }
    if hidden := len(names) - len(found):
        found[f"{hidden} more"] = "not shown, since they do not look like options"
    return found
