"""The `Learner` with no `Trainer`, against each sequence scored alone."""

import pytest
import torch
import torch.nn.functional as F

from prefpad.core.groups import groups_of
from prefpad.engine.heads import TokenHead
from prefpad.engine.memory.plan import Limits
from prefpad.engine.reference import Reference
from prefpad.engine.runner import Runner
from prefpad.engine.scorer import Scorer
from prefpad.objectives.dpo import Preference
from prefpad.objectives.table import LOSSES
from prefpad.training.learner import Learner
from tests.engine.oracle import branching_pairs
from tests.tiny import logp_alone, tiny_model, tiny_tokenizer


def ready(model, budget=None):
    runner = Runner(Scorer(model, TokenHead(), pad_id=0), tiny_tokenizer(), Limits(budget))
    runner.prepare()
    runner.plan_training(reserved=0)
    return runner


def dpo_alone(policy, reference, pair):
    replies = [(pair.prompt.tolist(), reply.tolist()) for reply in pair.replies]
    chosen, rejected = (logp_alone(policy, *ids) - logp_alone(reference, *ids).detach() for ids in replies)
    return -F.logsigmoid(0.1 * (chosen - rejected))


@pytest.mark.parametrize("budget", [None, 30])
def test_dpo_in_a_plain_loop(budget):
    policy, twin, reference = tiny_model(), tiny_model(), tiny_model(seed=1)
    learner = Learner(ready(policy, budget), Preference(table=LOSSES), Reference(ready(reference)))
    optimizer = torch.optim.SGD([*policy.parameters(), *twin.parameters()], lr=0.05)
    pairs = branching_pairs()
    losses = []
    for _ in range(3):
        update = learner.forward_backward([groups_of(pairs[:2]), groups_of(pairs[2:])])
        expected = torch.stack([dpo_alone(twin, reference, pair) for pair in pairs]).mean()
        expected.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(update.loss, expected)
        losses.append(expected.item())
    torch.testing.assert_close(policy.state_dict(), twin.state_dict())
    assert losses == sorted(losses, reverse=True)
