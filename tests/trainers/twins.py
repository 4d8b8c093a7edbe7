"""The same model and data in stock TRL's trainer and in ours."""

import re
from itertools import accumulate
from typing import NamedTuple

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from prefpad import (
    PrefPadDPOConfig,
    PrefPadDPOTrainer,
    PrefPadKTOConfig,
    PrefPadKTOTrainer,
    PrefPadRewardConfig,
    PrefPadRewardTrainer,
    PrefPadSFTConfig,
    PrefPadSFTTrainer,
)
from prefpad.stack import release
from tests.stacks import checkpoint_activations, in_kto_order, in_this_stack
from tests.tiny import text_pairs, tiny_model, tiny_tokenizer

CLASSES = {
    ("dpo", True): (DPOTrainer, DPOConfig),
    ("dpo", False): (PrefPadDPOTrainer, PrefPadDPOConfig),
    ("kto", True): (KTOTrainer, KTOConfig),
    ("kto", False): (PrefPadKTOTrainer, PrefPadKTOConfig),
    ("reward", True): (RewardTrainer, RewardConfig),
    ("reward", False): (PrefPadRewardTrainer, PrefPadRewardConfig),
    ("sft", True): (SFTTrainer, SFTConfig),
    ("sft", False): (PrefPadSFTTrainer, PrefPadSFTConfig),
}
LOSSES = [
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"),
    *("apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", *(["udpo"] if release("trl") >= (1, 20) else [])),
]
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
DEFAULTS = {"per_device_train_batch_size": 6, "learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no"}


def lora(task="dpo", **options):
    """The adapter starts away from zero, so that the policy differs from its reference at the first step."""
    kind = {"dpo": "CAUSAL_LM", "reward": "SEQ_CLS"}[task]
    return LoraConfig(
        **{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": kind, **options}
    )


def build(folder, task="dpo", *, stock=False, family="llama", rows=None, with_=None, subclass=None, **settings):
    """`with_` holds arguments for the trainer, and `settings` those for its config. `subclass` extends its class."""
    trainer, config = CLASSES[task, stock]
    trainer = subclass(trainer) if subclass else trainer
    given = dict(with_ or {})
    if "model" not in given:
        given["model"] = tiny_model(family, task)
        if task in ("dpo", "kto") and "peft_config" not in given:
            given.setdefault("ref_model", tiny_model(family, seed=1))
    given.setdefault("processing_class", tiny_tokenizer())
    given.setdefault("train_dataset", Dataset.from_list(rows or text_pairs(6)))
    if task == "reward" and not stock:
        settings.setdefault("framing", "trl")  # so that both twins get the same ids
    if stock and task == "kto":
        given["train_dataset"] = in_kto_order(given["train_dataset"], settings.get("seed", 42))
    return trainer(args=config(str(folder), **in_this_stack({**QUIET, **DEFAULTS, **settings})), **given)


def one_step(trainer, batch=None):
    """The loss, gradients and metrics of the first batch."""
    if trainer.args.gradient_checkpointing:
        checkpoint_activations(trainer.model, trainer.args.gradient_checkpointing_kwargs)
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.training_step(trainer.model, batch or next(iter(trainer.get_train_dataloader())))
    gradients = {name: p.grad.clone() for name, p in trainer.model.named_parameters() if p.grad is not None}
    return loss.item(), gradients, {key: values[-1] for key, values in trainer._metrics["train"].items()}


def assert_same_step(ours, theirs, tolerance=2e-5):
    (loss, gradients, metrics), (stock_loss, stock_gradients, stock_metrics) = ours, theirs
    assert loss == pytest.approx(stock_loss, rel=tolerance)
    assert metrics == pytest.approx(stock_metrics, rel=tolerance, abs=tolerance)
    assert_same_gradients(gradients, stock_gradients, tolerance)


def assert_same_gradients(gradients, expected, tolerance=2e-5):
    assert gradients.keys() == expected.keys()
    got, want = (torch.cat([found[name].flatten() for name in expected]).float() for found in (gradients, expected))
    assert want.norm() > 0
    assert (got - want).norm() <= tolerance * want.norm()


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def parts_of(trainer):
    """The one place at which the tests reach inside a trainer."""
    return trainer._parts


def plan_of(trainer):
    return parts_of(trainer).engines.policy.training_plan


def peak_memory(run, device="cpu"):
    """The most bytes of tensors that `run` held at once, beyond those that were there before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate(change for _, change in events))


def whole_run(folder, task="dpo", *, subclass=None, with_=dict, ours=None, **settings):
    """Train with stock TRL and with prefpad, and check that every logged figure and the weights agree."""
    settings = {"rows": text_pairs(11), "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, **settings}
    settings = {"num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.02, **settings}
    theirs = build(folder, task, stock=True, subclass=subclass, with_=with_(), **settings)
    theirs.train()
    trainer = build(folder, task, subclass=subclass, with_=with_(), **settings, **(ours or {}))
    trainer.passes = passes_of(trainer)
    trainer.train()
    assert_same_log(trainer.state.log_history, theirs.state.log_history)
    torch.testing.assert_close(trainer.model.state_dict(), theirs.model.state_dict(), rtol=1e-4, atol=1e-5)
    return trainer


def assert_same_log(history, expected):
    assert any(entry.get("grad_norm") for entry in expected)
    for found, wanted in zip(history, expected, strict=True):
        timeless = {key: value for key, value in wanted.items() if not re.search("runtime|second|time$", key)}
        assert {key: found[key] for key in timeless} == pytest.approx(timeless, rel=2e-4, abs=5e-5)


def same_losses(folder, task="dpo", *, script=None, with_=dict, ours=None, tolerance=1e-4, **settings):
    """Run `script`, or else `train`, on both trainers and compare their last losses. Returns ours, then TRL's."""
    trainers = []
    for stock, own in ((True, {}), (False, ours or {})):
        trainer = build(folder, task, stock=stock, with_=with_(), **settings, **own)
        script(trainer) if script else trainer.train()
        trainers.insert(0, trainer)
    found, expected = map(logged, trainers)
    assert len(set(expected)) > 1
    assert found == pytest.approx(expected, rel=tolerance), f"{found} against TRL's {expected}"
    return trainers


class After(TrainerCallback):
    """Calls `action` once the given step is over."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


def passes_of(trainer, model=None):
    """From now on, each input to the model's embedding: its shape, and whether it has gradients."""
    seen, embedding = [], (model or trainer.model).get_input_embeddings()
    embedding.register_forward_hook(lambda _, args, out: seen.append(Seen(*args[0].shape, torch.is_grad_enabled())))
    return seen


class Seen(NamedTuple):
    rows: int
    width: int
    trains: bool
