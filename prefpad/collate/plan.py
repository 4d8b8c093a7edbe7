"""A batch as the host knows it: unpadded sequences, which tokens are scored, and the tree that packs them.

The plan travels beside the padded tensors, so a pass finds its indices without reading anything back from the device.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from prefpad.collate.pad import pad_pairs, round_up
from prefpad.collate.tree import Tree, plan_tree
from prefpad.data.records import Origin
from prefpad.encode.tokens import TokenPair


class Targets(NamedTuple):
    """Every scored token, row by row: its row, its column in the padded batch, and its position in its sequence."""

    rows: np.ndarray
    columns: np.ndarray
    positions: np.ndarray
    ids: np.ndarray


class Plan:
    """Not a dataclass, because wrappers such as FSDP copy the dataclasses among a model's arguments."""

    def __init__(
        self,
        input_ids: np.ndarray,
        attention_mask: np.ndarray,
        completion_mask: np.ndarray | None,
        origins: Sequence[Origin] = (),
        multiple: int | None = None,
    ) -> None:
        self.input_ids = input_ids
        self.real = attention_mask.astype(bool)
        self.scored = np.zeros_like(self.real) if completion_mask is None else completion_mask.astype(bool) & self.real
        self.multiple = multiple
        self.pairs = len(input_ids) // 2
        self.origins = list(origins) or [Origin("the batch", index, "row") for index in range(self.pairs)]
        self.sequences = [ids[real] for ids, real in zip(input_ids, self.real, strict=True)]

    @classmethod
    def of_batch(cls, batch: Mapping[str, Any], origins: Sequence[Origin] = (), multiple: int | None = None) -> "Plan":
        """The plan of a padded batch from any collator."""
        ids, real = (batch[key].cpu().numpy() for key in ("input_ids", "attention_mask"))
        scored = batch["completion_mask"].cpu().numpy() if "completion_mask" in batch else None
        return cls(ids.astype(np.int64, copy=False), real, scored, origins, multiple)

    @classmethod
    def of_pairs(cls, pairs: Sequence[TokenPair], pad_id: int, *, left: bool = False) -> "Plan":
        padded = pad_pairs(pairs, pad_id, left=left)
        return cls(padded.input_ids, padded.attention_mask, padded.completion_mask, [pair.origin for pair in pairs])

    @cached_property
    def tree(self) -> Tree:
        return plan_tree(self.sequences, self.multiple)

    @cached_property
    def targets(self) -> Targets:
        position = self.real.cumsum(axis=1) - 1
        rows, columns = np.nonzero(self.scored & (position > 0))
        return Targets(rows, columns, position[rows, columns], self.input_ids[rows, columns])

    def rows_of(self, pairs: Sequence[int]) -> list[int]:
        return [*pairs, *(pair + self.pairs for pair in pairs)]

    def part(self, pairs: Sequence[int]) -> "Plan":
        """The plan of some of the pairs. Their columns stay as they are."""
        if list(pairs) == list(range(self.pairs)):
            return self
        rows, origins = self.rows_of(pairs), [self.origins[pair] for pair in pairs]
        return Plan(self.input_ids[rows], self.real[rows], self.scored[rows], origins, self.multiple)

    def cost(self, packed: bool) -> int:
        """The token slots that one pass computes."""
        if packed:
            return len(self.tree.input_ids)
        return len(self.sequences) * round_up(max(map(len, self.sequences)), self.multiple)

    def split(self, budget: int | None, packed: bool, passes: int = 1) -> list[list[int]]:
        """Group the pairs into at least `passes` parts of at most `budget` slots. A pair is never divided."""
        if budget is None or self.cost(packed) <= budget:
            parts = [list(range(self.pairs))]
        else:
            # Neighbours in this order share the longest prefixes, or waste the least padding.
            def key(pair: int) -> Any:
                return self.sequences[pair].tobytes() if packed else self.part([pair]).cost(packed)

            parts = []
            for pair in sorted(range(self.pairs), key=key):
                if parts and self.part([*parts[-1], pair]).cost(packed) <= budget:
                    parts[-1].append(pair)
                else:
                    parts.append([pair])
        while len(parts) < min(passes, self.pairs):
            largest = parts.pop(max(range(len(parts)), key=lambda index: len(parts[index])))
            parts += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
        return parts
