"""Kahneman-Tversky optimization: each reply is judged alone, against an estimate of the policy's KL divergence.

The estimate comes from KL rows, which give each prompt of the batch another example's reply. They follow the batch's
own rows, and so share their prompts on the tree. Once they have been scored apart, the batch has `KL_RATIOS` instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from prefpad.collate.images import IMAGES
from prefpad.collate.pad import REFERENCE_COLUMNS
from prefpad.data.records import Origin
from prefpad.engine.passes import Scores
from prefpad.methods.base import Batch, HostBatch, Method
from prefpad.packing.sequences import Sequences, unpadded

LOSSES = ("kto", "apo_zero_unpaired")
KL_RATIOS = "KL_log_ratios"

_OWN = ("input_ids", "attention_mask", "completion_mask")
_KL = tuple(f"KL_{key}" for key in _OWN)


@dataclass(frozen=True, kw_only=True)
class KTO(Method):
    """`trl_loss` is TRL's own code for the loss and the metrics.

    It takes the policy's scores of the batch's own rows, the reference's sums of them, and the KL rows' log-ratios.
    The KL term couples no examples, because it has no gradient and is known before a batch is divided.
    """

    trl_loss: Callable[[Batch, Scores, Tensor, Tensor | None], Tensor]
    with_kl: bool
    replies: ClassVar[int] = 1
    keys: ClassVar[frozenset[str]] = frozenset({*_OWN, *_KL, *REFERENCE_COLUMNS, "label", IMAGES})

    def sequences(self, batch: HostBatch, origins: Sequence[Origin]) -> Sequences | None:
        groups = (_OWN, _KL) if self.with_kl else (_OWN,)
        if not all(key in batch for keys in groups for key in keys):
            return None
        found = [unpadded(*(batch[key] for key in keys)) or [] for keys in groups]
        count, rows = len(batch["input_ids"]), [row for group in found for row in group]
        if any(len(group) != count for group in found):
            return None
        return Sequences.of(rows, count, origins, "example", max(batch[keys[0]].shape[1] for keys in groups))

    def loss(self, batch: Batch, policy: Scores, reference: Scores | None) -> Tensor:
        count, width = batch["input_ids"].shape
        known, known_kl = reference_logps(batch, reference)
        ratios = batch.get(KL_RATIOS)
        if self.with_kl and ratios is None:
            ratios = policy.values[count:].detach().sum(-1) - known_kl
        own = policy.each(lambda field: field[:count, : width - 1])
        # TRL's mean passes over a NaN, whose gradient would still reach the weights. This lets the step be stopped.
        return self.trl_loss(batch, own, known, ratios) + 0 * (own.values.detach().sum() + known.sum())


def reference_logps(batch: Batch, reference: Scores | None) -> tuple[Tensor, Tensor]:
    """The reference's sums for the batch's own rows, and for its KL rows as far as there are any."""
    count = len(batch["input_ids"])
    if reference is None:
        return batch["ref_logps"], batch.get("ref_KL_logps", batch["ref_logps"][:0])
    sums = reference.values.sum(-1)
    return sums[:count], sums[count:]


def halves(sequences: Sequences) -> tuple[Sequences, Sequences]:
    """Splits a batch into its own rows and its KL rows."""
    count, origins = len(sequences.examples), [example.origin for example in sequences.examples]
    own, kl = (
        Sequences.of(rows, count, origins, "example", sequences.width)
        for rows in (sequences.rows[:count], sequences.rows[count:])
    )
    return own, kl
