"""The packed row: a trie over a batch's sequences, in which each distinct prefix stands once.

Sorted, a sequence shares the most with the one before it. So each adds one *segment* to the row, the tokens after
that shared prefix, and the trie needs no nodes. There are never more segments than sequences.

`Slots` decides which groups share a pass under a budget. Apart from sorting, that work is linear in the tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from prefpad.collate.pad import round_up
from prefpad.core.groups import Group, Sample, samples_of
from prefpad.encode.tokens import shared_length

_KEYS_PER_TOKEN = 4  # the most that attention gathers at once. A tree that needs more is worked through in parts
_PART_KEYS_PER_TOKEN = 2  # in one part, which is gathered in fp32


@dataclass(frozen=True)
class Tree:
    """`paths[i]` lists the slots of sequence `i` in the row.

    Segment `s` fills the next `lengths[s]` slots. It attends along `contexts[s]`: its ancestors' slots, then its own.
    """

    input_ids: np.ndarray
    position_ids: np.ndarray
    paths: list[np.ndarray]
    lengths: list[int]
    contexts: list[np.ndarray]


def plan_tree(sequences: Sequence[np.ndarray], multiple: int | None = None) -> Tree:
    """Pack sequences, and round the row up to `multiple` with a segment that nothing reads.

    >>> tree = plan_tree([np.array([1, 2, 4, 5]), np.array([1, 2, 3]), np.array([1, 2])])
    >>> tree.input_ids, tree.position_ids
    (array([1, 2, 4, 5, 3]), array([0, 1, 2, 3, 2]))
    >>> tree.paths
    [array([0, 1, 2, 3]), array([0, 1, 4]), array([0, 1])]
    >>> tree.lengths, tree.contexts
    ([4, 1], [array([0, 1, 2, 3]), array([0, 1, 4])])
    """
    # Any order that is lexicographic in the tokens will do. Descending puts a sequence before its own prefixes.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes(), reverse=True)
    ids = []
    depths = []
    lengths = []
    contexts = []
    previous = path = np.empty(0, dtype=np.int64)
    paths = [path] * len(sequences)
    size = 0
    for index in order:
        sequence = sequences[index]
        shared = shared_length(previous, sequence)
        new = len(sequence) - shared
        path = paths[index] = np.concatenate([path[:shared], np.arange(size, size + new)])
        if new:
            ids.append(sequence[shared:])
            depths.append(np.arange(shared, len(sequence)))
            lengths.append(new)
            contexts.append(path)
        previous = sequence
        size += new
    if filler := round_up(size, multiple) - size:
        ids.append(np.full(filler, ids[0][ids[0] >= 0][0]))
        depths.append(np.zeros(filler, dtype=np.int64))
        lengths.append(filler)
        contexts.append(np.arange(size, size + filler))
    return Tree(np.concatenate(ids), np.concatenate(depths), paths, lengths, contexts)


def attention_parts(keys: Sequence[int], tokens: int) -> list[range]:
    """The runs of segments that attend together. `keys` has the length of each one's path.

    >>> attention_parts([5, 5, 5, 5], tokens=8)
    [range(0, 4)]
    >>> attention_parts([20] * 6, tokens=25)
    [range(0, 2), range(2, 4), range(4, 6)]
    """
    starts = [0]
    total = 0
    for index, length in enumerate(keys if sum(keys) > _KEYS_PER_TOKEN * tokens else ()):
        total += length
        if total > _PART_KEYS_PER_TOKEN * tokens:
            starts.append(index)
            total = length
    return [range(start, end) for start, end in pairwise([*starts, len(keys)])]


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

    def size(self, rows: Sequence[Sample]) -> Size:
        """
        >>> rows = [Sample(np.array(ids), np.array([2])) for ids in ([1, 2, 3, 4], [1, 2, 5])]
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
        paths = lengths[new > 0].tolist()
        parts = attention_parts(paths, tokens)
        segments = max(map(len, parts)) + int(tokens > new.sum())  # the padding is one
        keys = sum(paths) if len(parts) == 1 else (_PART_KEYS_PER_TOKEN + 1) * tokens  # a part, and the row in fp32
        return Size(tokens, keys, int(new @ lengths), min(scored, tokens), images, segments)

    def count(self, rows: Sequence[Sample]) -> int:
        return self.size(rows).tokens

    def pieces(self, groups: Sequence[Group], budget: int | None, *, indivisible: int) -> list[Group]:
        """The groups, with each that exceeds the budget cut into single samples, unless it has only `indivisible`."""
        found = []
        for group in groups:
            if budget is not None and len(group.samples) > indivisible and self.count(group.samples) > budget:
                found += [group.part([sample]) for sample in group.samples]
            else:
                found.append(group)
        return found

    def split(
        self, groups: Sequence[Group], budget: int | None, passes: int = 1, largest: int | None = None
    ) -> list[list[Group]]:
        """Deal the groups into at least `passes` parts of at most `budget` slots. None of them is divided.

        A tree may grow to `largest` slots by taking groups of which it holds most already.
        """
        parts = [list(groups)]
        if budget is not None and self.count(samples_of(groups)) > budget:
            parts = (
                self._fill_trees(groups, budget, largest or budget) if self.packed else self._fill_rows(groups, budget)
            )
        while len(parts) < min(passes, len(groups)):
            fullest = parts.pop(max(range(len(parts)), key=lambda index: len(parts[index])))
            parts += [fullest[: len(fullest) // 2], fullest[len(fullest) // 2 :]]
        return parts

    def _fill_trees(self, groups: Sequence[Group], budget: int, largest: int) -> list[list[Group]]:
        """Sorted, neighbours share the most. A group is charged for what it adds to the one before it."""
        exact = Slots(packed=True)
        tokens = 0
        parts: list[list[Group]] = []
        for group in sorted(groups, key=lambda group: group.samples[0].ids.tobytes()):
            before = parts[-1][-1].samples if parts else []
            alone = exact.count(group.samples)
            added = exact.count([*before, *group.samples]) - exact.count(before) if before else alone
            if parts and round_up(tokens + added, self.multiple) <= (largest if 2 * added < alone else budget):
                parts[-1].append(group)
                tokens += added
            else:
                parts.append([group])
                tokens = alone
        return parts

    def _fill_rows(self, groups: Sequence[Group], budget: int) -> list[list[Group]]:
        """Sorted by length, neighbours waste the least padding."""
        widths = {group: self.count(group.samples) // len(group.samples) for group in groups}
        rows = 0
        parts: list[list[Group]] = []
        for group in sorted(groups, key=widths.__getitem__):
            rows += len(group.samples)
            if parts and rows * widths[group] <= budget:
                parts[-1].append(group)
            else:
                parts.append([group])
                rows = len(group.samples)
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
