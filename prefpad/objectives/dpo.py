"""DPO and its variants, under TRL's names for them. Each docstring gives the paper's arXiv number."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from prefpad.objectives.pairs import DIVERGENCES, Pairs, Preference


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
    """The negative log-likelihood of the chosen replies' average token, for every pair alike."""
    terms = pairs.chosen.nll()
    return terms.mean().expand_as(terms)
