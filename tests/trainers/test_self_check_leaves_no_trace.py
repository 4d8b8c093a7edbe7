"""The self-check runs the model before training. Afterwards, everything is as stock TRL has it."""

import copy
import random

import numpy as np
import pytest
import torch
from transformers import TrainerCallback, set_seed

from tests.tiny import tiny_model
from tests.trainers.adapters import adapter_config
from tests.trainers.twins import build, lora


def state_of(model):
    weights = dict(model.named_parameters())
    return {
        "weights": {name: weight.detach().clone() for name, weight in weights.items()},
        "buffers": copy.deepcopy({name: buffer.detach() for name, buffer in model.named_buffers()}),
        "trained": {name: weight.requires_grad for name, weight in weights.items()},
        "has a gradient": {name: weight.grad is not None for name, weight in weights.items()},
        "in training mode": {name: module.training for name, module in model.named_modules()},
        "random": {"torch": torch.get_rng_state(), "numpy": np.random.get_state()[1].astype(np.int64)},
        "python's random": random.getstate()[1],
    }


class States(TrainerCallback):
    def __init__(self, model):
        self.model, self.found = model, {"built": state_of(model)}

    def on_step_begin(self, *args, **kwargs):
        self.found.setdefault("first step", state_of(self.model))


CASES = {
    "full": ("dpo", lambda: {}, {}),
    "bf16 weights": ("dpo", lambda: {"model": tiny_model().bfloat16(), "ref_model": tiny_model().bfloat16()}, {}),
    "lora": ("dpo", lambda: {"peft_config": lora(init_lora_weights=True)}, {}),
    "dropout": ("dpo", lambda: {"peft_config": lora(lora_dropout=0.5)}, {"disable_dropout": False}),
    "an adapter with state": ("dpo", lambda: {"peft_config": adapter_config("lora+velora", None)}, {}),
    "an adapter with noise": ("dpo", lambda: {"peft_config": adapter_config("lora+monteclora", None)}, {}),
    "kto": ("kto", lambda: {"peft_config": lora()}, {}),
    "reward": ("reward", lambda: {"peft_config": lora("reward")}, {}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep(2)
def test_training_starts_from_exactly_the_state_that_trl_starts_from(tmp_path, case):
    task, given, settings = CASES[case]

    def states(stock):
        set_seed(0)
        trainer = build(tmp_path, task, stock=stock, with_=given(), max_steps=1, **settings)
        trainer.add_callback(seen := States(trainer.model))
        trainer.train()
        return seen.found

    torch.testing.assert_close(states(stock=False), states(stock=True), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["full", "lora", "an adapter with state", "an adapter with noise", "reward"])
def test_training_ends_in_trls_state(tmp_path, case):
    task, given, settings = CASES[case]

    def last_state(stock):
        set_seed(0)
        trainer = build(tmp_path, task, stock=stock, with_=given(), max_steps=2, optim="sgd", **settings)
        trainer.train()
        return state_of(trainer.model)

    found, expected = last_state(stock=False), last_state(stock=True)
    for rounded in ("weights", "buffers"):
        torch.testing.assert_close(found.pop(rounded), expected.pop(rounded))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
