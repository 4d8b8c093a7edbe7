"""DPO and its variants, under TRL's names. A formula gets `Pairs` and the settings, and gives each pair's loss.

The number in a formula's docstring is that of its paper on arXiv.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefpad.core.groups import Group
from prefpad.objectives.base import GIVEN, IN_REPLY, Metric, Scored, mean
from prefpad.objectives.pairs import Comparing, Figures, Pairs, Side, length_weights

Formula = Callable[[Pairs, "Preference"], Tensor | tuple[Tensor, Figures]]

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
class Preference(Comparing):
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
        return super().in_trl and all(loss.in_trl for loss in self.losses)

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
        """A loss that scores the prompt does so in the first sample of each reply that can be the chosen one."""
        group = super().prepare(group)
        if not self.predicts_prompts or not any(loss.scores_prompt for loss in self.losses):
            return group
        samples = list(group.samples)
        firsts = np.unique([sample.reply for sample in samples], return_index=True)[1]
        for index in firsts if self.group_loss or self.soft_labels else firsts[:1]:
            if samples[index].images is None and not (samples[index].ids == self.image_token).any():
                samples[index] = replace(samples[index], targets=np.arange(1, len(samples[index].ids)))
        in_reply = [np.isin(new.targets, old.targets) for new, old in zip(samples, group.samples, strict=True)]
        return replace(group, samples=samples, values={**group.values, IN_REPLY: np.concatenate(in_reply)})

    def pairs(self, scored: Scored) -> Pairs:
        return Pairs.of(scored, self.ld_alpha)

    def reward_of(self, side: Side) -> Tensor:
        return self.beta * getattr(side, self.reward)

    def every_reply(self, scored: Scored) -> Side:
        shortest = np.minimum.reduceat(scored.lengths, scored.firsts)[scored.owners]
        return replace(super().every_reply(scored), token_weights=length_weights(scored, shortest, self.ld_alpha))

    def reference_logps(self, scored: Scored) -> Tensor:
        return self.every_reply(scored).ref_logps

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

    def metrics(self, pairs: Pairs) -> dict[str, Metric]:
        """Those of TRL's DPO trainer."""
        scored = pairs.scored
        entropy, logits, likeliest = scored.statistics
        metrics = {"entropy": mean(entropy, scored.owners, scored.lengths)}
        for name, side in (("chosen", pairs.chosen), ("rejected", pairs.rejected)):
            metrics[f"logits/{name}"] = mean(side.of(logits), pairs.owners, scored.lengths[side.replies])
            metrics[f"rewards/{name}"] = mean(self.reward_of(side), pairs.owners)
            metrics[f"logps/{name}"] = mean(side.mean_logps if self.logs_mean else side.logps, pairs.owners)
        tokens = scored.lengths[pairs.chosen.replies]
        metrics["mean_token_accuracy"] = mean(pairs.chosen.of(likeliest), pairs.owners, tokens)
        return metrics | self.ranking_metrics(pairs, "rewards/accuracies", "rewards/margins", "rewards/best_first")


def _on_policy_weights(pairs: Pairs) -> Tensor:
    """WPO (arXiv 2406.11827): the product of both replies' mean token probabilities, each against a typical draw."""
    policy = pairs.scored.policy
    assert policy.log_sum_sq_probs is not None
    aligned = pairs.scored.by_reply((policy.values - policy.log_sum_sq_probs).detach()).sum(-1)
    return (pairs.chosen.of(aligned) / pairs.chosen.lengths + pairs.rejected.of(aligned) / pairs.rejected.lengths).exp()


def lead(pairs: Pairs, settings: Preference, *, per_token: bool = False) -> Tensor:
    """By how much the chosen reply's reward exceeds the rejected one's, before it is scaled by `beta`."""
    derivative = DIVERGENCES[settings.f_divergence_type]
    rewards = []
    for side in (pairs.chosen, pairs.rejected):
        reward = derivative(side.log_ratios, settings.f_alpha_divergence_coef)
        rewards.append(reward / side.lengths if per_token else reward)
    return rewards[0] - rewards[1]


def cross_entropy(logits: Tensor, wrong: float = 0.0) -> Tensor:
    """Against a label that is `wrong` that often."""
    return F.softplus(-logits) + wrong * logits if wrong else F.softplus(-logits)


def sigmoid(pairs: Pairs, settings: Preference) -> Tensor:
    """DPO, 2305.18290."""
    return cross_entropy(settings.beta * lead(pairs, settings))


def sigmoid_norm(pairs: Pairs, settings: Preference) -> Tensor:
    """DPO on each reply's mean over its tokens, as in Tülu 3, 2411.15124."""
    return cross_entropy(settings.beta * lead(pairs, settings, per_token=True))


def hinge(pairs: Pairs, settings: Preference) -> Tensor:
    """SLiC's loss on log-ratios, 2309.06657."""
    return F.relu(1 - settings.beta * lead(pairs, settings))


def ipo(pairs: Pairs, settings: Preference) -> Tensor:
    """IPO, 2310.12036, on each reply's mean over its tokens."""
    return (lead(pairs, settings, per_token=True) - 0.5 / settings.beta).square()


def exo_pair(pairs: Pairs, settings: Preference) -> Tensor:
    """EXO, 2402.00856: the KL divergence from the policy's preference to the smoothed label."""
    logits = settings.beta * lead(pairs, settings)
    right = F.logsigmoid(logits)
    wrong = F.logsigmoid(-logits)
    smoothing = settings.label_smoothing
    return right.exp() * (right - math.log1p(-smoothing)) + wrong.exp() * (wrong - math.log(smoothing))


def robust(pairs: Pairs, settings: Preference) -> Tensor:
    """Robust DPO, 2403.00409: unbiased where labels are flipped at the rate `label_smoothing`."""
    flipped = settings.label_smoothing
    return cross_entropy(settings.beta * lead(pairs, settings), -flipped / (1 - 2 * flipped))


def udpo(pairs: Pairs, settings: Preference) -> Tensor:
    """The likelihood of a label that is flipped at the rate `label_smoothing`, rescaled by the odds of a flip."""
    logits = settings.beta * lead(pairs, settings)
    odds = settings.label_smoothing / (1 - settings.label_smoothing)
    if not odds:
        return cross_entropy(logits)
    scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
    return scale * (F.softplus(-logits) - F.softplus(math.log(odds) - logits))


def discopop(pairs: Pairs, settings: Preference) -> Tensor:
    """DiscoPOP, 2406.08414: a blend that moves from the logistic loss to the exponential one as the lead grows."""
    logits = settings.beta * lead(pairs, settings)
    return torch.lerp(cross_entropy(logits), torch.exp(-logits), torch.sigmoid(logits / settings.discopop_tau))


def nca_pair(pairs: Pairs, settings: Preference) -> Tensor:
    """NCA, 2402.05369."""
    chosen = settings.beta * pairs.chosen.log_ratios
    rejected = settings.beta * pairs.rejected.log_ratios
    return F.softplus(-chosen) + (F.softplus(chosen) + F.softplus(rejected)) / 2


def bco_pair(pairs: Pairs, settings: Preference) -> Tensor:
    """BCO, 2404.04656: each reward is the logit of a classifier."""
    return F.softplus(-settings.beta * pairs.chosen.log_ratios) + F.softplus(settings.beta * pairs.rejected.log_ratios)


def sppo_hard(pairs: Pairs, settings: Preference) -> Tensor:
    """SPPO, 2405.00675, where the chosen reply wins for certain."""
    goal = 0.5 / settings.beta
    return (pairs.chosen.log_ratios - goal).square() + (pairs.rejected.log_ratios + goal).square()


def apo_zero(pairs: Pairs, settings: Preference) -> Tensor:
    """APO, 2408.06266: the chosen reply is raised, and the rejected one lowered."""
    beta = settings.beta
    return torch.sigmoid(-beta * pairs.chosen.log_ratios) + torch.sigmoid(beta * pairs.rejected.log_ratios)


def apo_down(pairs: Pairs, settings: Preference) -> Tensor:
    """APO: both replies are lowered, and the rejected one more."""
    chosen = settings.beta * pairs.chosen.log_ratios
    return torch.sigmoid(chosen) + torch.sigmoid(settings.beta * pairs.rejected.log_ratios - chosen)


def aot(pairs: Pairs, settings: Preference) -> Tensor:
    """AOT, 2406.05882: each quantile of the policy's margins should exceed that of the reference's."""
    policy = pairs.chosen.logps - pairs.rejected.logps
    reference = pairs.chosen.ref_logps - pairs.rejected.ref_logps
    return _dominance(policy, reference, settings)


def aot_unpaired(pairs: Pairs, settings: Preference) -> Tensor:
    """AOT: each quantile of the chosen replies' rewards should exceed that of the rejected ones'."""
    return _dominance(pairs.chosen.log_ratios, pairs.rejected.log_ratios, settings)


def _dominance(upper: Tensor, lower: Tensor, settings: Preference) -> Tensor:
    return cross_entropy(settings.beta * (upper.sort().values - lower.sort().values), settings.label_smoothing)


def sft(pairs: Pairs, settings: Preference) -> Tensor:
    """The negative log-likelihood of the chosen replies' average token. TRL's WPO weights that mean as a whole."""
    terms = pairs.chosen.nll()
    return terms.mean().expand_as(terms) if settings.use_weighting else terms
