"""The token slots of an epoch, padded and packed, from the trainers' own planner.

A sample of the pairs is planned and scaled by its share of the tokens, so memory and time here have a bound.
"""

import heapq
import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from prefpad.collate.pad import mismatched
from prefpad.collate.sampler import grouped_order
from prefpad.core.groups import groups_of, samples_of
from prefpad.core.tree import Slots
from prefpad.encode.images import ImageEncoder
from prefpad.encode.tokens import TokenExample
from prefpad.report.records import SlotCounts

SAMPLE_PAIRS = 2048
_SEED = 0


class SlotSample:
    """Two samples, each the pairs of highest rank. One ranks by chance; one by the prompt's hash, so takes it whole."""

    def __init__(self, batch_size: int, max_length: int | None = None, images: ImageEncoder | None = None) -> None:
        self.batch_size, self.max_length, self.images = batch_size, max_length, images
        self._waiting: tuple[TokenExample, int] | None = None  # for the next reply, which makes its KL row
        self._first: TokenExample | None = None
        self._size = batch_size * max(SAMPLE_PAIRS // batch_size, 1)
        self._draw = random.Random(_SEED)
        self._tokens = self._pairs = 0
        self._by_chance: list[tuple[float, int, TokenExample]] = []
        self._by_prompt: list[tuple[float, int, TokenExample]] = []

    def add(self, pair: TokenExample, prompt_key: int) -> None:
        if pair.images:  # their keys are enough here, and their bytes would fill the memory
            sides = (tuple(each._replace(file=replace(each.file, data=None)) for each in side) for side in pair.images)
            pair = replace(pair, images=tuple(sides))
        if pair.label is None:
            self._sample(pair, prompt_key)
            return
        self._first = self._first or pair
        self._settle(pair)
        self._waiting = pair, prompt_key

    def _settle(self, other: TokenExample) -> None:
        """With its KL row, a labelled reply has a pair's shape."""
        if self._waiting:
            (own, prompt_key), self._waiting = self._waiting, None
            replies = own.replies + mismatched(own, other, self.max_length).replies
            self._sample(TokenExample(own.prompt, replies, own.origin, images=own.images * 2), prompt_key)

    def _sample(self, pair: TokenExample, prompt_key: int) -> None:
        self._pairs += 1
        self._tokens += _tokens(pair)
        for heap, rank in ((self._by_chance, self._draw.random()), (self._by_prompt, prompt_key)):
            push = heapq.heappush if len(heap) < self._size else heapq.heappushpop
            push(heap, (rank, self._pairs, pair))

    def slots(self, *, prompts_repeat: bool) -> SlotCounts:
        if self._first:
            self._settle(self._first)
        shuffled = [pair for _, _, pair in sorted(self._by_chance)]
        grouped = None
        if prompts_repeat:
            order = grouped_order(np.array([key for key, _, _ in self._by_prompt]), self.batch_size, _SEED)
            grouped = self._epoch([self._by_prompt[index][2] for index in order], packed=True)
        padded, packed = (self._epoch(shuffled, packed=packed) for packed in (False, True))
        return SlotCounts(self.batch_size, len(shuffled), self._tokens, padded, packed, grouped)

    def _epoch(self, pairs: Sequence[TokenExample], *, packed: bool) -> int:
        batches = (pairs[start : start + self.batch_size] for start in range(0, len(pairs), self.batch_size))
        groups = [samples_of(groups_of(batch, images=self.images)) for batch in batches]
        if self._first and not packed:  # KL rows are padded apart from the others
            groups = [half for rows in groups for half in (rows[::2], rows[1::2])]
        slots = sum(map(Slots(packed).count, groups))
        return round(slots * self._tokens / sum(map(_tokens, pairs)))


def _tokens(pair: TokenExample) -> int:
    return len(pair.prompt) + pair.size
