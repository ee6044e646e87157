"""A `module:function` hook runs in this process, so that its time limit can end it."""

import asyncio
import inspect
import pkgutil
import sys
from pathlib import Path

if __name__ == "__main__":
    name, table = sys.argv[1:]
    sys.path.insert(0, str(Path.cwd()))
    if inspect.iscoroutine(result := pkgutil.resolve_name(name)(table)):
        asyncio.run(result)
