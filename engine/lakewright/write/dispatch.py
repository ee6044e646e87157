# TRANSITIONAL
from typing import Any

Dispatcher = Any
