"""The Bradley-Terry loss of a reward model."""

from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F

from prefpad.objectives.base import Loss, Metric, Objective, Scored
from prefpad.objectives.pairs import Pairs


@dataclass(frozen=True, kw_only=True)
class Reward(Objective):
    center_rewards_coefficient: float | None = None  # pulls each pair's sum towards 0 (arXiv 2312.09244)

    def loss(self, scored: Scored) -> Loss:
        pairs = Pairs.of(scored)
        rewards = scored.policy.values.float()
        chosen = pairs.chosen.of(rewards)
        rejected = pairs.rejected.of(rewards)
        margins = np.array([group.values.get("margin", 0) for group in scored.groups], dtype=np.float32)
        losses = F.softplus(rejected + scored.tensor(margins) - chosen)
        if self.center_rewards_coefficient is not None:
            losses = losses + self.center_rewards_coefficient * (chosen + rejected).square()
        summaries = {"min_reward": np.min, "mean_reward": np.mean, "max_reward": np.max}
        metrics = {name: Metric((rewards,), scored.owners, summary) for name, summary in summaries.items()}  # type: ignore[arg-type]
        metrics["accuracy"] = pairs.comparing(chosen, rejected, np.greater)
        metrics["margin"] = pairs.comparing(chosen, rejected, np.subtract)
        return Loss(losses.sum(), metrics)
