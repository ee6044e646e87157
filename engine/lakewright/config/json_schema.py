"""The project file's JSON Schema, for editors, is made from the models. It describes values as YAML writes them."""

import json
from datetime import timedelta
from typing import Any

from pydantic import ByteSize
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from lakewright.config import project, values
from lakewright.config.merge_rules import MERGE_RULES

_NOTHING = {"type": "null"}
_VARIABLE = {"type": "string", "pattern": r"\$\{\w+\}"}
_MAY_BE_A_VARIABLE = ("int", "float", "bool", "literal", "timedelta")


class _AsWritten(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        inner = super().generate_inner(schema)
        return _either(inner, _VARIABLE) if schema["type"] in _MAY_BE_A_VARIABLE else inner

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        """Any validator but `one_or_many` says what it takes in its `json_schema_input_type`."""
        inner = super().function_before_schema(schema)
        return _either(inner, inner["items"]) if schema["function"]["function"] is values.one_or_many else inner

    def timedelta_schema(self, schema: core_schema.TimedeltaSchema) -> JsonSchemaValue:
        return {"type": "string", "pattern": f"^{values.DURATION.pattern}$", "examples": ["30m", "4h"]}

    def encode_default(self, dft: Any) -> Any:
        if isinstance(dft, timedelta):
            seconds = int(dft.total_seconds())
            return next(f"{seconds // n}{unit}" for unit, n in (("h", 3600), ("m", 60), ("s", 1)) if seconds % n == 0)
        return dft.human_readable().replace(".0", "") if isinstance(dft, ByteSize) else super().encode_default(dft)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _either(first: JsonSchemaValue, second: JsonSchemaValue) -> JsonSchemaValue:
    """Join two schemas into one flat choice, with the default outside it, where editors look."""
    outside = {name: first[name] for name in first if "anyOf" in first or name == "default"}
    choices = first.get("anyOf") or [{name: first[name] for name in first if name not in outside}]
    return outside | {"anyOf": [*choices, *(each for each in second.get("anyOf", [second]) if each not in choices)]}


def project_schema() -> dict[str, Any]:
    """It checks each setting alone. How they agree with each other is for `lakewright validate`."""
    models = (project.ProjectSettings, *project.TABLE_PARTS)
    _, found = models_json_schema([(model, "validation") for model in models], schema_generator=_AsWritten)
    definitions = found["$defs"]
    top, *parts = (definitions.pop(model.__name__) for model in models)

    # Nothing is required of a table, since `defaults` may give it. A null takes back what that gave.
    table = {name: setting for part in parts for name, setting in part["properties"].items()}
    table["merge"] = {"anyOf": [{"enum": list(MERGE_RULES)}, {"type": "string", "pattern": ":"}, _VARIABLE]}
    table["key_scope"]["anyOf"].append({"const": "global"})
    definitions["Table"] = {
        "description": "A table: its contract, its policy and its sources.",
        "type": "object",
        "properties": {name: _either(setting, _NOTHING) for name, setting in table.items()},
        "additionalProperties": False,
    }
    settings = top["properties"]
    settings["defaults"] = {"$ref": "#/$defs/Table"}
    settings["tables"] = {"type": "object", "additionalProperties": {"$ref": "#/$defs/Table"}}
    for name, setting in settings.items():
        if "$ref" in setting:
            setting.pop("default", None)  # each of its settings has its own
        if name not in top["required"]:
            settings[name] = _either(setting, _NOTHING)
    return {"$schema": _AsWritten.schema_dialect, **top, "title": "lakewright.yaml", "$defs": definitions}


def schema_text() -> str:
    return json.dumps(project_schema(), indent=1) + "\n"
