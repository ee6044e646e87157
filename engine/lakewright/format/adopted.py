"""What `adopt` learnt of another engine's table is kept as one value of `hoodie.properties`."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lakewright.config.conventions import Conventions
from lakewright.errors import CorruptTableError

ADOPTED = "lakewright.adopted"


class Adopted(BaseModel):
    """Hudi's own keys stay as they were: Spark takes write options from them, and its job must not change."""

    model_config = ConfigDict(frozen=True)

    version: int = 0  # the table's, since an upgrade changes how Hudi spells keys and merges rows
    key: tuple[str, ...] = ()
    ordering: tuple[str, ...] = ()
    # Over what Hudi's keys imply: `merge`, `key_scope`, `buckets`, `concurrency`.
    settings: dict[str, Any] = Field(default_factory=dict)
    conventions: Conventions = Conventions()
    options: dict[str, str] = Field(default_factory=dict)  # of the former writer, where the table recorded none
    write_refusal: str = ""  # why only services may run

    @classmethod
    def parse(cls, location: str, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError:
            raise CorruptTableError(
                f"{location}: {ADOPTED} in hoodie.properties is damaged. Restore the file, or delete its lines that "
                "begin with `lakewright.` and adopt the table again."
            ) from None

    def __str__(self) -> str:
        return self.model_dump_json(exclude_defaults=True)
