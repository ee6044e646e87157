"""`lakewright.yaml` describes a fleet of tables, their sources and their upkeep. Loading it opens no table."""

import keyword
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import Field, SecretStr

from lakewright.config.alerts import CHECKS, AlertsConfig, Check
from lakewright.config.catalog import CatalogConfig, CatalogSettings
from lakewright.config.document import Place, expand, read_document
from lakewright.config.executor import ExecutorConfig
from lakewright.config.hooks import OutsideWriters
from lakewright.config.location import GivenOptions, StorageOptions, TableLocation, absolute, enclosing, identity
from lakewright.config.named_columns import with_stored_names
from lakewright.config.problems import Problems, as_mapping
from lakewright.config.readers import (
    Reader,
    Readers,
    newest_version,
    sees_only_base_files,
    why_not_type,
    why_not_version,
)
from lakewright.config.renames import ColumnFates
from lakewright.config.services import automatic_services
from lakewright.config.source import POSITION, DatabaseSettings, DeclaredColumns, SourceConfig, SourceSettings
from lakewright.config.table import Settings, TableContract, TablePolicy, layered, validated
from lakewright.config.upkeep import (
    DEFAULT_POOL,
    CleaningConfig,
    ClusteringConfig,
    IngestionConfig,
    PoolConfig,
    UpkeepConfig,
    VerificationConfig,
    WindowConfig,
    WindowSettings,
    Workload,
)
from lakewright.config.values import Duration, Name, identifier, one_or_many, why_not_minutes
from lakewright.errors import ConfigError

INITIAL_LOAD = "initial_load"  # the name of the initial load's checkpoint
VERIFY = "verify"


class _TableSettings(ColumnFates):
    """A table's entry holds these settings beside its contract and its policy."""

    path: TableLocation | None = None
    storage_options: GivenOptions = Field(default_factory=dict)
    columns: DeclaredColumns = Field(default_factory=dict)
    workload: Workload = "burst"
    pool: Name = DEFAULT_POOL
    initial_load: SourceSettings | None = None
    sources: dict[Name, SourceSettings] = Field(default_factory=dict)
    commit_interval: Duration = timedelta(seconds=10)
    verify: SourceSettings | None = None
    source_delay: Duration | None = None
    readers: Readers = ()
    catalog: CatalogSettings | None = None
    executor: ExecutorConfig | None = None


class _TableParts(NamedTuple):
    contract: TableContract
    policy: TablePolicy
    settings: _TableSettings
    has_explicit_version: bool
    stored_names: dict[str, str]


class ProjectSettings(Settings):
    root: TableLocation = "lake"
    storage_options: GivenOptions = Field(default_factory=dict)
    control: SecretStr | None = None
    readers: Readers = ()
    catalog: CatalogSettings | None = None
    executor: ExecutorConfig | None = None
    defaults: dict[str, Any] = Field(default_factory=dict)
    tables: dict[Name, dict[str, Any]]
    windows: dict[Name, WindowSettings] = Field(default_factory=dict)
    cleaning: CleaningConfig = CleaningConfig()
    clustering: ClusteringConfig = ClusteringConfig()
    upkeep: UpkeepConfig = UpkeepConfig()
    ingestion: IngestionConfig = IngestionConfig()
    verification: VerificationConfig | None = None
    pools: dict[Name, PoolConfig] = Field(default_factory=dict)
    alerts: AlertsConfig = AlertsConfig()


@dataclass(frozen=True, slots=True)
class TableConfig:
    name: str
    folder: Path  # the project file's
    location: str
    storage_options: StorageOptions  # its own, over the project's
    contract: TableContract
    policy: TablePolicy
    columns: dict[str, pa.DataType]
    fates: ColumnFates
    stored_names: dict[str, str]  # of the columns that its settings spell otherwise
    workload: Workload
    pool: str  # where it streams, if its workload is constant
    initial_load: SourceConfig | None
    sources: dict[str, SourceConfig]
    commit_interval: timedelta  # how often a continuous run looks at its sources
    verify: SourceConfig | None  # the database that it should equal
    readers: tuple[Reader, ...]
    has_explicit_version: bool  # otherwise the contract's is only for a new table
    catalog: CatalogConfig | None
    executor: ExecutorConfig | None
    has_explicit_verify: bool = False  # otherwise `verify` is the initial load's database
    source_delay: timedelta | None = None  # how long a change may take from that database to its sources

    @property
    def checks(self) -> dict[Check, str]:
        has_log = any(each.format == "debezium" for each in self.sources.values())
        applies = {"catalog_sync": bool(self.catalog), "log_gaps": has_log, "drift": bool(self.verify)}
        return {name: meaning for name, meaning in CHECKS.items() if applies.get(name, True)}


@dataclass(frozen=True, slots=True)
class ProjectConfig:
    file: Path
    root: str
    storage_options: StorageOptions
    control: SecretStr | None
    tables: dict[str, TableConfig]
    windows: dict[str, WindowConfig]
    cleaning: CleaningConfig
    ingestion: IngestionConfig
    alerts: AlertsConfig
    clustering: ClusteringConfig
    upkeep: UpkeepConfig
    pools: dict[str, PoolConfig]
    verification: VerificationConfig | None = None


def load_project(path: str | os.PathLike[str]) -> ProjectConfig:
    """Read a project file, or the `lakewright.yaml` of a folder. One ConfigError lists all its problems."""
    file = Path(path).absolute()
    file = Path(os.path.normpath(file / "lakewright.yaml" if file.is_dir() else file))
    written = read_document(file)
    document, unset = expand(written, file)
    problems = Problems(written, unset, _ALL_SETTINGS)
    settings = problems.validate(ProjectSettings, document, ())
    tables = _load_tables(document, file.parent, settings, problems)
    _check_agreement(document, tables, problems)
    if cause := why_not_minutes(as_mapping(document.get("cleaning")).get("retain")):
        problems.add(("cleaning", "retain"), cause)
    if settings is None or problems.lines:
        raise ConfigError(*(f"{file}: {line}" for line in problems.lines.values()))
    root, options = absolute(file.parent, settings.root), _secret_options(settings.storage_options)
    windows = {name: WindowConfig.of(name, window, tables) for name, window in settings.windows.items()}
    sections = settings.cleaning, settings.ingestion, settings.alerts, settings.clustering, settings.upkeep
    pools = {DEFAULT_POOL: PoolConfig(), **settings.pools}
    return ProjectConfig(
        file, root, options, settings.control, tables, windows, *sections, pools, settings.verification
    )


TABLE_PARTS = (TableContract, TablePolicy, _TableSettings)
_ALL_MODELS = (
    *(*TABLE_PARTS, ProjectSettings, SourceSettings, DatabaseSettings, WindowSettings, PoolConfig, UpkeepConfig),
    *(CleaningConfig, AlertsConfig, CatalogSettings, OutsideWriters, ExecutorConfig, VerificationConfig),
)
_ALL_SETTINGS = sorted({name for model in _ALL_MODELS for name in model.model_fields})
_OUR_JOBS_AND_SENSORS = (
    *(entry.name for entry in automatic_services()),
    *("load", "ingest", "pause", "resume", "maintain", "savepoint", "restore"),
    *("load_chunks", "keep_streaming", "table_checks", "due_services"),
    *("dead_runs", "dead_instants", "alerts", "sync_catalogs", "due_syncs", "restart_outside_writers", "owed_restarts"),
    "verify_tables",
)
_HUDI_DELETE_MARKER = "_hoodie_is_deleted"
_TIMES_TO_LIVE = ("partition_ttl", "tombstone_ttl", "first_wins_ttl")
_TOO_SHORT_A_LIFE = "a time to live is an hour or more; `m` is minutes, so write 90d for three months"


def _secret_options(options: dict[str, Any]) -> StorageOptions:
    return StorageOptions({name: value for name, value in options.items() if value is not None})


def _load_tables(
    document: dict[str, Any], folder: Path, project: ProjectSettings | None, problems: Problems
) -> dict[str, TableConfig]:
    """Lay each table's entry over the defaults. A table that is not valid is left out, and its problems recorded."""
    tables, defaults = {}, as_mapping(document.get("defaults"))
    if project:
        defaults = {"readers": project.readers, "executor": project.executor, **defaults}
    for name, entry in as_mapping(document.get("tables")).items():
        if isinstance(entry, dict) and (parts := _validate_table(defaults | entry, ("tables", name), problems)):
            catalog = None
            if project and (defaults | entry).get("catalog", project.catalog) is not None:
                catalog = _catalog_config(name, project, defaults, parts.settings.catalog, problems)
            tables[name] = _table_config(name, parts, catalog, folder, project or ProjectSettings(tables={}))
    return tables


def _validate_table(entry: dict[str, Any], at: Place, problems: Problems) -> _TableParts | None:
    # A null in the entry takes back what `defaults` set.
    given, stored_names = with_stored_names({field: value for field, value in entry.items() if value is not None})
    given_contract = {field: given.pop(field) for field in TableContract.model_fields if field in given}
    given_policy = {field: given.pop(field) for field in TablePolicy.model_fields if field in given}
    sources = as_mapping(given.get("sources"))
    inputs = (given.get(INITIAL_LOAD), *sources.values())
    reads_change_log = any(as_mapping(each).get("format") in ("debezium", "dms") for each in inputs)
    is_unordered = given_contract.get("ordering") == [] and "merge" in given_contract  # as an adopted table may be
    if reads_change_log and not (given_contract.get("ordering") or is_unordered):
        given_contract["ordering"] = POSITION

    settings = problems.validate(_TableSettings, given, at)
    contract = _table_contract(given_contract, settings.readers if settings else (), at, problems)
    policy = _table_policy(given_policy, settings.readers if settings else (), at, problems)
    _check_names(sources, (*at, "sources"), problems)
    if INITIAL_LOAD in sources:
        problems.add((*at, "sources", INITIAL_LOAD), "this name belongs to the initial load; choose another")
    if not (contract and policy and settings):
        return None
    _check_source_kinds(settings, at, problems)
    return _TableParts(contract, policy, settings, "version" in given_contract, stored_names)


def _table_config(
    name: str, parts: _TableParts, catalog: CatalogConfig | None, folder: Path, project: ProjectSettings
) -> TableConfig:
    """Resolve a valid table's location, storage options and sources, and add the columns that they imply."""
    settings, load = parts.settings, parts.settings.initial_load
    root, options = absolute(folder, project.root), project.storage_options | settings.storage_options
    verify = settings.verify or (load if load and load.database else None)
    implied = {POSITION: pa.int64()} if POSITION in parts.contract.ordering else {}
    if any(each and each.is_change_stream for each in (load, *settings.sources.values())):
        implied[_HUDI_DELETE_MARKER] = pa.bool_()

    fates = ColumnFates.model_construct(renamed=settings.renamed, dropped=settings.dropped).keeping(
        parts.contract.delete_marker
    )

    def source(name: str, source: SourceSettings) -> SourceConfig:
        s3_options = _secret_options(options | (source.storage_options or {}))
        fields: dict[str, Any] = dict(source) | {"storage_options": None}
        return SourceConfig.model_construct(**fields, name=name, folder=folder, s3_options=s3_options)

    return TableConfig(
        name=name,
        folder=folder,
        location=absolute(folder, settings.path or f"{root.rstrip('/')}/{name}"),
        storage_options=_secret_options(options),
        contract=_contract_under(catalog, parts),
        policy=validated(TablePolicy, **layered(project.cleaning.retention, parts.policy.model_dump())),
        columns=fates.declared(settings.columns) | implied,
        fates=fates,
        stored_names=parts.stored_names,
        workload=settings.workload,
        pool=settings.pool,
        initial_load=source(INITIAL_LOAD, load) if load else None,
        sources={name: source(name, given) for name, given in settings.sources.items()},
        commit_interval=settings.commit_interval,
        verify=source(VERIFY, verify) if verify else None,
        readers=settings.readers,
        has_explicit_version=parts.has_explicit_version,
        catalog=catalog,
        executor=settings.executor,
        has_explicit_verify=settings.verify is not None,
        source_delay=settings.source_delay,
    )


def _table_contract(
    given: dict[str, Any], readers: tuple[Reader, ...], at: Place, problems: Problems
) -> TableContract | None:
    """Validate a contract. Unless it names a version, it gets the newest that all of the readers read."""
    contract = problems.validate(TableContract, given, at)
    if contract is None or not readers:
        return contract
    if cause := why_not_type(readers, contract.type):
        problems.add((*at, "type"), f"{cause}; use copy_on_write, or change `readers`")
    if not (cause := why_not_version(readers, contract.version)):
        return contract
    if "version" in given:
        problems.add((*at, "version"), f"{cause}; leave `version` out, or change `readers`")
        return contract
    try:
        return validated(TableContract, **given, version=newest_version(readers))
    except ConfigError as error:
        problems.add((*at, "readers"), f"{cause}; but {error}")
        return None


def _contract_under(catalog: CatalogConfig | None, parts: _TableParts) -> TableContract:
    """A table in Glue is for Athena, unless its `readers` or `version` say otherwise or it needs a newer version."""
    if catalog and catalog.type == "glue" and not (parts.settings.readers or parts.has_explicit_version):
        with suppress(ConfigError):
            return validated(TableContract, **parts.contract.model_dump() | {"version": newest_version(["athena"])})
    return parts.contract


def _table_policy(
    given: dict[str, Any], readers: tuple[Reader, ...], at: Place, problems: Problems
) -> TablePolicy | None:
    policy = problems.validate(TablePolicy, {"compact_after_move": sees_only_base_files(readers), **given}, at)
    for name in _TIMES_TO_LIVE:
        if policy and (span := getattr(policy, name)) and span < timedelta(hours=1):
            problems.add((*at, name), _TOO_SHORT_A_LIFE)
    if cause := why_not_minutes(given.get("retain")):
        problems.add((*at, "retain"), cause)
    return policy


def _catalog_config(
    table: str, project: ProjectSettings, defaults: dict[str, Any], own: CatalogSettings | None, problems: Problems
) -> CatalogConfig | None:
    inherited = problems.validate(CatalogSettings, as_mapping(defaults.get("catalog")), ("defaults", "catalog"))
    try:
        return CatalogConfig.of(table, [layer for layer in (project.catalog, inherited, own) if layer])
    except ValueError as error:
        problems.add(("tables", table, "catalog") if own else ("catalog",), str(error))
        return None


def _check_source_kinds(settings: _TableSettings, at: Place, problems: Problems) -> None:
    if settings.initial_load and settings.initial_load.kafka:
        problems.add((*at, INITIAL_LOAD, "kafka"), "a topic has no end to load up to; put it under `sources`")
    if settings.verify and not settings.verify.database:
        problems.add((*at, VERIFY), "a table is compared with a `database`; name one")
    for name, source in settings.sources.items():
        if source.database:
            problems.add((*at, "sources", name, "database"), "a database is read once; put it under `initial_load`")


def _check_names(names: Iterable[str], at: Place, problems: Problems) -> None:
    """Refuse names that are too alike: some disks ignore case, and Dagster turns dots and hyphens to underscores."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(identifier(name).lower(), name)) != name:
            problems.add((*at, name), f"differs from {other!r} only in letter case, dots or hyphens; rename one")


def _check_agreement(document: dict[str, Any], tables: dict[str, TableConfig], problems: Problems) -> None:
    """Check the tables against each other, and against the sections that name them."""
    entries, pools = as_mapping(document.get("tables")), as_mapping(document.get("pools"))
    _check_names(entries, ("tables",), problems)
    _check_locations(tables, problems)
    _check_catalog_names(tables, problems)
    _check_windows(as_mapping(document.get("windows")), entries, problems)
    _check_names([DEFAULT_POOL, *pools], ("pools",), problems)
    for name, table in tables.items():
        if table.pool != DEFAULT_POOL and table.pool not in pools:
            problems.add_quoting(("tables", name, "pool"), "is not one of the project's `pools`; add it there")
    for name in as_mapping(as_mapping(document.get("alerts")).get("tables")).keys() - entries.keys():
        problems.add(("alerts", "tables", name), "is not a table of this project")


def _check_locations(tables: dict[str, TableConfig], problems: Problems) -> None:
    owners = {identity(table.location): name for name, table in reversed(tables.items())}
    for name, table in tables.items():
        others = (owners[folder] for folder in enclosing(table.location) if folder in owners)
        if other := next((other for other in others if other != name), None):
            problems.add(("tables", name, "path"), f"is, or is inside, the folder of table {other!r}; give it its own")


def _check_catalog_names(tables: dict[str, TableConfig], problems: Problems) -> None:
    owners: dict[object, str] = {}
    for name, table in tables.items():
        if catalog := table.catalog:
            for entry in catalog.names(table.contract.type):
                if (other := owners.setdefault((catalog.server, catalog.database, entry), name)) != name:
                    clash = f"{catalog.database}.{entry} is taken by table {other!r}; give it another `table`"
                    problems.add(("tables", name, "catalog"), clash)


def _check_windows(windows: dict[str, Any], tables: dict[str, Any], problems: Problems) -> None:
    _check_names(windows, ("windows",), problems)
    for name, window in windows.items():
        job = identifier(name)
        if job in _OUR_JOBS_AND_SENSORS or job.startswith("stream_") or keyword.iskeyword(name):
            problems.add(("windows", name), "its Dagster job cannot have this name, which is taken; choose another")
        listed = _listed_tables(window)
        for number, table in (listed or {}).items():
            if table not in tables:
                problems.add_quoting(("windows", name, "tables", number), "is not a table of this project")
        own = tables if listed is None else listed.values()
        for number, table in (_listed_tables(as_mapping(window).get("outside_writers")) or {}).items():
            if table not in own:
                place = ("windows", name, "outside_writers", "tables", number)
                problems.add_quoting(place, "is not a table of this window")


def _listed_tables(section: object) -> dict[int, str] | None:
    """Return the names under a section's `tables` by their place in the list, or None if it has no such list."""
    listed = one_or_many(as_mapping(section).get("tables"))
    if not isinstance(listed, list | tuple):
        return None
    return {number: table for number, table in enumerate(listed) if isinstance(table, str)}
