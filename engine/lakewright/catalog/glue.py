"""This client reads and writes the AWS Glue Data Catalog."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import exceptions as boto
from botocore.config import Config
from tenacity import Retrying, retry_if_exception, stop_after_attempt, stop_before_delay, wait_random_exponential

from lakewright.catalog.base import Column, Deadline, Entry, Partition, RaceError, Values, batches
from lakewright.catalog.entries import OUTPUT_FORMAT, SERDE
from lakewright.config.catalog import CatalogConfig
from lakewright.errors import CatalogError

Record = dict[str, Any]

# One request may hold at most this many partitions.
_READ_BATCH, _WRITE_BATCH, _DELETE_BATCH = 1000, 100, 25
_ATTEMPTS, _CONNECT_SECONDS, _READ_SECONDS = 4, 5, 20
_MISSING, _EXISTS = "EntityNotFoundException", "AlreadyExistsException"
_TIMED_OUT, _THROTTLED = "OperationTimeoutException", "ThrottlingException"
_TRANSIENT = {_TIMED_OUT, _THROTTLED, "InternalServiceException", "ResourceNotReadyException"}
_GIVE_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or `catalog.profile`."
_NO_CREDENTIALS = (boto.NoCredentialsError, boto.CredentialRetrievalError, boto.TokenRetrievalError)
_BAD_CREDENTIALS = ("UnrecognizedClientException", "InvalidSignatureException", "ExpiredTokenException")
_EXPLANATIONS = {
    "AccessDeniedException": "access is denied. Grant it in IAM and, if that governs the database, in Lake Formation.",
    _THROTTLED: "the account is over its rate of requests. Try again later.",
    "ResourceNumberLimitExceededException": "the account has reached a quota of Glue's. Have it raised.",
    "InvalidInputException": "it does not accept a name, a type or a partition's value of this table.",
    _MISSING: "the database or the table is gone. The next sync creates it.",
    **dict.fromkeys(_BAD_CREDENTIALS, f"it rejected the credentials as wrong or expired. {_GIVE_CREDENTIALS}"),
}

# Connections belong to the process, so all its tables share these clients.
_clients: dict[str, Any] = {}
_clients_lock = threading.Lock()


class _RefusedError(CatalogError):
    code, is_transient = "", False


class GlueCatalog:
    def __init__(self, config: CatalogConfig, storage_options: Mapping[str, Any], deadline: Deadline) -> None:
        self._config, self._deadline = config, deadline
        self._client = _client_for(config, storage_options)
        self._database = {"DatabaseName": config.database}

    def get_table(self, name: str) -> Entry | None:
        table = self._call("GetTable", _MISSING, **self._database, Name=name).get("Table")
        if table is None:
            return None
        storage = table.get("StorageDescriptor") or {}
        return Entry(
            name,
            storage.get("Location") or "",
            _columns(storage.get("Columns")),
            _columns(table.get("PartitionKeys")),
            storage.get("InputFormat") or "",
            table.get("Parameters") or {},
            (storage.get("SerdeInfo") or {}).get("Parameters") or {},
            table,
        )

    def create_table(self, entry: Entry) -> None:
        request: Record = {**self._database, "TableInput": self._table_input(entry)}
        if not self._call("CreateTable", _MISSING, **request):
            self._call("CreateDatabase", _EXISTS, DatabaseInput={"Name": self._config.database})
            self._call("CreateTable", **request)

    def update_table(self, entry: Entry) -> None:
        version = {"VersionId": entry.stored["VersionId"]} if entry.stored.get("VersionId") else {}
        # Glue would keep every version of the table, and an account may have only so many.
        self._call("UpdateTable", **self._database, TableInput=self._table_input(entry), SkipArchive=True, **version)

    def partitions(self, entry: Entry, among: Sequence[Values] | None = None) -> Iterator[Partition]:
        interned: dict[tuple[Column, ...], tuple[Column, ...]] = {}
        for record in self._all_partitions(entry) if among is None else self._some_partitions(entry, among):
            storage = record.get("StorageDescriptor") or {}
            columns = _columns(storage.get("Columns"))
            location, kept = storage.get("Location") or "", record.get("Parameters") or {}
            yield Partition(tuple(record["Values"]), location, interned.setdefault(columns, columns), kept)

    def add_partitions(self, entry: Entry, partitions: Sequence[Partition]) -> None:
        for batch in batches(partitions, _WRITE_BATCH):
            inputs = [_partition_input(entry, each) for each in batch]
            self._call_batch("BatchCreatePartition", _EXISTS, entry, PartitionInputList=inputs)

    def update_partitions(self, entry: Entry, partitions: Sequence[Partition]) -> None:
        for batch in batches(partitions, _WRITE_BATCH):
            updates = [{"PartitionValueList": e.values, "PartitionInput": _partition_input(entry, e)} for e in batch]
            self._call_batch("BatchUpdatePartition", None, entry, Entries=updates)

    def drop_partitions(self, entry: Entry, partitions: Sequence[Partition]) -> None:
        for batch in batches(partitions, _DELETE_BATCH):
            values = [{"Values": each.values} for each in batch]
            self._call_batch("BatchDeletePartition", _MISSING, entry, PartitionsToDelete=values)

    def close(self) -> None:
        """Leave the client open, since other syncs share it."""

    def _all_partitions(self, entry: Entry) -> Iterator[Record]:
        page: Record = {}
        while True:
            reply = self._call("GetPartitions", **self._database, TableName=entry.name, MaxResults=_READ_BATCH, **page)
            yield from reply.get("Partitions") or ()
            if not reply.get("NextToken"):  # a page may be empty, and not the last
                return
            page = {"NextToken": reply["NextToken"]}

    def _some_partitions(self, entry: Entry, among: Sequence[Values]) -> Iterator[Record]:
        for batch in batches(among, _READ_BATCH):
            keys = [{"Values": values} for values in batch]
            while keys:
                reply = self._call("BatchGetPartition", **self._database, TableName=entry.name, PartitionsToGet=keys)
                yield from reply.get("Partitions") or ()
                left = reply.get("UnprocessedKeys") or []
                # With no headway, they count as missing: adding one that is there does no harm.
                keys = left if len(left) < len(keys) else []

    def _table_input(self, entry: Entry) -> Record:
        stored = entry.stored or {"PartitionKeys": _column_records(entry.partition_keys, ())}
        writable = self._client.meta.service_model.shape_for("TableInput").members
        kept = {name: value for name, value in stored.items() if name in writable and value != ""}
        ours = {"Name": entry.name, "TableType": "EXTERNAL_TABLE", "Parameters": dict(entry.parameters)}
        return kept | ours | {"StorageDescriptor": _storage(entry, entry.location)}

    def _call_batch(self, operation: str, ignored_code: str | None, entry: Entry, **arguments: Any) -> None:
        """Send a batch request, whose reply succeeds as a whole and lists the partitions for which it failed."""

        def send() -> None:
            reply = self._send(operation, **self._database, TableName=entry.name, **arguments)
            codes = {str((each.get("ErrorDetail") or {}).get("ErrorCode")) for each in reply.get("Errors") or ()}
            if codes := codes - {ignored_code}:
                raise _refusal(operation, min(codes - _TRANSIENT or codes))

        self._retrying()(send)

    def _call(self, operation: str, ignored_code: str | None = None, **arguments: Any) -> Record:
        """Send a request with retries. After the error whose code is `ignored_code`, return an empty reply."""
        try:
            return self._retrying()(self._send, operation, **arguments)
        except _RefusedError as error:
            if error.code == ignored_code:
                return {}
            if error.code in (_EXISTS, "ConcurrentModificationException"):
                raise RaceError(f"Someone else keeps changing the table in Glue ({error.code}).") from None
            raise

    def _retrying(self) -> Retrying:
        return Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, _RefusedError) and error.is_transient),
            stop=stop_after_attempt(_ATTEMPTS) | stop_before_delay(self._deadline.seconds_left),
            wait=wait_random_exponential(0.2),
            reraise=True,
        )

    def _send(self, operation: str, **arguments: Any) -> Record:
        self._deadline.check()
        account = {"CatalogId": self._config.catalog_id} if self._config.catalog_id else {}
        try:
            return dict(getattr(self._client, botocore.xform_name(operation))(**account, **arguments))
        except Exception as error:
            failure = _translate_error(operation, self._client.meta.endpoint_url, error)
            if isinstance(error, _NO_CREDENTIALS) or failure.code in _BAD_CREDENTIALS:
                with _clients_lock:
                    _clients.clear()  # so that the next sync looks them up again
        raise failure  # out here it has no chain: a reply can quote keys and tokens


def _columns(records: Sequence[Record] | None) -> tuple[Column, ...]:
    return tuple(Column(each["Name"], each.get("Type") or "") for each in records or ())


def _column_records(columns: Sequence[Column], stored: Sequence[Record]) -> list[Record]:
    """Write columns as Glue's records. A column that is stored already keeps its comment and parameters."""
    before = {each["Name"].lower(): each for each in stored}
    return [before.get(name, {}) | {"Name": name, "Type": kind} for name, kind in columns]


def _storage(entry: Entry, location: str) -> Record:
    stored: Record = (entry.stored or {}).get("StorageDescriptor") or {}
    serde = {"SerializationLibrary": SERDE, "Parameters": dict(entry.serde_parameters)}
    return stored | {
        "Location": location,
        "Columns": _column_records(entry.columns, stored.get("Columns") or ()),
        "InputFormat": entry.input_format,
        "OutputFormat": OUTPUT_FORMAT,
        "SerdeInfo": (stored.get("SerdeInfo") or {}) | serde,
    }


def _partition_input(entry: Entry, partition: Partition) -> Record:
    storage = _storage(entry, partition.location)
    return {"Values": partition.values, "StorageDescriptor": storage, "Parameters": partition.stored or {}}


def _refusal(operation: str, code: str, cause: str = "", *, is_transient: bool = False) -> _RefusedError:
    cause = cause or _EXPLANATIONS.get(code, "it refused. Check its health and settings, then sync again.")
    error = _RefusedError(f"Glue's {operation} failed ({code}): {cause}")
    error.code, error.is_transient = code, is_transient or code in _TRANSIENT
    return error


def _translate_error(operation: str, endpoint: str, error: Exception) -> _RefusedError:
    kind = type(error).__name__
    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        code = str(error.response.get("Error", {}).get("Code"))
        return _refusal(operation, code, is_transient=status in (429, 500, 502, 503, 504))
    if isinstance(error, _NO_CREDENTIALS):
        return _refusal(operation, kind, f"no credentials were found. {_GIVE_CREDENTIALS}")
    if isinstance(error, boto.ConnectionError | boto.HTTPClientError):
        host = urlsplit(endpoint).netloc.rpartition("@")[2]
        cause = f"{host} is unreachable or does not answer. Check `catalog.region`, the endpoint and the network."
        return _refusal(operation, kind, cause, is_transient=True)
    return _refusal(operation, kind, "the request could not be made. Check `catalog` and the AWS_ variables.")


def _client_for(config: CatalogConfig, storage_options: Mapping[str, Any]) -> Any:
    """Return a client that the process's tables and threads share, as one takes a fifth of a second to make."""
    given = {**(storage_options.get("client_kwargs") or {}), **storage_options}
    # The keys of another store than AWS's must not be sent to AWS.
    if config.profile or given.get("endpoint_url") not in (None, config.endpoint_url):
        given = {}
    arguments = {
        "region_name": config.region or given.get("region_name") or os.environ.get("AWS_REGION"),
        "endpoint_url": config.endpoint_url,
        "aws_access_key_id": given.get("key") or given.get("aws_access_key_id"),
        "aws_secret_access_key": given.get("secret") or given.get("aws_secret_access_key"),
        "aws_session_token": given.get("token") or given.get("aws_session_token"),
    }
    profile, seconds = config.profile or given.get("profile"), config.timeout.total_seconds()
    environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    key = repr((os.getpid(), arguments, profile, seconds, environment))
    settings = Config(
        connect_timeout=min(_CONNECT_SECONDS, seconds),
        read_timeout=min(_READ_SECONDS, seconds),
        retries={"total_max_attempts": 1},
    )
    with _clients_lock:
        try:
            if key not in _clients:
                session = botocore.session.Session(profile=profile)
                _clients[key] = session.create_client("glue", config=settings, **arguments)
            return _clients[key]
        except boto.NoRegionError:
            problem = "Glue's region is not known. Set `catalog.region`, or AWS_REGION."
        except Exception as error:
            problem = f"Cannot set up Glue ({type(error).__name__}). Check `catalog` and the AWS_ variables."
    raise CatalogError(problem)
