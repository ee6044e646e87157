"""The problems of a project file are collected here, so that one error can list them all by their place."""

import difflib
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from lakewright.config.document import Place

_Model = TypeVar("_Model", bound=BaseModel)

_MESSAGES = {
    "missing": "is required",
    "model_type": "should be a mapping of `name: value` lines",
    "dict_type": "should be a mapping of `name: value` lines",
    "tuple_type": "should be one text value, or a list of them",
    "byte_size_unit": "should be a size such as 128MiB",
    "too_short": "should not be empty",
}


class Problems:
    """This keeps the first problem at each place. Values are quoted as written, before any variable is filled in."""

    def __init__(self, written: dict[str, Any], unset: dict[Place, str], known_settings: Sequence[str]) -> None:
        self._known_settings = known_settings
        self._written = written
        self.lines: dict[Place, str] = {}
        for place, message in unset.items():
            self.add(place, message)

    def add(self, place: Place, message: str) -> None:
        where = ".".join(map(str, place))
        if len(place) > 1 and place[0] in ("tables", "windows"):
            where = f"{str(place[0])[:-1]} {place[1]!r}"
            where += f", field {'.'.join(map(str, place[2:]))}" if place[2:] else ""
        self.lines.setdefault(place, f"{where}: {message}")

    def add_quoting(self, place: Place, message: str) -> None:
        """Add a problem, and quote the value at its place unless that may be a secret."""
        place = self._origin(place)
        value = self._value(place)
        # A URL may hold a password.
        is_secret = (
            place[0] == "control"
            or not {"storage_options", "kafka", "url", "notify", "stop", "restart"}.isdisjoint(place)
            or ":/" in str(value)
        )
        quotable = isinstance(value, str | int | float) and not is_secret
        self.add(place, f"{message} (found {value!r:.80})" if quotable else message)

    def validate(self, model: type[_Model], given: dict[str, Any], at: Place) -> _Model | None:
        """Build the model, or record its problems and return None."""
        try:
            return model.model_validate(given)
        except ValidationError as error:
            found = error.errors(include_input=False)
        for problem in found:
            kind, place = problem["type"], (*at, *(part for part in problem["loc"] if part != "[key]"))
            if kind == "extra_forbidden":
                others = [name for name in self._known_settings if name != place[-1]]
                close = difflib.get_close_matches(str(place[-1]), others, n=1, cutoff=0.7)
                hint = f"; did you mean `{close[0]}`?" if close else ""
                self.add(self._origin(place), f"is not a setting here{hint}")
            # pydantic counts only the valid items of a list.
            elif kind != "too_short" or all(other["loc"][:-1] != problem["loc"] for other in found):
                self.add_quoting(place, _MESSAGES.get(kind, problem["msg"].removeprefix("Value error, ")))
        return None

    def _origin(self, place: Place) -> Place:
        """Blame `defaults`, once, for what the tables took from it."""
        if len(place) > 2 and place[0] == "tables" and self._value(place[:3]) is None:
            inherited = ("defaults", *place[2:])
            place = inherited if self._value(inherited[:2]) is not None else place
        return place[:-1] if place[-1:] == (0,) and isinstance(self._value(place[:-1]), str) else place

    def _value(self, place: Place) -> object:
        value: Any = self._written
        for part in place:
            value = as_mapping(dict(enumerate(value)) if isinstance(value, list) else value).get(part)
        return value


def as_mapping(value: object) -> dict[Any, Any]:
    """Treat anything but a mapping as an empty one, since validation reports it."""
    return value if isinstance(value, dict) else {}
