"""The Bradley-Terry loss of a reward model."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from prefpad.objectives.base import Metric, mean
from prefpad.objectives.pairs import Comparing, Figures, Pairs, Side, plackett_luce


@dataclass(frozen=True, kw_only=True)
class Reward(Comparing):
    center_rewards_coefficient: float | None = None  # pulls each pair's sum towards 0 (arXiv 2312.09244)

    @property
    def name(self) -> str:
        return "reward"

    def reward_of(self, side: Side) -> Tensor:
        return side.of(side.scored.policy.values.float())

    def pair_losses(self, pairs: Pairs) -> tuple[Tensor, Figures]:
        return F.softplus(-self._leads(pairs)) + self._centring(pairs), {}

    def listwise_loss(self, pairs: Pairs) -> Tensor:
        return plackett_luce(pairs, self._leads(pairs)) + pairs.total(self._centring(pairs))

    def metrics(self, pairs: Pairs) -> dict[str, Metric]:
        rewards = pairs.scored.policy.values
        owners = pairs.scored.owners
        return {
            "min_reward": Metric((rewards,), owners, lambda rewards: (rewards.min(), 1)),
            "mean_reward": mean(rewards, owners),
            "max_reward": Metric((rewards,), owners, lambda rewards: (rewards.max(), 1)),
            **self.ranking_metrics(pairs, "accuracy", "margin", "best_first"),
        }

    def _leads(self, pairs: Pairs) -> Tensor:
        return self.reward_of(pairs.chosen) - self.reward_of(pairs.rejected) - pairs.scored.tensor(pairs.margins)

    def _centring(self, pairs: Pairs) -> Tensor:
        both = self.reward_of(pairs.chosen) + self.reward_of(pairs.rejected)
        return (self.center_rewards_coefficient or 0) * both.square()
