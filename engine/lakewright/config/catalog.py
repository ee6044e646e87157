"""`catalog` says where a table is registered, so that query engines find it by name."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from lakewright.config.table import Settings, TableType
from lakewright.config.values import Duration, identifier

CatalogType = Literal["glue", "hive"]

HIVE_PORT = 9083
_ONLY_FOR: dict[CatalogType, tuple[str, ...]] = {
    "glue": ("region", "catalog_id", "profile", "endpoint_url"),
    "hive": ("uri",),
}


def _catalog_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,125}", name, re.ASCII):
        raise ValueError("a name in a catalog is up to 125 letters, digits, underscores and hyphens")
    return name.lower()  # as both catalogs store it


def _thrift_uris(text: str) -> str:
    for uri in text.split(","):
        try:
            parts = urlsplit(uri.strip())
            is_good = parts.scheme == "thrift" and parts.hostname and parts.port != 0 and "@" not in parts.netloc
        except ValueError:
            is_good = False
        if not is_good:
            raise ValueError("give the metastore as thrift://HOST:PORT, or several with commas between them")
    return text


def _endpoint(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s@/?]+(/[^\s?]*)?", url):
        raise ValueError("give an http or https address, with no password")
    return url


def _as_text(value: object) -> object:
    """YAML reads an account's id as a number, and one that starts with 0 as another number."""
    if type(value) is not int:
        return value
    if len(str(value)) != 12:
        raise ValueError("put quotes around it")
    return str(value)


CatalogName = Annotated[str, AfterValidator(_catalog_name)]


class CatalogSettings(Settings):
    """A table's own settings are laid over the project's, one by one."""

    type: CatalogType | None = None
    database: CatalogName = "default"
    table: CatalogName | None = None
    timeout: Duration = timedelta(seconds=30)
    uri: Annotated[str, AfterValidator(_thrift_uris)] | None = None
    region: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")] | None = None
    catalog_id: Annotated[str, BeforeValidator(_as_text)] | None = None
    profile: str | None = None
    endpoint_url: Annotated[str, AfterValidator(_endpoint)] | None = None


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
