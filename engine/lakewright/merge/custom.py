"""A user's own merge rule."""

from abc import ABC, abstractmethod

import pyarrow as pa


class MergeRule(ABC):
    """Decides what a key's row becomes when another arrives.

    It runs in the writer, which stores the result as a whole row. So readers and services need no rule.
    """

    @property
    def name(self) -> str:
        """What the table records. A writer must bring a rule of this name: letters, digits, `_`, `.` and `-`."""
        return type(self).__name__

    @abstractmethod
    def merge(self, older: pa.Table, newer: pa.Table) -> pa.Table:
        """Row n of each table is a version of the same key. Return a table whose row n is that key's new row.

        Both have the table's columns, and `newer` arrived later. Deletes never come here. It may be called from
        several threads at once, and again for the same rows if a write is retried.
        """
