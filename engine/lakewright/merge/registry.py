"""This module finds the record merger of a table. Rules are registered in `lakewright.config.merge_rules`."""

from pkgutil import resolve_name

from lakewright.config.table import TableContract
from lakewright.merge.custom import CustomMerger, MergeRule
from lakewright.merge.record_merger import RecordMerger


def record_merger(contract: TableContract, rule: MergeRule | None = None) -> RecordMerger:
    """Return the contract's merger. Without the user's `rule`, a custom one can describe itself but cannot merge."""
    merger: RecordMerger = CustomMerger(contract, rule) if rule else resolve_name(contract.merge_spec.merger)(contract)
    return merger
