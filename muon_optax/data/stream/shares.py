"""How a dataset's files are dealt out to readers, and put in seeded orders.

The files are laid end to end and cut into equal lengths, one for each reader. A cut that falls
near the edge of a file moves there, so with enough files each has one reader. Any other cut
divides the file's rows. Equal lengths matter: a reader with less data would repeat it more often.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

# A part of a file is a range within [0, WHOLE).
WHOLE = 2**32
# A cut may move by one part in this many of a reader's length.
_SLACK = 20


class Share(NamedTuple):
    """The part ``[start, end)`` of file number ``file``, which at most ``readers`` divide."""

    file: int
    start: int = 0
    end: int = WHOLE
    readers: int = 1

    @property
    def whole(self) -> bool:
        return self.end - self.start == WHOLE

    def holds(self, index: int) -> bool:
        """Whether the file's row ``index`` is in this part. Golden-ratio steps spread evenly."""
        return self.start <= index * 0x9E3779B9 % WHOLE < self.end


def deal(sizes: Sequence[int], reader: int = 0, readers: int = 1) -> list[Share]:
    """One reader's shares. Over all readers, every row of every file is in exactly one."""
    edges = [0, *itertools.accumulate(max(size, 1) * readers for size in sizes)]
    length = edges[-1] // readers

    def cut(at: int) -> int:
        right = bisect.bisect_left(edges, at)
        nearest = min(edges[max(right - 1, 0) : right + 1], key=lambda edge: abs(edge - at))
        return nearest if abs(nearest - at) * _SLACK <= length else at

    low, high = cut(reader * length), cut((reader + 1) * length)
    shares = []
    for file in range(bisect.bisect_right(edges, low) - 1, bisect.bisect_left(edges, high)):
        size = edges[file + 1] - edges[file]
        start, end = (min(max(at - edges[file], 0), size) * WHOLE // size for at in (low, high))
        shares.append(Share(file, start, end, readers))
    return shares


def permutation(size: int, *key: int) -> np.ndarray:
    """An order of ``range(size)`` that only ``key`` decides."""
    # NumPy promises a stable stream for its bit generators, but not for `Generator.permutation`.
    return np.argsort(np.random.PCG64(key).random_raw(size), kind="stable")


def shuffled(items: Sequence[T], *key: int) -> list[T]:
    return [items[i] for i in permutation(len(items), *key)]
