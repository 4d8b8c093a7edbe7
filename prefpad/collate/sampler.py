"""Which pairs meet in a batch, and on which rank. Every pair comes exactly once an epoch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

RowIndices = list[int]
Round = list[RowIndices]  # one micro-batch for each rank
Sizes = tuple[int, int]  # the pairs in a round and in a group. Only groups of one kind change places


class RankBatches:
    """A batch sampler that yields one batch for each rank in turn, which is how accelerate deals them out.

    `order(epoch)` gives the epoch's pairs. Each `ranks * batch_size` of them make a round, and `accumulation` rounds
    make a step, which holds the pairs that one process would get. A last, short round is shared out with no pair
    repeated, so a rank's batch can be empty. With `costs`, each step is balanced.
    """

    def __init__(
        self,
        order: Callable[[int], Sequence[int]],
        size: int,
        batch_size: int,
        ranks: int,
        *,
        accumulation: int = 1,
        costs: np.ndarray | None = None,
        prompts: np.ndarray | None = None,
        drop_short: bool = False,
    ) -> None:
        self.order = order
        self.ranks = ranks
        self.accumulation = accumulation
        self.costs = costs
        self.prompts = prompts
        self.round_size = batch_size * ranks
        self.rounds = size // self.round_size if drop_short else math.ceil(size / self.round_size)
        self.epoch = 0

    def __len__(self) -> int:
        return self.rounds * self.ranks

    def __iter__(self) -> Iterator[RowIndices]:
        order = self.order(self.epoch)
        starts = range(0, self.rounds * self.round_size, self.round_size)
        for first in range(0, self.rounds, self.accumulation):
            step = [self._round(order[at : at + self.round_size]) for at in starts[first : first + self.accumulation]]
            for batches in step if self.costs is None else balance(step, self.costs, self.prompts):
                yield from batches

    def _round(self, pairs: Sequence[int]) -> Round:
        return [batch.tolist() for batch in np.array_split(np.asarray(pairs), self.ranks)]


def balance(step: list[Round], costs: np.ndarray, prompts: np.ndarray | None = None) -> list[Round]:
    """Deal a step's pairs out anew: the costliest first, each to the rank that has the least so far.

    Ranks wait for each other after every pass. Dealt so, they are about even after any number of micro-batches.
    Every batch keeps its size, and a prompt's pairs that share a batch stay together. A short round keeps its pairs,
    because each of them weighs more in the loss.

    >>> balance([[[0], [1]], [[2], [3]]], costs=np.array([90, 10, 80, 20]))
    [[[0], [2]], [[1], [3]]]
    """
    ranks = len(step[0])
    dealt: list[Round] = [[[] for _ in batches] for batches in step]
    groups: list[tuple[int, Sizes, RowIndices]] = []
    places: dict[Sizes, list[list[RowIndices]]] = defaultdict(lambda: [[] for _ in range(ranks)])
    for batches, new_batches in zip(step, dealt, strict=True):
        round_size = sum(map(len, batches))
        for rank, batch in enumerate(batches):
            for group in _by_prompt(batch, prompts):
                kind = round_size, len(group)
                # A prompt's pairs share most of their tokens, so its costliest pair stands for the group.
                groups.append((max(map(costs.item, group)), kind, group))
                places[kind][rank].append(new_batches[rank])
    loads = np.zeros(ranks)
    barred = {kind: np.array([0.0 if free else np.inf for free in found]) for kind, found in places.items()}
    for cost, kind, group in sorted(groups, key=lambda found: -found[0]):
        rank = int((loads + barred[kind]).argmin())
        loads[rank] += cost
        places[kind][rank].pop(0).extend(group)
        if not places[kind][rank]:
            barred[kind][rank] = np.inf
    return dealt


def grouped_order(prompts: np.ndarray, batch_size: int, seed: int) -> list[int]:
    """A shuffled order in which each `batch_size` pairs hold as few prompts as can be managed.

    A prompt's pairs are divided only where they outnumber a batch, or where nothing else would fill one.

    >>> order = grouped_order(np.array([7, 8, 7, 8]), batch_size=2, seed=0)
    >>> sorted(sorted(order[start : start + 2]) for start in (0, 2))
    [[0, 2], [1, 3]]
    """
    random = np.random.default_rng(seed)
    pieces: dict[int, list[RowIndices]] = defaultdict(list)
    for group in _by_prompt(random.permutation(len(prompts)).tolist(), prompts):
        for start in range(0, len(group), batch_size):
            piece = group[start : start + batch_size]
            pieces[len(piece)].append(piece)
    batches: list[RowIndices] = [[]]
    while sizes := [size for size, waiting in pieces.items() if waiting]:
        room = batch_size - len(batches[-1])
        piece = pieces[max((size for size in sizes if size <= room), default=min(sizes))].pop()
        batches[-1] += piece[:room]
        if len(piece) > room:
            pieces[len(piece) - room].append(piece[room:])
        if len(batches[-1]) == batch_size:
            batches.append([])
    short = batches.pop()
    return [pair for index in random.permutation(len(batches)) for pair in batches[index]] + short


def hold_out(prompts: np.ndarray, most: int, seed: int) -> np.ndarray:
    """A mask of up to `most` pairs for validation. It takes whole prompts, so that none is also trained on.

    Only where every prompt has more than `most` pairs does it take part of one.
    """
    groups = _by_prompt(np.random.default_rng(seed).permutation(len(prompts)).tolist(), prompts)
    held: RowIndices = []
    for group in groups:
        if len(held) + len(group) <= most:
            held += group
    mask = np.zeros(len(prompts), dtype=bool)
    mask[held or groups[0][:most]] = True
    return mask


def _by_prompt(pairs: RowIndices, prompts: np.ndarray | None) -> list[RowIndices]:
    groups: dict[int, RowIndices] = defaultdict(list)
    for pair, key in zip(pairs, pairs if prompts is None else prompts[pairs].tolist(), strict=True):
        groups[key].append(pair)
    return list(groups.values())
