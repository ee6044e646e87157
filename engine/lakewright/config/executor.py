"""`executor` says where a table's heavy work runs, if not on this machine's threads."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator, ByteSize

from lakewright.config.table import Settings
from lakewright.config.values import Duration

_ADDRESS = re.compile(r"(?:(?:tcp|tls)://)?(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", re.ASCII)


def _address(text: str) -> str:
    if not (found := _ADDRESS.fullmatch(text)) or not 0 < int(found[1]) < 2**16:
        raise ValueError("should be a scheduler's address, such as tcp://scheduler:8786 or tls://scheduler:8786")
    return text


class ExecutorConfig(Settings):
    """Work of at least `min_size` goes to a Dask scheduler. `timeout` is the wait for that, or for a worker."""

    dask: Annotated[str, AfterValidator(_address)]
    min_size: ByteSize = ByteSize(16 * 2**20)
    timeout: Duration = timedelta(minutes=1)
