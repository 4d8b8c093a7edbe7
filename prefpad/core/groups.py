"""What a model scores is a sample, and what a loss reads is a group of them. Neither has padding."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from prefpad.data.records import DataKind, Origin

if TYPE_CHECKING:
    from prefpad.collate.images import BatchImages
    from prefpad.encode.images import ImageEncoder
    from prefpad.encode.tokens import TokenExample

COMPARISONS = "comparisons"  # in `Group.values`: rows as `data.records.Comparison` has them


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence. `targets` holds the positions of its scored tokens, which count towards its group's `reply`.

    Two images have the same tokens, and must not share a prefix. So in `ids`, each of an image's tokens is a negative
    number that is made from its content. The tree and the caches then tell images apart, and need not know of them.
    """

    ids: np.ndarray
    targets: np.ndarray
    reply: int = 0
    needs_gradient: bool = True
    images: "BatchImages | None" = field(default=None, repr=False)  # with one row
    offset: int = 0  # where it stood in the row that it was read from, for whoever wants scores in that shape

    def showing(self, images: "BatchImages | None", row: int) -> "Sample":
        """This sample, whose ids are still the model's, with the images of a batch's `row`."""
        if images is None or not (own := images.rows[row]):
            return self
        keys = [-1 - int(image.key[:15], 16) for image in own]
        ids = self.ids.copy()
        ids[ids == images.token_id] = np.repeat(keys, [image.tokens for image in own])
        return replace(self, ids=ids, images=images.of_row(row))

    @property
    def model_ids(self) -> np.ndarray:
        return self.ids if self.images is None else np.where(self.ids < 0, self.images.token_id, self.ids)

    @cached_property
    def key(self) -> int:
        """Equal for samples that a model scores alike."""
        return xxhash.xxh3_128_intdigest(self.ids.tobytes() + self.targets.tobytes(), seed=len(self.ids))


@dataclass(frozen=True, eq=False)
class Group:
    """The samples that one term of a loss reads, in the order of their replies.

    `per_reply` holds values with an entry for each reply, such as reference log-probs. `values` holds those of the
    whole, such as a margin. A `filler` is computed only so that all ranks make the same calls, and counts for nothing.
    """

    samples: Sequence[Sample]
    origin: Origin
    noun: str = "example"
    per_reply: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    filler: bool = False

    @property
    def replies(self) -> int:
        return self.samples[-1].reply + 1

    def part(self, samples: Iterable[Sample]) -> "Group":
        return replace(self, samples=list(samples))


def samples_of(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def groups_of(
    examples: Iterable["TokenExample"], start: int | None = None, images: "ImageEncoder | None" = None
) -> list[Group]:
    """Encoded examples as groups. As in training, a reply with no prompt gets the token `start`, if there is one."""
    groups = []
    for example in examples:
        if not len(example.prompt) and start is not None and example.kind is not DataKind.SUPERVISED:
            example = replace(example, prompt=np.array([start]))
        shown = None
        if images is not None and example.images:
            from prefpad.collate.images import BatchImages  # which needs torch

            shown = BatchImages.of([example], images)
        samples = []
        for reply in range(len(example.replies)):
            for ids, targets in example.samples(reply):
                samples.append(Sample(ids, targets, reply).showing(shown and shown.of_sample(reply, ids), 0))
        values: Mapping[str, Any] = {COMPARISONS: example.comparisons} if example.comparisons else example.numbers
        groups.append(Group(samples, example.origin, example.kind.noun, values=values))
    return groups
