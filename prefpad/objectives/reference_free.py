"""Losses that compare the two replies' log-probs directly, with no reference model."""

import torch
import torch.nn.functional as F
from torch import Tensor

from prefpad.objectives.dpo import Preference, cross_entropy
from prefpad.objectives.pairs import Figures, Pairs


def cpo(pairs: Pairs, settings: Preference) -> tuple[Tensor, Figures]:
    """DPO against a uniform reference, plus the chosen reply's likelihood."""
    lead = settings.beta * (pairs.chosen.logps - pairs.rejected.logps)
    weight = 1.0 if settings.cpo_alpha is None else settings.cpo_alpha
    return _with_nll(cross_entropy(lead, settings.label_smoothing), pairs, weight)


def simpo(pairs: Pairs, settings: Preference) -> tuple[Tensor, Figures]:
    """The chosen reply's average log-prob must lead by a margin. The paper has no likelihood term."""
    lead = settings.beta * (pairs.chosen.mean_logps - pairs.rejected.mean_logps) - settings.simpo_gamma
    return _with_nll(cross_entropy(lead, settings.label_smoothing), pairs, settings.cpo_alpha)


def _with_nll(losses: Tensor, pairs: Pairs, weight: float | None) -> tuple[Tensor, Figures]:
    if not weight:
        return losses, {}
    nll = pairs.chosen.nll()
    return losses + weight * nll, {"nll_loss": nll}


def orpo(pairs: Pairs, settings: Preference) -> tuple[Tensor, Figures]:
    """Fine-tuning on the chosen side, which as in TRL covers the prompt, plus `beta` times a penalty on the odds."""
    nll = pairs.chosen.nll(with_prompt=True)
    lead = log_odds(pairs.chosen.mean_logps) - log_odds(pairs.rejected.mean_logps)
    agreement = F.logsigmoid(lead)
    return nll - settings.beta * agreement, {"nll_loss": nll, "log_odds_chosen": lead, "log_odds_ratio": agreement}


def log_odds(logps: Tensor) -> Tensor:
    """log(p / (1 - p)), which stays finite for a reply whose probability has rounded to 1.

    >>> log_odds(torch.tensor([0.2, 0.5, 1.0]).log()).round(decimals=2)
    tensor([-1.3900,  0.0000, 27.6300])
    """
    return logps - torch.log(-torch.expm1(logps.clamp(max=-1e-12)))
