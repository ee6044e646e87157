"""A space-filling curve gives each point one number, such that near points mostly get near numbers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


def z_order(axes: Sequence[Numbers], bits: int) -> Numbers:
    """Interleave the axes' bits, highest first. Each value is below `2**bits`, and all bits together fit in 63."""
    values = np.arange(2**bits, dtype=np.int64)
    spread = sum(((values >> bit) & 1) << (bit * len(axes)) for bit in range(bits))
    position = np.zeros(len(axes[0]), np.int64)
    for axis in axes:
        position = (position << 1) | np.take(spread, axis)
    return position


def hilbert_order(axes: Sequence[Numbers], bits: int) -> Numbers:
    """Unlike Z order, this curve never jumps. The method is J. Skilling's: "Programming the Hilbert curve", 2004."""
    turned = [axis.astype(np.int32) for axis in axes]
    first = turned[0]
    for level in range(bits - 1, 0, -1):
        below = (1 << level) - 1
        for axis in turned:
            # In the upper half of an axis the curve is mirrored; in the lower, that axis changes place with the first.
            upper = -((axis >> level) & 1)
            exchanged = (first ^ axis) & below & ~upper
            first ^= exchanged | (below & upper)
            axis ^= exchanged
    gray = z_order([axis.astype(np.int64) for axis in turned], bits)
    for shift in (1, 2, 4, 8, 16, 32):
        gray ^= gray >> shift
    return gray
