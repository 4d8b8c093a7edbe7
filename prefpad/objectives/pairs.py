"""What the losses that compare replies have in common: pairs, their groups, soft labels and weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from prefpad.core.groups import COMPARISONS, Group
from prefpad.data.records import Comparison, DataKind
from prefpad.errors import PrefPadError
from prefpad.objectives.base import Loss, Metric, Objective, Scored, mean, take

GROUP_LOSSES = ("pairs", "plackett_luce")

Figures = Mapping[str, Tensor]  # metrics with a value for each pair


@dataclass(frozen=True)
class Side:
    """One reply of each pair. With `token_weights`, its tokens count that much in its log-probs."""

    scored: Scored
    replies: np.ndarray
    token_weights: np.ndarray | None = None
    shares: np.ndarray | None = None  # of each pair in its group's loss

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
        return -self.of(logps) / (np.average(tokens[self.replies], weights=self.shares) or 1)

    @cached_property
    def _index(self) -> Tensor:
        return self.scored.tensor(self.replies)

    def _weighted(self, token_logps: Tensor) -> Tensor:
        assert self.token_weights is not None
        return (self.of(token_logps) * self.scored.tensor(self.token_weights)).sum(-1)


@dataclass(frozen=True)
class Pairs:
    """All of a micro-batch's comparisons. Each array has an entry for every pair."""

    chosen: Side
    rejected: Side
    targets: np.ndarray  # the share of the votes that the chosen reply has
    weights: np.ndarray
    margins: np.ndarray

    @classmethod
    def of(cls, scored: Scored, ld_alpha: float | None = None) -> "Pairs":
        listed = [_comparisons(group) for group in scored.groups]
        counts = np.array(list(map(len, listed)))
        table = np.concatenate(listed)
        better, worse = table[:, :2].T.astype(np.int64) + np.repeat(scored.firsts, counts)
        token_weights = length_weights(scored, np.minimum(scored.lengths[better], scored.lengths[worse]), ld_alpha)
        shares = np.repeat(1 / counts, counts)
        sides = [Side(scored, replies, token_weights, shares) for replies in (better, worse)]
        return cls(sides[0], sides[1], *table[:, 2:].T.astype(np.float32))

    @property
    def scored(self) -> Scored:
        return self.chosen.scored

    @property
    def owners(self) -> np.ndarray:
        """Each pair's group."""
        return self.scored.owners[self.chosen.replies]

    def swapped(self) -> "Pairs":
        return Pairs(self.rejected, self.chosen, 1 - self.targets, self.weights, -self.margins)

    def total(self, losses: Tensor) -> Tensor:
        """The sum over the groups of the mean of each one's weighted pair losses."""
        factors = (self.weights * self.chosen.shares).astype(np.float32)
        return losses.sum() if (factors == 1).all() else (losses * self.scored.tensor(factors)).sum()

    def means(self, figures: Figures) -> dict[str, Metric]:
        return {name: mean(values, self.owners) for name, values in figures.items()}


def length_weights(scored: Scored, shared: np.ndarray, ld_alpha: float | None) -> np.ndarray | None:
    """LD-DPO (arXiv 2409.06411): a reply's tokens beyond the length that it `shared` with another count `ld_alpha`."""
    if ld_alpha is None:
        return None
    return np.where(np.arange(scored.lengths.max(initial=1)) < shared[:, None], 1, ld_alpha).astype(np.float32)


def _comparisons(group: Group) -> np.ndarray:
    if COMPARISONS in group.values:
        return np.array(group.values[COMPARISONS])
    numbers = {name: group.values[name] for name in Comparison._field_defaults if name in group.values}
    return np.array([Comparison(0, 1, **numbers)])


@dataclass(frozen=True, kw_only=True)
class Comparing(Objective):
    """A loss over each group's comparisons. A plain pair is a group that has one."""

    group_loss: str | None = None
    soft_labels: bool = False
    weight_column: str | None = None

    @property
    def kind(self) -> DataKind:
        return DataKind.GROUPS if self.group_loss else DataKind.PAIRS

    @property
    def in_trl(self) -> bool:
        return not (self.group_loss or self.soft_labels or self.weight_column)

    @property
    def pools_metrics(self) -> bool:
        return bool(self.group_loss or self.soft_labels)

    def prepare(self, group: Group) -> Group:
        """A pair's target and weight count only where the settings ask for them."""
        if self.group_loss:
            return group
        values = dict(group.values)
        for key, setting in (("target", "soft_labels"), ("weight", "weight_column")):
            if not getattr(self, setting):
                values.pop(key, None)
            elif key not in values:
                raise PrefPadError(f'{group.origin}: `{setting}` is set, and the batch has no "{key}". Keep that key.')
        return replace(group, values=values)

    def pairs(self, scored: Scored) -> Pairs:
        return Pairs.of(scored)

    def reward_of(self, side: Side) -> Tensor:
        raise NotImplementedError

    def pair_losses(self, pairs: Pairs) -> tuple[Tensor, Figures]:
        """Each pair's loss if its chosen reply is the better one for certain."""
        raise NotImplementedError

    def metrics(self, pairs: Pairs) -> dict[str, Metric]:
        raise NotImplementedError

    def every_reply(self, scored: Scored) -> Side:
        return Side(scored, np.arange(len(scored.owners)))

    def rewards(self, scored: Scored) -> Tensor:
        return self.reward_of(self.every_reply(scored))

    def loss(self, scored: Scored) -> Loss:
        pairs = self.pairs(scored)
        if self.group_loss == "plackett_luce":
            return Loss(self.listwise_loss(pairs), self.metrics(pairs))
        losses, figures = self.pair_losses(pairs)
        if self.soft_labels:
            losses = torch.lerp(self.pair_losses(pairs.swapped())[0], losses, scored.tensor(pairs.targets).to(losses))
        return Loss(pairs.total(losses), self.metrics(pairs) | pairs.means(figures))

    def listwise_loss(self, pairs: Pairs) -> Tensor:
        return plackett_luce(pairs, self.reward_of(pairs.chosen) - self.reward_of(pairs.rejected))

    def ranking_metrics(self, pairs: Pairs, accuracy: str, margin: str, best_first: str) -> dict[str, Metric]:
        """Under these names: how often the better reply leads, by how much, and how often a group's best one does."""
        leads = (self.reward_of(pairs.chosen) - self.reward_of(pairs.rejected)).detach()
        columns = (leads, np.sign(pairs.targets - 0.5))  # a tie has no better reply, and is left out
        metrics = {
            accuracy: Metric(columns, pairs.owners, lambda leads, signs: ((leads * signs > 0).sum(), abs(signs).sum())),
            margin: Metric(columns, pairs.owners, lambda leads, signs: ((leads * signs).sum(), abs(signs).sum())),
        }
        if self.group_loss:
            scored = pairs.scored
            replies = np.arange(len(scored.owners))
            beaten = np.isin(replies, pairs.rejected.replies[pairs.targets > 0.5])
            marks = (self.rewards(scored), beaten, np.isin(replies, scored.firsts))
            metrics[best_first] = Metric(marks, scored.owners, _best_first)
        return metrics


def plackett_luce(pairs: Pairs, leads: Tensor) -> Tensor:
    """Each reply that beats others is picked from among itself and those (arXiv 2301.11270). A group has their mean."""
    scored = pairs.scored
    winners, row = np.unique(pairs.chosen.replies, return_inverse=True)
    columns = pairs.rejected.replies - scored.firsts[pairs.owners]
    rivals = np.full((len(winners), columns.max() + 1), len(leads))
    rivals[row, columns] = np.arange(len(leads))
    layout = scored.tensor(rivals)
    deficits = take(-leads, layout).masked_fill(layout == len(leads), -torch.inf)
    losses = torch.nn.functional.softplus(deficits.logsumexp(-1))
    weights = np.bincount(row, pairs.weights) / np.bincount(row)
    groups = scored.owners[winners]
    return (losses * scored.tensor((weights / np.bincount(groups)[groups]).astype(np.float32))).sum()


def top_credit(rewards: np.ndarray, beaten: np.ndarray) -> float | None:
    """The share of a group's highest rewards that go to unbeaten replies. None unless it has both kinds of reply.

    >>> top_credit(np.array([2.0, 2.0, 1.0]), np.array([False, True, True]))
    0.5
    """
    if beaten.all() or not beaten.any():
        return None
    return float(np.mean(~beaten, where=~(rewards < rewards.max())))


def _best_first(rewards: np.ndarray, beaten: np.ndarray, opens_group: np.ndarray) -> tuple[float, float]:
    starts = np.flatnonzero(opens_group)[1:]
    found = map(top_credit, np.split(rewards, starts), np.split(beaten, starts))
    credits = [credit for credit in found if credit is not None]
    return sum(credits), len(credits)
