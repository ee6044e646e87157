"""This client speaks plain Thrift to a Hive metastore, with only the calls that Hive 2.3, 3 and 4 all have."""

import copy
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from pymetastore.hive_metastore import ThriftHiveMetastore, ttypes
from thrift.protocol.TBinaryProtocol import TBinaryProtocolAccelerated
from thrift.transport.TSocket import TSocket
from thrift.transport.TTransport import TBufferedTransport

from lakewright.catalog.base import Column, Deadline, Entry, Partition, RaceError, TypesRefusedError, Values, batches
from lakewright.catalog.entries import OUTPUT_FORMAT, SERDE
from lakewright.config.catalog import HIVE_PORT, CatalogConfig
from lakewright.errors import CatalogError
from lakewright.schema.partitions import escape

# Hive's own clients read 300 partitions at a time. Each change is one transaction of its database.
_READ_BATCH, _WRITE_BATCH = 300, 100
_CONNECT_SECONDS, _REQUEST_SECONDS = 5, 120
_MAX_STRING_LENGTH, _MAX_CAUSE_LENGTH = 2**24, 300
_ALLOW_TYPES = (
    "It takes a change of a nested column, or a column that has gone or moved, for a clash of types. Set "
    "hive.metastore.disallow.incompatible.col.type.changes to false there, or drop its entries, and sync again."
)
_REACH_STORAGE = "If it cannot reach the storage, give it a file system for that scheme, or spell `root` as s3a://."
_ALTER_TABLE = "alter_table_with_environment_context"
_REFUSALS = (ttypes.MetaException, ttypes.InvalidObjectException, ttypes.InvalidOperationException)

logging.getLogger("thrift").addHandler(logging.NullHandler())  # it would print what we raise


class _MissingError(CatalogError):
    pass


class HiveCatalog:
    def __init__(self, config: CatalogConfig, deadline: Deadline) -> None:
        self._database, self._deadline = config.database, deadline
        self._address, self._socket = _connect(config.uri or "", deadline)
        # Strings are bounded, since the reply of something that is no metastore reads as text of any length.
        protocol = TBinaryProtocolAccelerated(TBufferedTransport(self._socket), string_length_limit=_MAX_STRING_LENGTH)
        self._client = ThriftHiveMetastore.Client(protocol)

    def get_table(self, name: str) -> Entry | None:
        try:
            table = self._call("get_table_req", ttypes.GetTableRequest(self._database, name)).table
        except _MissingError:
            return None
        storage = table.sd or ttypes.StorageDescriptor()
        return Entry(
            name,
            storage.location or "",
            _columns(storage.cols),
            _columns(table.partitionKeys),
            storage.inputFormat or "",
            table.parameters or {},
            (storage.serdeInfo and storage.serdeInfo.parameters) or {},
            table,
        )

    def create_table(self, entry: Entry) -> None:
        try:
            self._call("get_database", self._database)
        except _MissingError:
            with suppress(RaceError):
                self._call("create_database", ttypes.Database(self._database, parameters={}))
        self._call("create_table", self._table(entry))

    def update_table(self, entry: Entry) -> None:
        # Without this it would list the table's files, for statistics that a Hudi table's old files make wrong.
        context = ttypes.EnvironmentContext({"DO_NOT_UPDATE_STATS": "true"})
        self._call(_ALTER_TABLE, self._database, entry.name, self._table(entry), context)

    def partitions(self, entry: Entry, among: Sequence[Values] | None = None) -> Iterator[Partition]:
        if among is None:
            names = self._call("get_partition_names", self._database, entry.name, -1)
        else:
            names = [_partition_name(entry, values) for values in among]
        interned: dict[tuple[Column, ...], tuple[Column, ...]] = {}
        for batch in batches(names, _READ_BATCH):
            for each in self._call("get_partitions_by_names", self._database, entry.name, batch):
                columns, location = _columns(each.sd.cols), each.sd.location or ""
                yield Partition(tuple(each.values), location, interned.setdefault(columns, columns), each.parameters)

    def add_partitions(self, entry: Entry, partitions: Sequence[Partition]) -> None:
        for batch in batches(partitions, _WRITE_BATCH):
            parts = [self._partition(entry, each) for each in batch]
            request = ttypes.AddPartitionsRequest(self._database, entry.name, parts, ifNotExists=True, needResult=False)
            self._call("add_partitions_req", request)

    def update_partitions(self, entry: Entry, partitions: Sequence[Partition]) -> None:
        for batch in batches(partitions, _WRITE_BATCH):
            self._call("alter_partitions", self._database, entry.name, [self._partition(entry, each) for each in batch])

    def drop_partitions(self, entry: Entry, partitions: Sequence[Partition]) -> None:
        for batch in batches(partitions, _WRITE_BATCH):
            names = ttypes.RequestPartsSpec(names=[_partition_name(entry, each.values) for each in batch])
            options = {"deleteData": False, "ifExists": True, "needResult": False}
            request = ttypes.DropPartitionsRequest(self._database, entry.name, names, **options)
            self._call("drop_partitions_req", request)

    def close(self) -> None:
        self._socket.close()

    def _table(self, entry: Entry) -> Any:
        keys = _fields(entry.partition_keys, ())
        table = copy.copy(entry.stored) or ttypes.Table(entry.name, self._database, "lakewright", partitionKeys=keys)
        table.tableType, table.parameters = "EXTERNAL_TABLE", dict(entry.parameters)
        table.sd = _storage(entry, entry.location)
        return table

    def _partition(self, entry: Entry, partition: Partition) -> Any:
        storage, parameters = _storage(entry, partition.location), partition.stored or {}
        return ttypes.Partition(list(partition.values), self._database, entry.name, sd=storage, parameters=parameters)

    def _call(self, method: str, *arguments: Any) -> Any:
        self._deadline.check()
        self._socket.setTimeout(1000 * max(0.001, min(_REQUEST_SECONDS, self._deadline.seconds_left)))
        failed = f"The Hive metastore at {self._address} failed at {method}"
        try:
            return getattr(self._client, method)(*arguments)
        except ttypes.NoSuchObjectException:
            raise _MissingError(f"{failed}: the table is gone. The next sync creates it.") from None
        except ttypes.AlreadyExistsException:
            raise RaceError(f"{failed}: someone else keeps creating the table.") from None
        except _REFUSALS as error:
            # A fault of its own database can quote that database's URL.
            cause = re.sub(r"jdbc:\S+", "its database", (error.message or "").partition("\n")[0])
            cause = cause[:_MAX_CAUSE_LENGTH].rstrip(".") + "."
            # This is how it refuses a clash of types. The caller tells by trying again with the stored columns.
            if isinstance(error, ttypes.InvalidOperationException) and method == _ALTER_TABLE:
                raise TypesRefusedError(f"{failed}: {cause} {_ALLOW_TYPES}") from None
            remedy = f" {_REACH_STORAGE}" if isinstance(error, ttypes.MetaException) else ""
            raise CatalogError(f"{failed}: {cause}{remedy}") from None
        except Exception as error:
            raise CatalogError(
                f"{failed} ({type(error).__name__}): it does not answer in time, or not as Hive 2.3 or later does "
                "over plain Thrift. Check `catalog.uri`; Kerberos and TLS are not supported."
            ) from None


def _connect(uris: str, deadline: Deadline) -> tuple[str, Any]:
    """Connect to the first address that listens."""
    addresses = [urlsplit(uri.strip()) for uri in uris.split(",")]
    for address in addresses:
        socket = TSocket(address.hostname, address.port or HIVE_PORT)
        socket.setTimeout(1000 * max(0.001, min(_CONNECT_SECONDS, deadline.seconds_left)))
        with suppress(Exception):
            socket.open()
            return address.netloc, socket
    tried = ", ".join(address.netloc for address in addresses)
    raise CatalogError(
        f"The Hive metastore at {tried} is unreachable. Check `catalog.uri`, the server and the network."
    )


def _columns(fields: Sequence[Any] | None) -> tuple[Column, ...]:
    return tuple(Column(each.name, each.type) for each in fields or ())


def _fields(columns: Sequence[Column], stored: Sequence[Any]) -> list[Any]:
    comments = {each.name.lower(): each.comment for each in stored}
    return [ttypes.FieldSchema(name, kind, comments.get(name)) for name, kind in columns]


def _storage(entry: Entry, location: str) -> Any:
    storage = copy.copy(entry.stored.sd) if entry.stored else ttypes.StorageDescriptor(parameters={})
    storage.location, storage.cols = location, _fields(entry.columns, storage.cols or ())
    storage.inputFormat, storage.outputFormat = entry.input_format, OUTPUT_FORMAT
    storage.serdeInfo = ttypes.SerDeInfo(serializationLib=SERDE, parameters=dict(entry.serde_parameters))
    return storage


def _partition_name(entry: Entry, values: Values) -> str:
    return "/".join(f"{key.name}={escape(value)}" for key, value in zip(entry.partition_keys, values, strict=True))
