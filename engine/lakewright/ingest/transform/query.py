"""This runs a source's `transform`: one DuckDB query over the rows of a file or a batch, which it calls `source`."""

import os
import re
from collections.abc import Iterator, Mapping

import duckdb
import pyarrow as pa

from lakewright.errors import ConfigError, DataError, LakewrightError
from lakewright.execution.sql import BATCH_ROWS, Workspace, cause
from lakewright.sources.rows import Rows

_SHORTEST_SECRET = 4

# On a cluster's worker: the names of the variables that other processes filled into their queries, by value.
_remote_variables: dict[str, str] = {}


class _Input:
    """This gives each scan the rows from the top. A query that reads `source` twice would find a plain stream empty."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.error: BaseException | None = None

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self._rows.schema, self._batches()).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._rows.batches()
        except (LakewrightError, KeyboardInterrupt) as error:
            self.error = error  # DuckDB passes on only its text
            raise


def variables_in(query: str) -> dict[str, str]:
    """Map each variable's value that the query holds to the variable's name."""
    known = _remote_variables | {value: name for name, value in os.environ.items()}
    return {value: name for value, name in known.items() if len(value) >= _SHORTEST_SECRET and value in query}


def hide_in_errors(variables: Mapping[str, str]) -> None:
    _remote_variables.update(variables)


def _cause(error: Exception, query: str) -> str:
    """DuckDB quotes parts of the query, and what `${VARIABLE}` put there may be a secret."""
    message = str(error)
    for value, name in sorted(variables_in(query).items(), key=lambda variable: -len(variable[0])):
        message = message.replace(value, f"${{{name}}}")
    return cause(message)


def _failed_on_rows(error: Exception, query: str) -> DataError:
    """DuckDB's message quotes the values that it failed on, so ours takes only its opening words, the kind of error."""
    message = _cause(error, query)
    kind = "".join(re.findall(r"\A[A-Za-z ]+? Error(?=:)", message)) or type(error).__name__
    return DataError(f"its `transform` failed on a value: {kind}", values=message)


def check_query(query: str) -> None:
    """Refuse anything but one query. This needs no rows."""
    try:
        statements = duckdb.extract_statements(query)
    except duckdb.Error as error:
        raise ConfigError(f"its `transform` is not valid SQL: {_cause(error, query)}") from None
    if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
        raise ConfigError("its `transform` must be one query, such as SELECT * FROM source.")


def transform(rows: Rows, query: str, workspace: Workspace) -> Rows:
    """Return the query's result. Raise DataError at once if the query does not suit the columns."""

    def batches() -> Iterator[pa.RecordBatch]:
        source = _Input(rows)
        with workspace.connect() as connection:
            try:
                connection.register("source", source)
                yield from connection.sql(query).to_arrow_reader(BATCH_ROWS)
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                raise source.error or _failed_on_rows(error, query) from None

    check_query(query)
    with workspace.connect() as connection:
        try:
            connection.register("source", _Input(rows))
            relation = connection.sql(query)
            schema = relation.limit(0).to_arrow_table().schema
            schema = pa.schema([field.with_name(name) for field, name in zip(schema, relation.columns, strict=True)])
        except (duckdb.Error, pa.ArrowException) as error:
            # The names that DuckDB suggests are values, if the file lacks its header.
            message = _cause(error, query)
            raise DataError(f"its `transform` failed: {message.partition(' Candidate ')[0]}", values=message) from None
    return Rows(schema, batches, is_text=False)
