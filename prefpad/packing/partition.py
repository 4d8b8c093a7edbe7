"""Which sequences share a pass under a token budget. Apart from sorting, the work is linear in the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from prefpad.collate.pad import round_up
from prefpad.encode.tokens import shared_length
from prefpad.packing.sequences import Sequences, TokenSequence


class Size(NamedTuple):
    """What a pass's time and memory follow: its slots, gathered keys, attention scores and scored tokens."""

    tokens: int
    keys: int
    attended: int
    scored: int
    images: int = 0  # the tokens of its distinct images, for which a vision tower runs
    segments: int = 1  # the tree's, or the padded rows

    @property
    def terms(self) -> np.ndarray:
        """What the language model's memory is linear in, starting with a constant."""
        return np.array([1, *self[:4]])


@dataclass(frozen=True)
class Slots:
    """How sequences are laid out for a pass: in a tree or in padded rows, rounded up to `multiple`."""

    packed: bool
    multiple: int | None = None

    def size(self, rows: Sequence[TokenSequence]) -> Size:
        """
        >>> rows = [TokenSequence(np.array(ids), np.array([2])) for ids in ([1, 2, 3, 4], [1, 2, 5])]
        >>> Slots(packed=True).size(rows)
        Size(tokens=5, keys=7, attended=17, scored=2, images=0, segments=2)
        >>> Slots(packed=False).size(rows)
        Size(tokens=8, keys=8, attended=32, scored=2, images=0, segments=2)
        """
        scored = sum(len(row.targets) for row in rows)
        images = sum({image.key: image.tokens for row in rows if row.images for image in row.images.rows[0]}.values())
        if not self.packed:
            width = round_up(max(len(row.ids) for row in rows), self.multiple)
            return Size(len(rows) * width, len(rows) * width, len(rows) * width**2, scored, images, len(rows))
        ordered = sorted((row.ids for row in rows), key=np.ndarray.tobytes, reverse=True)
        lengths = np.array([len(ids) for ids in ordered])
        new = lengths - [0, *(shared_length(a, b) for a, b in pairwise(ordered))]
        tokens = round_up(int(new.sum()), self.multiple)
        segments = int((new > 0).sum() + (tokens > new.sum()))  # the padding is one
        return Size(tokens, int(lengths[new > 0].sum()), int(new @ lengths), min(scored, tokens), images, segments)

    def count(self, rows: Sequence[TokenSequence]) -> int:
        return self.size(rows).tokens

    def split(self, sequences: Sequences, budget: int | None, passes: int = 1) -> list[list[int]]:
        """Group the examples into at least `passes` parts of at most `budget` slots. An example is never divided."""
        parts = [list(range(len(sequences.examples)))]
        if budget is not None and self.count(sequences.rows) > budget:
            groups = [[sequences.rows[row] for row in example.rows] for example in sequences.examples]
            parts = self._fill_trees(groups, budget) if self.packed else self._fill_rows(groups, budget)
        while len(parts) < min(passes, len(sequences.examples)):
            largest = parts.pop(max(range(len(parts)), key=lambda index: len(parts[index])))
            parts += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
        return parts

    def _fill_trees(self, groups: list[list[TokenSequence]], budget: int) -> list[list[int]]:
        """Sorted, neighbours share the most. An example is charged for what it adds to the one before it."""
        exact, tokens = Slots(packed=True), 0
        parts: list[list[int]] = []
        for index in sorted(range(len(groups)), key=lambda index: groups[index][0].ids.tobytes()):
            before = groups[parts[-1][-1]] if parts else []
            tokens += exact.count(before + groups[index]) - (exact.count(before) if before else 0)
            if parts and round_up(tokens, self.multiple) <= budget:
                parts[-1].append(index)
            else:
                parts.append([index])
                tokens = exact.count(groups[index])
        return parts

    def _fill_rows(self, groups: list[list[TokenSequence]], budget: int) -> list[list[int]]:
        """Sorted by length, neighbours waste the least padding."""
        widths, rows = [self.count(group) // len(group) for group in groups], 0
        parts: list[list[int]] = []
        for index in sorted(range(len(groups)), key=widths.__getitem__):
            rows += len(groups[index])
            if parts and rows * widths[index] <= budget:
                parts[-1].append(index)
            else:
                parts.append([index])
                rows = len(groups[index])
        return parts


def merge_neighbours(tokens: np.ndarray, budget: int) -> list[list[int]]:
    """Runs of batches that fit one pass on every rank. `tokens` is `[ranks, batches]`.

    Every rank gets the same runs, and the batches keep their order, so the ranks make the same collective calls.

    >>> merge_neighbours(np.array([[4, 4, 4, 20, 1], [1, 1, 9, 1, 1]]), budget=10)
    [[0, 1], [2], [3], [4]]
    """
    runs: list[list[int]] = []
    filled = np.zeros(len(tokens), dtype=np.int64)
    for index, column in enumerate(tokens.T):
        filled = filled + column
        if runs and filled.max() <= budget:
            runs[-1].append(index)
        else:
            runs.append([index])
            filled = column
    return runs
