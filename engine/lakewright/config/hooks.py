"""`outside_writers` says how a window stops and restarts the writers of other engines."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field

from lakewright.config.table import Settings
from lakewright.config.values import Duration, OneOrMore


def _hook(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)*:\w+", value):
        return value
    if isinstance(value, list | tuple) and value and all(type(each) in (str, int) for each in value):
        arguments = tuple(map(str, value))
        if arguments[0] and "\0" not in "".join(arguments):
            return arguments
    raise ValueError("give module:function, or a command as a list of text arguments; no shell is used")


Hook = Annotated[str | tuple[str, ...], BeforeValidator(_hook)]


class OutsideWriters(Settings):
    """Each hook runs once for a table, and may take `timeout`."""

    stop: Hook = Field(repr=False)  # an argument may be a secret
    restart: Hook = Field(repr=False)
    timeout: Duration = timedelta(minutes=5)
    tables: OneOrMore[str] = ()

    def covers(self, table: str) -> bool:
        return not self.tables or table in self.tables
