"""What a user has put around a model, or into it, takes part in training."""

import pytest
import torch
from torch import nn
from transformers import LlamaForSequenceClassification

from tests.tiny import VOCAB, text_pairs, tiny_model, uneven_pairs
from tests.trainers.twins import build, logged, lora, same_losses


class Calibrated(LlamaForSequenceClassification):
    """Its own parameter changes nothing until it has been trained."""

    def __init__(self, config):
        super().__init__(config)
        self.calibration = nn.Parameter(torch.ones(()))

    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        outputs = super().forward(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
        outputs.logits = self.calibrate(outputs.logits, attention_mask)
        return outputs


class Scaled(Calibrated):
    def calibrate(self, rewards, mask):
        return rewards * self.calibration


class LengthPenalized(Calibrated):
    def calibrate(self, rewards, mask):
        return rewards if mask is None else rewards - (self.calibration - 1) * mask.sum(1, keepdim=True) / 4


@pytest.mark.parametrize("kind", [Scaled, LengthPenalized])
@pytest.mark.parametrize("precision", ["fp32", "bf16 autocast", "bf16 weights"])
def test_a_parameter_in_a_reward_models_own_forward_is_applied_and_trained(tmp_path, kind, precision):
    def given():
        plain = tiny_model(task="reward")
        model = kind(plain.config)
        model.load_state_dict(plain.state_dict(), strict=False)
        if precision == "bf16 weights":
            model.model.bfloat16(), model.score.bfloat16()
        return {"model": model}

    settings = {"bf16": precision != "fp32", "tolerance": 1e-4 if precision == "fp32" else 0.1}
    trainers = same_losses(tmp_path, "reward", with_=given, max_steps=3, learning_rate=2e-3, **settings)
    found, expected = (trainer.model.calibration.item() - 1 for trainer in trainers)
    assert abs(expected) > 5e-4
    assert found == pytest.approx(expected, rel=0.001 if precision == "fp32" else 0.2)


@pytest.mark.parametrize("added", ["before", "after"])
@pytest.mark.parametrize(
    ("task", "adapted", "settings"),
    [("dpo", False, {}), ("dpo", True, {}), ("dpo", False, {"packing": False}), ("kto", False, {})],
    ids=["full", "adapter", "padded", "kto"],
)
def test_a_hook_on_the_head_gets_logits(tmp_path, added, task, adapted, settings):
    model, widths = tiny_model(), []

    def add_hook():
        model.lm_head.register_forward_hook(lambda module, args, output: widths.append(output.shape[-1]))

    if added == "before":
        add_hook()
    given = {"model": model, "peft_config": lora() if adapted else None}
    trainer = build(tmp_path, task, with_=given, max_steps=1, **settings)
    if added == "after":
        add_hook()
    while_building = len(widths)
    trainer.train()
    assert len(widths) > while_building
    assert set(widths) == {VOCAB}


class Gated(nn.Module):
    """Adds a term to a module's output, in training mode only, behind a weight that starts at zero."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(torch.zeros(32))
        self.register_buffer("average", torch.zeros(32))
        self.calls, self.first = 0, None

    def forward(self, hidden):
        output = self.inner(hidden)
        return output + 10 * self.gate * self.term(output) if self.training else output


class MixesRows(Gated):
    def term(self, output):
        return output.mean(0, keepdim=True)


class AveragesAllSlots(Gated):
    def term(self, output):
        return output.mean((0, 1))


class SumsEarlierTokens(Gated):
    def term(self, output):
        return output.cumsum(1) / 8


class KeepsARunningAverage(Gated):
    def term(self, output):
        known = self.average.clone()
        self.average.lerp_(output.detach().mean((0, 1)), 0.5)
        return known


class CountsItsCalls(Gated):
    def term(self, output):
        self.calls += 1
        return output * min(self.calls / 4, 2)


class RemembersItsFirstBatch(Gated):
    def term(self, output):
        if self.first is None:
            self.first = output.detach().mean((0, 1))
        return self.first


@pytest.mark.parametrize(
    "kind",
    [MixesRows, AveragesAllSlots, SumsEarlierTokens, KeepsARunningAverage, CountsItsCalls, RemembersItsFirstBatch],
)
@pytest.mark.parametrize("task", ["dpo", "reward"])
@pytest.mark.sweep(2)
def test_a_module_that_depends_on_the_batch_or_on_earlier_ones_gives_trls_losses(tmp_path, task, kind):
    def given():
        model = tiny_model(task=task)
        model.model.layers[0].mlp = kind(model.model.layers[0].mlp)
        return {"model": model, **({"ref_model": tiny_model()} if task == "dpo" else {})}

    batches = {"rows": uneven_pairs(), "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings = {"max_steps": 3, "learning_rate": 5e-3, "adam_epsilon": 1e-4, "gradient_checkpointing": False}
    ours, theirs = same_losses(tmp_path, task, with_=given, **batches, **settings)
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=5e-4)
    torch.testing.assert_close(dict(ours.model.named_buffers()), dict(theirs.model.named_buffers()))


@pytest.mark.parametrize("released", [False, True], ids=["the last model is kept", "the last model is released"])
def test_each_trial_of_a_search_trains_a_new_reward_model(tmp_path, released):
    """`hyperparameter_search` calls `train` for each trial. Its Optuna backend drops the model after each one."""

    def search(trainer):
        trainer.model_init = lambda: tiny_model(task="reward", seed=3)
        for rate in (1e-3, 3e-3):
            trainer.args.learning_rate = rate
            trainer.train()
            if released:
                trainer.model = trainer.model_wrapped = None
                trainer.accelerator.clear()

    same_losses(tmp_path, "reward", script=search, rows=text_pairs(6), max_steps=3)
