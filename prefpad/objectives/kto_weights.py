"""The weights that suit a data set's balance of labels in KTO."""

import math
from typing import NamedTuple

MOST_RATIO = 4 / 3  # the KTO paper has the desirable examples weigh 1 to 4/3 times as much as the others, in all


class Weights(NamedTuple):
    desirable: float
    undesirable: float


def weight_ratio(desirable: int, undesirable: int, weights: Weights) -> float:
    """How much the desirable examples weigh in all, against the others."""
    return weights.desirable * desirable / (weights.undesirable * undesirable)


def suitable_weights(desirable: int, undesirable: int) -> Weights | None:
    """Both are 1 where that will do. Otherwise the lighter label is raised. None unless both labels occur.

    >>> suitable_weights(120, 100), suitable_weights(100, 300)
    (Weights(desirable=1.0, undesirable=1.0), Weights(desirable=3.0, undesirable=1.0))
    >>> suitable_weights(1000, 300)
    Weights(desirable=1.0, undesirable=3.33)
    """
    if not desirable or not undesirable:
        return None
    if desirable < undesirable:
        return Weights(math.ceil(100 * undesirable / desirable) / 100, 1.0)
    return Weights(1.0, 1.0 if desirable / undesirable <= MOST_RATIO else 100 * desirable // undesirable / 100)
