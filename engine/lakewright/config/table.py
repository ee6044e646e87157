"""A table is defined by its contract, which is fixed for life, and its policy, which is not."""

import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Any, Literal, NamedTuple, Self, TypedDict, TypeVar

from pydantic import BaseModel, BeforeValidator, ByteSize, Field, PositiveInt, ValidationError, model_validator

from lakewright.config.conventions import Conventions
from lakewright.config.merge_rules import MERGE_RULES, MergeRuleSpec, default_merge_rule, merge_rule_spec
from lakewright.config.values import Duration, OneOrMany, require
from lakewright.errors import ConfigError

TableType = Literal["copy_on_write", "merge_on_read"]
KeyScope = Literal["table", "partition"]
Concurrency = Literal["optimistic", "non_blocking"]
SortOrder = Literal["linear", "z", "hilbert"]
PartitionAge = Literal["last_write", "date"]
OutsideWriters = Literal["detect", "take_turns"]
Strategy = Literal["overwrite", "ignore", "increment", "append", "union", "max", "min"]

RETENTIONS = ("retain", "retain_commits", "retain_versions")
ONE_RETENTION = "set only one of `retain`, `retain_commits` and `retain_versions`"

_BY_TIME = re.compile(r"(year|month|day|hour)\((.+)\)")
_OUR_CONVENTIONS = Conventions()
_USERS_RULE = re.compile(r"[\w.]+:[\w.-]+")
_NOT_A_RULE = f"should be {', '.join(MERGE_RULES)} or your own MergeRule (module:Class in a file)"
_WRITABLE = require(lambda version: version in (6, 8, 9), "we write tables of version 6, 8 or 9; choose one of those")
_DISTINCT = require(lambda names: len(set(names)) == len(names), "a column is named twice; name each once")

MergeName = Annotated[str, require(lambda name: name in MERGE_RULES or _USERS_RULE.fullmatch(name), _NOT_A_RULE)]
ColumnNames = Annotated[OneOrMany[str], BeforeValidator(lambda names: () if names is None else names), _DISTINCT]


class PartitionField(NamedTuple):
    """In this entry of `partition_by`, `day(created)` is the column `created` with the unit `day`."""

    column: str
    unit: str | None

    @classmethod
    def parse(cls, entry: str) -> Self:
        match = _BY_TIME.fullmatch(entry)
        return cls(match[2], match[1]) if match else cls(entry, None)

    @property
    def name(self) -> str:
        """Return the column that Hudi partitions by. Part of a time is a text column of its own, which we fill.

        Under Hudi's timestamp key generator Spark takes the folder for the time itself, and its filters miss rows.
        """
        return f"{self.column}_{self.unit}" if self.unit else self.column


class Settings(BaseModel):
    """Settings are frozen and refuse unknown fields, so that a misspelt one is never ignored."""

    model_config = {"frozen": True, "extra": "forbid"}


class TableContract(Settings):
    """The contract says what makes two rows the same row, which of them wins, and where it is kept."""

    key: Annotated[ColumnNames, Field(min_length=1)]
    ordering: ColumnNames = ()
    partition_by: ColumnNames = ()
    type: TableType = "copy_on_write"
    merge: MergeName = "commit_time"
    strategies: dict[str, Strategy] = Field(default_factory=dict)
    delete_marker: str | None = None
    key_scope: KeyScope = "table"
    # Hudi spells a bucket's number in eight digits.
    buckets: Annotated[int, Field(gt=0, lt=10**8)] | None = None
    concurrency: Concurrency = "optimistic"
    version: Annotated[int, _WRITABLE] = 9

    # Conventions are no setting: the table itself records them.
    _conventions: Conventions | None = None

    @model_validator(mode="before")
    @classmethod
    def _defaults_follow_other_settings(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        merge = given.get("merge") or default_merge_rule(given.get("ordering"))
        scope = given.get("key_scope") or ("partition" if given.get("buckets") else "table")
        return {**given, "merge": merge, "key_scope": "table" if scope == "global" else scope}

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.merge_spec.needs_ordering and not self.ordering:
            raise ValueError(f"merge {self.merge!r} compares an ordering column: set `ordering`, or use 'commit_time'")
        if self.strategies and not self.merge_spec.takes_strategies:
            raise ValueError("`strategies` apply only under merge 'partial': set that, or leave them out")
        if self.buckets and self.key_scope != "partition":
            raise ValueError("each partition has buckets of its own, so `buckets` needs key_scope 'partition'")
        readers_can_merge = self.buckets and self.type == "merge_on_read" and self.merge_spec.is_native
        if self.concurrency == "non_blocking" and not readers_can_merge:
            raise ValueError(
                "concurrency 'non_blocking' leaves merging to readers, so it needs type 'merge_on_read', `buckets`, "
                "and merge 'event_time' or 'commit_time'"
            )
        if self.version < 9 and len(self.ordering) > 1:
            remedy = f"derive one column from {', '.join(self.ordering)}, or use version 9"
            raise ValueError(f"table version {self.version} holds one ordering field, not several: {remedy}")
        if self.version < 8 and self.concurrency == "non_blocking":
            remedy = "use 'optimistic', or version 8 or 9"
            raise ValueError(f"table version 6 cannot hold concurrency 'non_blocking': {remedy}")
        return self

    @property
    def conventions(self) -> Conventions:
        return self._conventions or _OUR_CONVENTIONS

    def under(self, **conventions: object) -> Self:
        copy = self.model_copy()
        copy._conventions = self.conventions.model_copy(update=conventions)
        return copy

    @property
    def partition_fields(self) -> tuple[PartitionField, ...]:
        return tuple(map(PartitionField.parse, self.partition_by))

    @property
    def partition_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(field.column for field in self.partition_fields))

    @property
    def derived_columns(self) -> dict[str, PartitionField]:
        """These columns are stored for Hudi's sake, and left out of what we read."""
        return {field.name: field for field in self.partition_fields if field.unit}

    @property
    def merge_spec(self) -> MergeRuleSpec:
        return merge_rule_spec(self.merge)

    @property
    def names_single_key(self) -> bool:
        """Tell whether a key of one column reads `id:7`. In version 9 it does beside several partition fields."""
        learnt = self.conventions.names_single_key
        return len(self.partition_by) > 1 and self.version >= 9 if learnt is None else learnt

    @property
    def compared(self) -> tuple[str, ...]:
        """Return the ordering columns, if the merge rule looks at them."""
        return self.ordering if self.merge_spec.compares_ordering else ()

    def differences(self, wanted: "TableContract") -> list[str]:
        """Say, field by field, where `wanted` departs from this contract."""
        ours, theirs = self.model_dump(mode="json"), wanted.model_dump(mode="json")
        return [f"{name} is {value!r}, not {theirs[name]!r}" for name, value in ours.items() if value != theirs[name]]


class ServicePolicy(Settings):
    """This policy says when a table's services are due, and what they aim for."""

    # A slice is due for compaction at the first of these: bytes of logs, commits, the age of its oldest log.
    compact_after_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(32 * 2**20)
    compact_after_commits: PositiveInt = 20
    compact_after: Duration = timedelta(hours=6)
    # It is due at once if a row has moved out of it, since the read-optimized view shows such a row twice.
    compact_after_move: bool = False
    # Cleaning keeps what one of these says, or else 24 hours.
    retain: Duration | None = None
    retain_commits: PositiveInt | None = None
    retain_versions: PositiveInt | None = None
    sort_by: ColumnNames = ()
    sort_order: SortOrder = "linear"
    partition_ttl: Duration | None = None
    partition_ttl_by: PartitionAge = "last_write"
    timeline_commits: PositiveInt = 20  # how many archival leaves active, as in Hudi
    # With `take_turns`, other engines never run while we do, so their pending instants need no shared lock.
    outside_writers: OutsideWriters = "detect"

    @model_validator(mode="after")
    def _one_retention(self) -> Self:
        if sum(getattr(self, name) is not None for name in RETENTIONS) > 1:
            raise ValueError(ONE_RETENTION)
        return self


class TablePolicy(ServicePolicy):
    """The policy says how a table is kept. The file sizes are Hudi's defaults."""

    max_file_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(120 * 2**20)
    small_file_limit: ByteSize = ByteSize(100 * 2**20)
    # How much of a write's input, or of a file slice's logs, waits in memory. The rest waits in a scratch file.
    memory_budget: Annotated[ByteSize, Field(ge=1024)] = ByteSize(256 * 2**20)
    keep_late_updates: bool = True
    tombstone_ttl: Duration | None = None
    first_wins_ttl: Duration | None = None
    # On an object store, how long a process may be silent before its lock and its work pass to others.
    lock_expiry: Duration = timedelta(minutes=1)
    metadata_table: bool = False  # the next commit builds one; one that is there is always kept


class PolicyOptions(TypedDict, total=False):
    """These keywords set a `TablePolicy`. Sizes may be text such as `64MiB`, and durations such as `30d`."""

    max_file_size: int | str | None
    small_file_limit: int | str | None
    memory_budget: int | str | None
    keep_late_updates: bool | None
    tombstone_ttl: timedelta | str | None
    first_wins_ttl: timedelta | str | None
    lock_expiry: timedelta | str | None
    metadata_table: bool | None
    compact_after_size: int | str | None
    compact_after_commits: int | None
    compact_after: timedelta | str | None
    compact_after_move: bool | None
    retain: timedelta | str | None
    retain_commits: int | None
    retain_versions: int | None
    sort_by: str | Sequence[str] | None
    sort_order: SortOrder | None
    partition_ttl: timedelta | str | None
    partition_ttl_by: PartitionAge | None
    timeline_commits: int | None
    outside_writers: OutsideWriters | None


def layered(*policies: Mapping[str, object]) -> dict[str, Any]:
    """Lay each policy's settings over those before it. None changes nothing, and one retention replaces another."""
    result: dict[str, Any] = {}
    for policy in policies:
        given = {name: value for name, value in policy.items() if value is not None}
        replaced = () if given.keys().isdisjoint(RETENTIONS) else RETENTIONS
        result = {name: value for name, value in result.items() if name not in replaced} | given
    return result


_Model = TypeVar("_Model", bound=Settings)


def validated(model: type[_Model], **given: object) -> _Model:
    """Build a model from a caller's keyword arguments, where None means the default."""
    try:
        return model.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        found = [(*each["loc"][:1], each["msg"].removeprefix("Value error, ")) for each in error.errors()]
        raise ConfigError("; ".join(": ".join(map(str, problem)) for problem in found)) from None
