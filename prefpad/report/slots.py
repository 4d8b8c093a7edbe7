"""The token slots of an epoch, padded and packed, from the trainers' own planner.

A sample of the examples is planned and scaled by its share of the tokens, so memory and time here have a bound.
"""

import heapq
import random
from dataclasses import replace
from itertools import chain, groupby

import numpy as np

from prefpad.collate.pad import mismatched
from prefpad.collate.sampler import grouped_order
from prefpad.core.groups import groups_of, samples_of
from prefpad.core.tree import Slots
from prefpad.data.records import DataKind
from prefpad.encode.groups import select_replies
from prefpad.encode.images import ImageEncoder
from prefpad.encode.tokens import TokenExample
from prefpad.report.records import SlotCounts

SAMPLE_PAIRS = 2048
_SEED = 0


class SlotSample:
    """Keeps two bounded samples: random examples, and all the examples of random prompts."""

    def __init__(self, batch_size: int, max_length: int | None = None, images: ImageEncoder | None = None) -> None:
        self.batch_size = batch_size
        self.max_length = max_length
        self.images = images
        self._waiting: tuple[TokenExample, int] | None = None  # for the next reply, which makes its KL row
        self._first_labelled: TokenExample | None = None
        self._size = batch_size * max(SAMPLE_PAIRS // batch_size, 1)
        self._draw = random.Random(_SEED)
        self._tokens = 0
        self._count = 0
        self._by_chance: list[tuple[float, int, TokenExample]] = []
        self._by_prompt: list[tuple[float, int, TokenExample]] = []
        self._as_pairs: SlotSample | None = None

    def add(self, example: TokenExample, prompt_key: int) -> None:
        if example.images:  # their keys are enough here, and their bytes would fill the memory
            sides = (
                tuple(each._replace(file=replace(each.file, data=None)) for each in side) for side in example.images
            )
            example = replace(example, images=tuple(sides))
        for each in example.comparisons:
            self._as_pairs = self._as_pairs or SlotSample(self.batch_size, self.max_length, self.images)
            self._as_pairs.add(select_replies(example, (each.better, each.worse), ()), prompt_key)
        if example.label is None:
            self._sample(example, prompt_key)
            return
        self._first_labelled = self._first_labelled or example
        self._settle(example)
        self._waiting = example, prompt_key

    def _settle(self, other: TokenExample) -> None:
        """With its KL row, a labelled reply has a pair's shape."""
        if self._waiting:
            own, prompt_key = self._waiting
            self._waiting = None
            kl = mismatched(own, other, self.max_length)
            both = {name: getattr(own, name) + getattr(kl, name) for name in ("replies", "masks", "rewinds")}
            self._sample(TokenExample(own.prompt, origin=own.origin, images=own.images * 2, **both), prompt_key)

    def _sample(self, example: TokenExample, prompt_key: int) -> None:
        self._count += 1
        self._tokens += _tokens(example)
        for heap, rank in ((self._by_chance, self._draw.random()), (self._by_prompt, prompt_key)):
            push = heapq.heappush if len(heap) < self._size else heapq.heappushpop
            push(heap, (rank, self._count, example))

    def slots(self, *, prompts_repeat: bool) -> SlotCounts:
        if self._first_labelled:
            self._settle(self._first_labelled)
        grouped = None
        as_groups = None
        if prompts_repeat:
            order = grouped_order(np.array([key for key, _, _ in self._by_prompt]), self.batch_size, _SEED)
            grouped = self._epoch([[self._by_prompt[index][2]] for index in order], packed=True)
        if prompts_repeat and not self._first_labelled and self._by_prompt[0][2].kind is DataKind.PAIRS:
            prompts = groupby(sorted(self._by_prompt), lambda entry: entry[0])
            as_groups = self._epoch([[pair for _, _, pair in pairs] for _, pairs in prompts], packed=True)
        return SlotCounts(
            batch_size=self.batch_size,
            sampled_pairs=len(self._by_chance),
            tokens=self._tokens,
            padded=self._shuffled(packed=False),
            packed=self._shuffled(packed=True),
            grouped=grouped,
            as_groups=as_groups,
            as_pairs=self._as_pairs._shuffled(packed=False) if self._as_pairs else None,
        )

    def _shuffled(self, *, packed: bool) -> int:
        return self._epoch([[example] for _, _, example in sorted(self._by_chance)], packed=packed)

    def _epoch(self, units: list[list[TokenExample]], *, packed: bool) -> int:
        """A batch holds `batch_size` of the units."""
        slots = 0
        for start in range(0, len(units), self.batch_size):
            batch = chain.from_iterable(units[start : start + self.batch_size])
            samples = samples_of(groups_of(batch, images=self.images))
            parts = [samples]
            if self._first_labelled and not packed:  # KL rows are padded apart from the others
                parts = [[sample for sample in samples if sample.reply == reply] for reply in (0, 1)]
            slots += sum(map(Slots(packed).count, parts))
        return round(slots * self._tokens / sum(map(_tokens, chain.from_iterable(units))))


def _tokens(example: TokenExample) -> int:
    """Of all its sequences, each taken alone."""
    if all(rewinds is None for rewinds in example.rewinds):
        return sum(example.lengths)
    return sum(len(ids) for reply in range(len(example.replies)) for ids, _ in example.samples(reply))
