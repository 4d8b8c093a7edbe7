"""Losses that compare two replies at a time. A formula gets `Pairs` and the settings, and gives each pair's loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefpad.core.groups import Group
from prefpad.objectives.base import GIVEN, IN_REPLY, Loss, Metric, Objective, Scored, mean, take

SIMPO_GAMMA = 0.5
_LARGEST_EXPONENT = 80.0  # fp32 overflows a little above


def _alpha_divergence(log_ratios: Tensor, alpha: float) -> Tensor:
    if abs(alpha - 1) < 1e-6:
        return log_ratios
    return torch.expm1(((alpha - 1) * log_ratios).clamp(max=_LARGEST_EXPONENT)) / (alpha - 1)


# f-DPO (arXiv 2309.16240) rewards a reply by the derivative of f at its probability ratio. Each is 0 at a ratio of 1.
DIVERGENCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "reverse_kl": lambda log_ratios, alpha: log_ratios,
    "forward_kl": lambda log_ratios, alpha: -torch.expm1(-log_ratios),
    "js_divergence": lambda log_ratios, alpha: math.log(2) - F.softplus(-log_ratios),
    "alpha_divergence": _alpha_divergence,
}

Figures = Mapping[str, Tensor]  # metrics with a value for each pair
Formula = Callable[["Pairs", "Preference"], Tensor | tuple[Tensor, Figures]]


@dataclass(frozen=True)
class Side:
    """One reply of each pair. With `token_weights`, its tokens count that much in its log-probs."""

    scored: Scored
    replies: np.ndarray
    token_weights: np.ndarray | None = None

    def of(self, per_reply: Tensor) -> Tensor:
        return per_reply.index_select(0, self._index)

    @cached_property
    def lengths(self) -> Tensor:
        return self.scored.tensor(self.scored.lengths[self.replies].clip(min=1).astype(np.float32))

    @cached_property
    def logps(self) -> Tensor:
        return self.of(self.scored.logps) if self.token_weights is None else self._weighted(self.scored.token_logps)

    @cached_property
    def ref_logps(self) -> Tensor:
        if self.token_weights is None or self.scored.reference is None:  # stored ones are weighted already
            return self.of(self.scored.ref_logps)
        return self._weighted(self.scored.by_reply(self.scored.reference))

    @cached_property
    def log_ratios(self) -> Tensor:
        return self.logps - self.ref_logps

    @cached_property
    def mean_logps(self) -> Tensor:
        return self.logps / self.lengths

    def nll(self, *, with_prompt: bool = False) -> Tensor:
        """A term for each pair, such that their mean is the negative log-likelihood of this side's average token."""
        scored = self.scored
        logps = scored.logps
        tokens = scored.lengths
        if with_prompt:
            logps = take(scored.policy.values, scored.layout(np.ones_like(scored.in_reply))).sum(-1)
            tokens = np.bincount(scored.reply_of_score, minlength=len(tokens))
        return -self.of(logps) * (len(self.replies) / max(tokens[self.replies].sum(), 1))

    @cached_property
    def _index(self) -> Tensor:
        return self.scored.tensor(self.replies)

    def _weighted(self, token_logps: Tensor) -> Tensor:
        assert self.token_weights is not None
        return (self.of(token_logps) * self.scored.tensor(self.token_weights)).sum(-1)


@dataclass(frozen=True)
class Pairs:
    chosen: Side
    rejected: Side

    @classmethod
    def of(cls, scored: Scored, ld_alpha: float | None = None) -> "Pairs":
        """With `ld_alpha`, the tokens by which a reply is longer than the other count only that much (LD-DPO)."""
        better = scored.firsts
        worse = scored.firsts + 1
        weights = None
        if ld_alpha is not None:
            shared = np.minimum(scored.lengths[better], scored.lengths[worse])
            within = np.arange(scored.lengths.max(initial=1)) < shared[:, None]
            weights = np.where(within, 1, ld_alpha).astype(np.float32)
        return cls(Side(scored, better, weights), Side(scored, worse, weights))

    @property
    def scored(self) -> Scored:
        return self.chosen.scored

    @property
    def owners(self) -> np.ndarray:
        """Each pair's group."""
        return self.scored.owners[self.chosen.replies]

    def means(self, figures: Figures) -> dict[str, Metric]:
        return {name: mean(values, self.owners) for name, values in figures.items()}

    def comparing(self, chosen: Tensor, rejected: Tensor, compare: Callable[..., np.ndarray]) -> Metric:
        return Metric((chosen, rejected), self.owners, lambda *sides: compare(*sides).mean())


class Paper(NamedTuple):
    """What a model card says of a method, and the settings that the method reads beside `beta`."""

    name: str
    title: str
    arxiv: str
    settings: tuple[str, ...] = ()


@dataclass(frozen=True)
class PairLoss:
    """A row of the table of losses. A reply's reward is `beta` times the attribute `reward` of its `Side`."""

    formula: Formula
    reward: Literal["log_ratios", "logps", "mean_logps"] = "log_ratios"  # only the first needs a reference
    in_trl: bool = False
    sorts: bool = False  # whether it sorts a micro-batch's pairs, so that each one's gradient depends on the others
    has_nll: Callable[["Preference"], bool] = lambda settings: False  # which is a mean over the micro-batch's tokens
    scores_prompt: bool = False
    paper: Paper | None = None


@dataclass(frozen=True, kw_only=True)
class Preference(Objective):
    """The weighted sum of some losses of the `table`, over a language model's log-probs."""

    table: Mapping[str, PairLoss] = field(repr=False, metadata=GIVEN)
    loss_types: Sequence[str] = ("sigmoid",)
    loss_weights: Sequence[float] | None = None
    beta: float = 0.1
    label_smoothing: float = 0.0
    ld_alpha: float | None = None
    use_weighting: bool = False
    f_divergence_type: str = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5
    discopop_tau: float = 0.05
    simpo_gamma: float = SIMPO_GAMMA
    cpo_alpha: float | None = None
    predicts_prompts: bool = field(default=False, metadata=GIVEN)  # an encoder does not
    image_token: int | None = field(default=None, metadata=GIVEN)  # a prompt that holds one is not predicted

    @property
    def losses(self) -> list[PairLoss]:
        return [self.table[name] for name in self.loss_types if name in self.table]

    @property
    def reward(self) -> str:
        return next((loss.reward for loss in self.losses), "log_ratios")

    @property
    def name(self) -> str:
        return "dpo" if self.has_reference else self.loss_types[0]

    @property
    def in_trl(self) -> bool:
        return all(loss.in_trl for loss in self.losses)

    @property
    def unknown(self) -> str | None:
        return next((name for name in self.loss_types if name not in self.table), None) or (
            None if self.f_divergence_type in DIVERGENCES else self.f_divergence_type
        )

    @property
    def has_reference(self) -> bool:
        return self.reward == "log_ratios"

    @property
    def logs_mean(self) -> bool:
        return self.reward == "mean_logps"

    @property
    def coupling(self) -> str | None:
        for name in self.loss_types:
            if name in self.table and self.table[name].sorts:
                return f"the {name!r} loss sorts the pairs of a batch"
        if self.use_weighting and "sft" in self.loss_types:
            return "`use_weighting` scales the 'sft' loss by the whole batch's weights"
        return super().coupling

    @property
    def movable(self) -> bool:
        return super().movable and not any(loss.has_nll(self) for loss in self.losses)

    def prepare(self, group: Group) -> Group:
        """Only the chosen reply asks for its prompt's scores, so they are computed once."""
        if not self.predicts_prompts or not any(loss.scores_prompt for loss in self.losses):
            return group
        samples = list(group.samples)
        first = samples[0]
        if first.images is None and not (first.ids == self.image_token).any():
            samples[0] = replace(first, targets=np.arange(1, len(first.ids)))
        in_reply = [np.isin(new.targets, old.targets) for new, old in zip(samples, group.samples, strict=True)]
        return replace(group, samples=samples, values={**group.values, IN_REPLY: np.concatenate(in_reply)})

    def reference_logps(self, scored: Scored) -> Tensor:
        pairs = Pairs.of(scored, self.ld_alpha)
        return torch.stack([pairs.chosen.ref_logps, pairs.rejected.ref_logps], dim=1).flatten()

    def pair_losses(self, pairs: Pairs) -> tuple[Tensor, Figures]:
        terms = []
        figures: dict[str, Tensor] = {}
        for loss, weight in zip(self.losses, self.loss_weights or [1.0] * len(self.losses), strict=True):
            found = loss.formula(pairs, self)
            if isinstance(found, tuple):
                figures.update(found[1])
            terms.append(weight * (found[0] if isinstance(found, tuple) else found))
        losses = sum(terms[1:], terms[0])
        return (losses * _on_policy_weights(pairs) if self.use_weighting else losses), figures

    def loss(self, scored: Scored) -> Loss:
        pairs = Pairs.of(scored, self.ld_alpha)
        losses, figures = self.pair_losses(pairs)
        return Loss(losses.sum(), self._metrics(pairs) | pairs.means(figures))

    def _metrics(self, pairs: Pairs) -> dict[str, Metric]:
        """Those of TRL's DPO trainer."""
        scored = pairs.scored
        entropy, logits, likeliest = scored.statistics
        metrics = {"entropy": mean(entropy, scored.owners, scored.lengths)}
        rewards = []
        for name, side in (("chosen", pairs.chosen), ("rejected", pairs.rejected)):
            rewards.append(self.beta * getattr(side, self.reward).detach())
            metrics[f"logits/{name}"] = mean(side.of(logits), pairs.owners, scored.lengths[side.replies])
            metrics[f"rewards/{name}"] = mean(rewards[-1], pairs.owners)
            metrics[f"logps/{name}"] = mean(side.mean_logps if self.logs_mean else side.logps, pairs.owners)
        tokens = scored.lengths[pairs.chosen.replies]
        metrics["mean_token_accuracy"] = mean(pairs.chosen.of(likeliest), pairs.owners, tokens)
        metrics["rewards/accuracies"] = pairs.comparing(rewards[0], rewards[1], np.greater)
        metrics["rewards/margins"] = pairs.comparing(rewards[0], rewards[1], np.subtract)
        return metrics


def _on_policy_weights(pairs: Pairs) -> Tensor:
    """WPO (arXiv 2406.11827): the product of both replies' mean token probabilities, each against a typical draw."""
    policy = pairs.scored.policy
    assert policy.log_sum_sq_probs is not None
    aligned = pairs.scored.by_reply((policy.values - policy.log_sum_sq_probs).detach()).sum(-1)
    return (pairs.chosen.of(aligned) / pairs.chosen.lengths + pairs.rejected.of(aligned) / pairs.rejected.lengths).exp()
