"""One batch's passes through the models: which pairs the current pass computes, and what earlier ones found.

A batch that is too large is computed in several passes, yet the loss is always shown the whole batch. Pairs outside
the current pass appear as constants: zero at first, then their real scores. Each pass so yields exactly its own pairs'
share of the gradient, and the last one yields the loss and the metrics of the whole batch.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefpad.collate.plan import Plan
from prefpad.data.records import Origin
from prefpad.modeling.attention import Kernels, TreeAttention

WORK_KEY = "prefpad_work"


class Work:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.filler = False  # set where a rank has no pair of its own, and computes one only to keep in step
        self._found: list[list[Tensor]] = []
        self.begin(range(plan.pairs))

    def begin(self, pairs: Sequence[int]) -> None:
        """Start a pass over some of the pairs."""
        self.part = self.plan.part(pairs)
        self.rows = np.array(self.plan.rows_of(pairs))
        self._calls = 0
        self._attention: dict[Any, TreeAttention] = {}

    def rewind(self) -> None:
        """The next model to be called is the pass's first."""
        self._calls = 0

    def attention(self, device: torch.device, kernels: Kernels) -> TreeAttention:
        """Built once for the policy and the reference."""
        if (device, kernels) not in self._attention:
            self._attention[device, kernels] = TreeAttention(self.part.tree, device, kernels)
        return self._attention[device, kernels]

    def place(self, values: Sequence[Tensor], index: Sequence[np.ndarray], shape: tuple[int, ...]) -> list[Tensor]:
        """Put this pass's values into tensors for the whole batch. A pass calls the same models in the same order."""
        if self._calls == len(self._found):
            self._found.append([value.new_zeros(shape) for value in values])
        where = tuple(torch.from_numpy(axis).to(values[0].device) for axis in index)
        whole = [old.index_put(where, value) for old, value in zip(self._found[self._calls], values, strict=True)]
        self._found[self._calls] = [tensor.detach() for tensor in whole]
        self._calls += 1
        return whole

    def suspects(self) -> list[Origin]:
        """The pairs with a score that is not finite, or all of them if only their loss is not."""
        bad = np.zeros(self.plan.pairs, dtype=bool)
        for scores, *_ in self._found:
            bad |= ~scores.isfinite().all(-1).view(2, -1).all(0).cpu().numpy()
        return [origin for origin, flagged in zip(self.plan.origins, bad, strict=True) if flagged or not bad.any()]
