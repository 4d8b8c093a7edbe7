"""A tree's root-to-leaf paths as rows padded on the right, for layers that must read each sequence whole.

Every token of the tree has one owner: the first place, in the first group of rows, that holds it. Work that is the
same wherever a token stands is done for the owners alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class PathGroup(NamedTuple):
    """`slots` is `[rows, width]`: the tree's slot at each place. A row's padding repeats its last token.

    `owners` lists the flat places that own a token. With the owners of this group and those before it laid end to
    end, `sources` says where among them each place finds its token.
    """

    slots: np.ndarray
    owners: np.ndarray
    sources: np.ndarray


def group_by_length(lengths: Sequence[int], overhead: int, count: int | None = None) -> list[list[int]]:
    """The groups with the fewest padded slots, if each group costs `overhead` slots more. The longest comes first.

    >>> group_by_length([10, 90, 12, 100], overhead=20)
    [[3, 1], [2, 0]]
    >>> group_by_length([10, 90, 12, 100], overhead=500)
    [[3, 1, 2, 0]]

    With `count` there are exactly that many, which repeat the shortest row if there are too few.

    >>> group_by_length([10, 90], overhead=500, count=3)
    [[1], [0], [0]]
    """
    order = np.argsort(-np.array(lengths), kind="stable")
    widths = np.array(lengths)[order]
    size = len(order)
    costs = np.zeros(size + 1, dtype=np.int64)
    starts = [0] * (size + 1)
    for end in range(1, size + 1):
        options = costs[:end] + widths[:end] * (end - np.arange(end)) + overhead
        starts[end] = int(options.argmin())
        costs[end] = options[starts[end]]
    groups = []
    end = size
    while end:
        groups.append(order[starts[end] : end].tolist())
        end = starts[end]
    if count is None or len(groups) == count:
        return groups[::-1]
    return [part.tolist() or [int(order[-1])] for part in np.array_split(order, count)]


def lay_out(groups: Sequence[Sequence[np.ndarray]], width: int = 0) -> tuple[list[PathGroup], np.ndarray]:
    """Pad each group of paths, to at least `width`. Also gives each slot's place among the owners of all groups.

    >>> (first, second), places = lay_out([[np.array([0, 1, 2]), np.array([0, 3])], [np.array([0, 4])]])
    >>> first.slots.tolist(), first.owners.tolist(), first.sources.tolist()
    ([[0, 1, 2], [0, 3, 3]], [0, 1, 2, 4], [0, 1, 2, 0, 3, 3])
    >>> second.owners.tolist(), second.sources.tolist(), places.tolist()
    ([1], [0, 4], [0, 1, 2, 3, 4])
    """
    places = np.full(max(path.max() for paths in groups for path in paths) + 1, -1)
    owned = 0
    found = []
    for paths in groups:
        columns = np.arange(max(width, *map(len, paths)))
        slots = np.stack([path.take(columns, mode="clip") for path in paths])
        distinct, first = np.unique(slots, return_index=True)
        owners = np.sort(first[places[distinct] < 0])
        places[slots.flat[owners]] = owned + np.arange(len(owners))
        owners = owners if len(owners) else first[:1]  # quantized kernels take no empty input
        found.append(PathGroup(slots, owners, places[slots.reshape(-1)]))
        owned += len(owners)
    return found, places
