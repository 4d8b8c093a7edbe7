"""Supervised fine-tuning: the likelihood of the scored tokens, averaged over those of the whole step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from prefpad.core.groups import Group, samples_of
from prefpad.data.records import DataKind
from prefpad.objectives.base import Loss, Objective, Scored, Together, mean


@dataclass(frozen=True, kw_only=True)
class SFT(Objective):
    """With the `loss_type` "dft" (arXiv 2508.05629), each token's loss is weighted by its probability."""

    loss_type: str = "nll"
    label_smoothing_factor: float = 0.0
    compute_loss_func: object = None
    divides_by_step: ClassVar[bool] = True

    @property
    def kind(self) -> DataKind:
        return DataKind.SUPERVISED

    @property
    def unknown(self) -> str | None:
        if self.loss_type not in ("nll", "dft"):
            return self.loss_type
        return next((name for name in ("label_smoothing_factor", "compute_loss_func") if getattr(self, name)), None)

    @property
    def together(self) -> Together:
        return Together.MICRO_BATCH if self.coupling else Together.NOTHING

    def count(self, groups: Sequence[Group]) -> int:
        return sum(len(sample.targets) for sample in samples_of(groups))

    def loss(self, scored: Scored) -> Loss:
        logps = scored.policy.values
        losses = -logps * logps.detach().exp() if self.loss_type == "dft" else -logps
        entropy, _, likeliest = scored.statistics
        metrics = {
            "entropy": mean(entropy, scored.owners, scored.lengths),
            "mean_token_accuracy": mean(likeliest, scored.owners, scored.lengths),
        }
        return Loss(losses.sum(), metrics)
