"""Kahneman-Tversky optimization (arXiv 2402.01306): each reply is judged alone, against the policy's KL divergence.

That is estimated from a second reply in each group, which is another example's and needs no gradient.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from prefpad.collate.pad import has_kl_term
from prefpad.core.groups import Group
from prefpad.data.records import DataKind
from prefpad.errors import PrefPadError
from prefpad.objectives.base import Loss, Metric, Objective, Scored, mean, sums
from prefpad.objectives.pairs import Side

KTO_LOSSES = ("kto", "apo_zero_unpaired")  # the second (arXiv 2408.06266) has no KL term


@dataclass(frozen=True, kw_only=True)
class KTO(Objective):
    loss_type: str = "kto"
    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    spans_ranks: ClassVar[bool] = True  # for the KL term, and for each label's figures in the log

    @property
    def kind(self) -> DataKind:
        return DataKind.UNPAIRED

    @property
    def unknown(self) -> str | None:
        return None if self.loss_type in KTO_LOSSES else self.loss_type

    @property
    def has_reference(self) -> bool:
        return True

    @property
    def with_kl(self) -> bool:
        return has_kl_term(self.loss_type)

    def prepare(self, group: Group) -> Group:
        if self.with_kl and group.replies == 1:
            raise PrefPadError(f"{group.origin}: the batch has no `KL_input_ids`. Have the collator add them.")
        return group if self.with_kl else group.part(sample for sample in group.samples if sample.needs_gradient)

    def to_pool(self, scored: Scored) -> Tensor | None:
        if not self.with_kl:
            return None
        log_ratios = Side(scored, scored.firsts + 1).log_ratios.detach()
        return torch.stack([log_ratios, torch.ones_like(log_ratios)]).sum(-1)

    def rewards(self, scored: Scored) -> Tensor:
        return self.beta * (scored.logps - scored.ref_logps)

    def loss(self, scored: Scored) -> Loss:
        own = Side(scored, scored.firsts)
        labels = np.array([group.values["label"] for group in scored.groups], dtype=bool)
        signs = np.where(labels, 1, -1).astype(np.float32)
        weights = np.where(labels, self.desirable_weight, self.undesirable_weight).astype(np.float32)
        kl = own.logps.new_zeros(()) if scored.pooled is None else (scored.pooled[0] / scored.pooled[1]).clamp(min=0)
        losses = scored.tensor(weights) * torch.sigmoid(scored.tensor(signs) * self.beta * (kl - own.log_ratios))
        return Loss(losses.sum(), self._metrics(own, labels, kl))

    def _metrics(self, own: Side, labels: np.ndarray, kl: Tensor) -> dict[str, Metric]:
        groups = np.arange(len(labels))
        tokens = own.scored.lengths[own.replies]
        entropy, logits, _ = map(own.of, own.scored.statistics)
        rewards = self.beta * own.log_ratios.detach()
        ones = np.ones(len(labels))
        metrics = {"kl": mean(kl.expand(len(labels)), groups), "entropy": mean(entropy, groups, tokens)}
        for side, among in (("chosen", labels), ("rejected", ~labels)):
            metrics[f"logits/{side}"] = Metric((logits, tokens, among), groups, _sums_among)
            metrics[f"rewards/{side}"] = Metric((rewards, ones, among), groups, _sums_among)
            metrics[f"logps/{side}"] = Metric((own.logps, ones, among), groups, _sums_among)
        metrics["rewards/margins"] = Metric((rewards, labels), groups, _margin)
        return metrics


def _sums_among(totals: np.ndarray, counts: np.ndarray, among: np.ndarray) -> tuple[float, float]:
    return sums(totals[among], counts[among])


def _margin(rewards: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    return (rewards[labels].mean() - rewards[~labels].mean(), 1) if labels.any() and not labels.all() else (0, 0)
