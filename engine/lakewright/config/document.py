"""The project file is read as plain data: YAML with no repeated key, and `${VARIABLE}` filled in."""

import os
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from lakewright.errors import ConfigError

MAX_VALUES = 1_000_000
MAX_DEPTH = 16

Place = tuple[str | int, ...]

_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """libyaml parses ten times faster. Python composes, since libyaml would overflow its stack on deep nesting."""

    def __init__(self, stream: BinaryIO) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        yaml.composer.Composer.__init__(self)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                # A key is a name: a column called `on` or a table called `2026` is no boolean or number.
                key.tag = "tag:yaml.org,2002:str"
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_document(file: Path) -> dict[str, Any]:
    try:
        # Given a stream, PyYAML keeps no snippet of the text, which may hold a password.
        with file.open("rb") as stream:
            document = yaml.load(stream, _Loader)
    except FileNotFoundError:
        remedy = "Name one with --project, or start one with `lakewright init`."
        raise ConfigError(f"There is no project file at {file}. {remedy}") from None
    except OSError as error:
        raise ConfigError(f"{file}: cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        began = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        # A password that starts with * or ! reads as an alias or a tag, which PyYAML would quote.
        problem = re.sub(r"\b(alias|tag|handle) ['\"].*", r"\1; put quotes around the value", str(error.problem))
        raise ConfigError(f"{file}{line}: not valid YAML: {problem}{began}.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError(f"{file}: not valid YAML. Save it as UTF-8 text, with quotes around any date.") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{file}: a project file is a YAML mapping that holds `root` and `tables`.")
    return document


def escape_variables(text: str) -> str:
    """Write text so that a project file reads it back unchanged, even if it holds something like `${NAME}`."""
    return re.sub(r"\$\{[A-Za-z_]\w*\}", r"$\g<0>", text)


def expand(document: dict[str, Any], file: Path) -> tuple[dict[str, Any], dict[Place, str]]:
    """Fill in the variables, and say where one is not set. A variable's value is never read as YAML."""
    unset: dict[Place, str] = {}
    values = 0

    def fill(match: re.Match[str], place: Place) -> str:
        if match[1]:
            return match[0][1:]
        # An empty value would turn `${LAKE}/orders` into a folder at the top of the disk.
        if not os.environ.get(match[2]):
            unset[place] = f"the environment variable {match[2]} is not set, or is empty"
        return os.environ.get(match[2]) or match[0]

    def walk(value: Any, place: Place) -> Any:
        nonlocal values
        values += 1
        if values > MAX_VALUES or len(place) > MAX_DEPTH:
            raise ConfigError(f"{file}: holds over {MAX_VALUES:,} values, or nests over {MAX_DEPTH} deep.")
        if isinstance(value, dict):
            # A setting with nothing after its colon takes its default.
            return {key: walk(item, (*place, key)) for key, item in value.items() if item is not None or place}
        if isinstance(value, list):
            return [walk(item, (*place, number)) for number, item in enumerate(value)]
        return _VARIABLE.sub(lambda match: fill(match, place), value) if isinstance(value, str) else value

    return walk(document, ()), unset
