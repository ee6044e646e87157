"""`catalog` says where a table is registered, so that query engines find it by name."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from lakewright.config.table import Settings, TableType
from lakewright.config.values import Duration, identifier, is_address, require

CatalogType = Literal["glue", "hive"]

HIVE_PORT = 9083
_ONLY_FOR: dict[CatalogType, tuple[str, ...]] = {
    "glue": ("region", "catalog_id", "profile", "endpoint_url"),
    "hive": ("uri",),
}
_NAME = re.compile(r"[\w-]{1,125}", re.ASCII)
_NOT_A_NAME = "a name in a catalog is up to 125 letters, digits, underscores and hyphens"
_NOT_A_METASTORE = "give the metastore as thrift://HOST:PORT, or several with commas between them"
_ENDPOINT = re.compile(r"https?://[^\s@/?]+(/[^\s?]*)?")
_NOT_AN_ENDPOINT = "give an http or https address, with no password"


def _are_metastores(uris: str) -> bool:
    return all(is_address(uri, "thrift") and "@" not in urlsplit(uri).netloc for uri in map(str.strip, uris.split(",")))


def _as_text(value: object) -> object:
    """YAML reads an account's id as a number, and one that starts with 0 as another number."""
    if type(value) is int and len(str(value)) != 12:
        raise ValueError("put quotes around it")
    return str(value) if type(value) is int else value


# Both catalogs store names in lower case.
CatalogName = Annotated[str, require(_NAME.fullmatch, _NOT_A_NAME), AfterValidator(lambda name: name.lower())]


class CatalogSettings(Settings):
    """A table's own settings are laid over the project's, one by one."""

    type: CatalogType | None = None
    database: CatalogName = "default"
    table: CatalogName | None = None
    timeout: Duration = timedelta(seconds=30)
    uri: Annotated[str, require(_are_metastores, _NOT_A_METASTORE)] | None = None
    region: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")] | None = None
    catalog_id: Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | bool | float)] | None = None
    profile: str | None = None
    endpoint_url: Annotated[str, require(_ENDPOINT.fullmatch, _NOT_AN_ENDPOINT)] | None = None


class CatalogConfig(CatalogSettings):
    """These are one table's settings in full. `timeout` bounds the sync that follows a commit."""

    type: CatalogType
    table: str

    @classmethod
    def of(cls, table: str, layers: list[CatalogSettings]) -> "CatalogConfig":
        """Merge the layers, from the project's settings to the table's own. Raise ValueError if they do not agree."""
        given: dict[str, Any] = {}
        for layer in layers:
            if layer.type and given.get("type") not in (None, layer.type):
                given = {}  # another kind of catalog shares nothing with the project's
            given |= layer.model_dump(exclude_unset=True)
        settings = CatalogSettings.model_construct(None, **given)
        if settings.type is None:
            raise ValueError("needs a `type`: glue or hive")
        if settings.type == "hive" and not settings.uri:
            raise ValueError("a Hive metastore needs its `uri`: thrift://HOST:PORT")
        for kind, names in _ONLY_FOR.items():
            if kind != settings.type and (stray := [name for name in names if getattr(settings, name)]):
                raise ValueError(f"`{stray[0]}` is a setting of type {kind}; leave it out")
        given["table"] = settings.table or identifier(table).lower()
        return cls.model_construct(None, **given)

    @property
    def server(self) -> tuple[str | None, ...]:
        return self.type, self.uri, self.region, self.catalog_id, self.profile, self.endpoint_url

    def names(self, table_type: TableType) -> tuple[str, ...]:
        """Return the catalog's names for the table. As in Hudi, merge-on-read adds `_ro` and `_rt` tables."""
        suffixes = ("", "_ro", "_rt") if table_type == "merge_on_read" else ("",)
        return tuple(self.table + suffix for suffix in suffixes)
