"""This module tells whether a file whose content has changed was mended, or whether its name was used again.

A mended file keeps its place in the order. Under a name that is used again, the rows are new and win ties.
"""

from collections.abc import Mapping

from lakewright.sources.files import names
from lakewright.sources.files.checkpoint import TakenFile
from lakewright.sources.files.content import Inspection

# A mend seldom touches this many rows and spares none.
_TELLING_ROWS = 3


def is_refilled(
    name: str, before: TakenFile, found: Inspection, later: Mapping[str, TakenFile], are_later_gone: bool
) -> bool | None:
    """Return None if nothing tells. `later` has the files that were taken after this one."""
    sampled, kept = len(before.content.sample), found.rows_kept
    if (dates := names.dates_in(name)) and any(names.dates_in(other) not in ([], dates) for other in later):
        return False
    if names.is_standing(name) or (are_later_gone and not names.is_numbered(name)):
        return True
    if are_later_gone and sampled and not kept:
        return True if sampled > 1 else None
    # The same keys in the same order are the same rows, unless later files have them too.
    keys = found.content.keys
    if later and keys and keys == before.content.keys and all(each.content.keys != keys for each in later.values()):
        return False
    if sampled >= _TELLING_ROWS and not kept:
        return True
    if names.is_serial(name):
        return False
    if sampled > 1 and 2 * kept < sampled:
        return True
    # Exports of a whole table repeat most of one another's rows, so there the rows that are left tell nothing.
    rows = set(found.content.sample)
    if kept and all(2 * len(rows.intersection(each.content.sample)) < len(rows) for each in later.values()):
        return False
    if not names.is_numbered(name):
        return True
    return None if sampled else False
