"""This module loads a project's own merge rule, `merge: module:Class`. It is imported only when its table is opened."""

import hashlib
import importlib
import re
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from lakewright.config.project import TableConfig
from lakewright.errors import ConfigError
from lakewright.merge.custom import MergeRule


def load_rule(config: TableConfig) -> MergeRule | None:
    """Import the table's own merge rule. Return None if its rule is built in."""
    module_name, _, class_name = config.contract.merge.partition(":")
    if not class_name:
        return None

    def refused(problem: str) -> ConfigError:
        return ConfigError(f"Table {config.name!r}, merge {config.contract.merge!r}: {problem}.")

    try:
        found = getattr(_import(module_name, config.folder), class_name, None)
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module_name}.".startswith(missing.removeprefix(f"{_package_name(config.folder)}.") + "."):
            file = config.folder / f"{module_name.replace('.', '/')}.py"
            raise refused(f"there is no module {module_name!r}. Write it as {file}, or install it") from None
        raise refused(f"importing {module_name!r} raised {type(error).__name__}: {error}") from error
    if found is None:
        raise refused(f"the module {module_name!r} has no {class_name!r}. Name a class that it defines")
    if not (isinstance(found, type) and issubclass(found, MergeRule)):
        raise refused(f"{class_name!r} is not a MergeRule. Make it a subclass of lakewright.MergeRule")
    try:
        rule = found()
    except Exception as error:
        raise refused(f"{class_name}() raised {type(error).__name__}: {error}") from error
    if not (isinstance(rule.name, str) and re.fullmatch(r"[\w.-]+", rule.name)):
        raise refused(f"its name is {rule.name!r}. Give it one of letters, digits, `_`, `.` and `-`")
    return rule


def contract_arguments(config: TableConfig) -> dict[str, Any]:
    """Return every setting of the contract, unset ones too, as `Table.create` and `Table.migrate` take them."""
    return config.contract.model_dump() | {"merge": load_rule(config) or config.contract.merge}


def _import(name: str, folder: Path) -> ModuleType:
    importlib.invalidate_caches()
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # for what the rule imports; last, so that it hides no library
    top = name.partition(".")[0]
    if not ((folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file()):
        return importlib.import_module(name)
    # In a package of its own, a project's `rules.py` is never taken for another project's, or for a library.
    spec = ModuleSpec(_package_name(folder), None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(spec.name, module_from_spec(spec))
    return importlib.import_module(f"{spec.name}.{name}")


def _package_name(folder: Path) -> str:
    return f"lakewright_project_{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
