"""What defines a table: its contract, which is fixed for life, and its file sizes, which are not."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from lakewright.errors import ConfigError

TableType = Literal["copy_on_write", "merge_on_read"]
MergeName = Literal["event_time", "commit_time"]


def _as_list(value: object) -> object:
    if value is None:
        return ()
    return (value,) if isinstance(value, str) else value


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError("a column is named twice; name each once")
    return names


def _writable(version: int) -> int:
    if version != 9:
        raise ValueError("we write tables of version 9 only; leave it out")
    return version


ColumnNames = Annotated[tuple[str, ...], BeforeValidator(_as_list), AfterValidator(_distinct)]


class Settings(BaseModel):
    """A frozen model that refuses unknown fields, so that a misspelt setting is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class TableContract(Settings):
    """What makes two rows the same row, which of them wins, and where it is kept."""

    key: Annotated[ColumnNames, Field(min_length=1)]
    ordering: ColumnNames = ()
    partition_by: ColumnNames = ()
    type: TableType = "copy_on_write"
    merge: MergeName = "commit_time"
    delete_marker: str | None = None
    version: Annotated[int, AfterValidator(_writable)] = 9

    @model_validator(mode="before")
    @classmethod
    def _merge_follows_ordering(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("merge") is None:
            return {**given, "merge": "event_time" if given.get("ordering") else "commit_time"}
        return given

    @model_validator(mode="after")
    def _event_time_has_an_ordering(self) -> Self:
        if self.merge == "event_time" and not self.ordering:
            raise ValueError("merge 'event_time' compares an ordering column: set `ordering`, or use 'commit_time'")
        return self

    def differences(self, wanted: "TableContract") -> list[str]:
        """Say, field by field, where `wanted` departs from this contract."""
        ours, theirs = self.model_dump(mode="json"), wanted.model_dump(mode="json")
        return [
            f"{name} is {ours[name]!r}, not {theirs[name]!r}"
            for name in TableContract.model_fields
            if ours[name] != theirs[name]
        ]


class FileSizing(Settings):
    """Base files grow to `max_file_size`; one below `small_file_limit` takes new keys. The defaults are Hudi's."""

    max_file_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(120 * 2**20)
    small_file_limit: ByteSize = ByteSize(100 * 2**20)


class MemoryLimits(Settings):
    """How much of a write's input, or of a file slice's logs, waits in memory. The rest waits in a scratch file."""

    memory_budget: Annotated[ByteSize, Field(ge=1024)] = ByteSize(256 * 2**20)


_Model = TypeVar("_Model", bound=Settings)


def validated(model: type[_Model], **given: object) -> _Model:
    """Build a model from a caller's keyword arguments, where None means the default."""
    try:
        return model.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problems = (
            ": ".join([*map(str, problem["loc"][:1]), problem["msg"].removeprefix("Value error, ")])
            for problem in error.errors()
        )
        raise ConfigError("; ".join(problems)) from None
