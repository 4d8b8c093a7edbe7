"""Optimizers that step inside the backward pass, and gradients that must not be applied."""

import copy

import pytest
import torch

from prefpad import PrefPadError
from tests.tiny import text_pairs, tiny_model
from tests.trainers.twins import After, build, lora, same_losses


class Layerwise(torch.optim.Optimizer):
    """Like transformers' layerwise GaLore and APOLLO, it updates each weight as soon as its gradient arrives."""

    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})
        self.updates = 0
        for group in self.param_groups:
            for weight in group["params"]:
                self._attach(weight, torch.optim.AdamW([weight], lr=lr, eps=1e-4))

    def _attach(self, weight, optimizer):
        def update(weight):
            optimizer.step()
            optimizer.zero_grad()
            self.updates += 1

        weight.register_post_accumulate_grad_hook(update)

    def step(self, closure=None):
        pass


@pytest.mark.parametrize("task", ["dpo", "reward"])
@pytest.mark.parametrize("made", ["by the user", "as training starts"])
@pytest.mark.parametrize(
    ("ours", "accumulated"),
    [({}, 1), ({"max_batch_tokens": 45}, 1), ({}, 2)],
    ids=["one pass", "a divided micro-batch", "micro-batches that could be merged"],
)
@pytest.mark.sweep(2)
def test_an_optimizer_in_the_backward_pass_steps_once_for_each_micro_batch(tmp_path, task, made, ours, accumulated):
    def given():
        model = tiny_model(task=task)
        own = {"optimizers": (Layerwise(model.parameters()), None)} if made == "by the user" else {}
        return {"model": model, **own, **({"ref_model": tiny_model(seed=1)} if task == "dpo" else {})}

    def train(trainer):
        if made == "as training starts":
            trainer.optimizer_cls_and_kwargs = (Layerwise, {})
        trainer.train()

    settings = {"rows": text_pairs(8), "per_device_train_batch_size": 4, "gradient_accumulation_steps": accumulated}
    trainers = same_losses(tmp_path, task, script=train, with_=given, ours=ours, max_steps=3, **settings)
    found, expected = (trainer.optimizer.optimizer.updates for trainer in trainers)
    assert found == expected


@pytest.mark.parametrize(
    ("task", "value", "settings"),
    [
        ("dpo", torch.nan, {}),
        ("dpo", torch.inf, {}),
        ("dpo", torch.nan, {"max_grad_norm": 0.0}),
        ("dpo", torch.nan, {"max_batch_tokens": 45}),
        ("dpo", torch.nan, {"packing": False, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 3}),
        ("kto", torch.nan, {}),
        ("reward", torch.nan, {}),
    ],
    ids=str,
)
@pytest.mark.sweep(2)
def test_a_gradient_that_is_not_finite_is_not_applied_though_the_loss_is(tmp_path, task, value, settings):
    given = {"peft_config": lora("reward" if task == "reward" else "dpo")}
    trainer = build(tmp_path, task, with_=given, max_steps=2, save_strategy="steps", save_steps=2, **settings)
    before = {}

    def spoil_the_next_gradient():
        before.update(copy.deepcopy(trainer.model.state_dict()))
        weight = [weight for weight in trainer.model.parameters() if weight.requires_grad][3]
        weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor([0]), value))

    trainer.add_callback(After(1, spoil_the_next_gradient))
    with pytest.raises(PrefPadError, match=r"(?s)gradient.*not applied"):
        trainer.train()
    torch.testing.assert_close(dict(trainer.model.state_dict()), before, rtol=0, atol=0)
    assert not list(tmp_path.glob("checkpoint-*"))
