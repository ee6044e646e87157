"""This module tells whether a file whose content has changed was mended, or whether its name was used again.

A mended file keeps its place in the order. Under a name that is used again, the rows are new and win ties.
"""

from collections.abc import Mapping

from lakewright.sources.files import names
from lakewright.sources.files.checkpoint import TakenFile
from lakewright.sources.files.content import Inspection

# A mend seldom touches this many rows and spares none.
_TELLING_ROWS = 3
_OTHER_MONTHS = 11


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
    # A month's name is used again only after a year, and its file may be mended throughout before that.
    other_months = {month for other in later for month in names.months_in(other)} - names.months_in(name)
    is_new = None if names.months_in(name) and 0 < len(other_months) < _OTHER_MONTHS else True
    if sampled >= _TELLING_ROWS and not kept:
        return is_new
    # Exports of a whole table repeat most of one another's rows, so there the rows that are left tell nothing.
    rows = set(found.content.sample)
    shared = max((len(rows.intersection(each.content.sample)) for each in later.values()), default=0)
    if names.is_serial(name):
        # A counter that has not passed one digit may as well go round.
        may_go_round = all(len(word) == 1 for each in (name, *later) for word in names.words_of(each))
        return None if may_go_round and 2 * shared >= len(rows) > 0 else False
    if sampled > 1 and 2 * kept < sampled:
        return is_new
    if kept and 2 * shared < len(rows):
        return False
    if not names.is_numbered(name):
        return is_new
    return None if sampled else False
