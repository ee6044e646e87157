"""A dialect holds all that differs between table versions, so no other package compares a version number."""

from lakewright.format.dialects.base import Dialect
from lakewright.format.dialects.version6 import Version6
from lakewright.format.dialects.version8 import Version8

__all__ = ["DIALECTS", "Dialect"]

DIALECTS: dict[int, Dialect] = {dialect.version: dialect for dialect in (Version6(), Version8(), Dialect())}
