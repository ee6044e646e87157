"""A `module:function` hook runs in this process, so that its time limit can end it."""

import asyncio
import inspect
import pkgutil
import sys
from pathlib import Path


def main(name: str, table: str) -> None:
    sys.path.insert(0, str(Path.cwd()))
    result = pkgutil.resolve_name(name)(table)
    if inspect.iscoroutine(result):
        asyncio.run(result)


if __name__ == "__main__":
    main(*sys.argv[1:])
