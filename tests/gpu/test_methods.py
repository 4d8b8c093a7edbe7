"""Each method's loss and gradient on the GPU's kernels, against stock TRL there or against a CPU."""

import pytest
import torch
from datasets import Dataset

from tests.gpu.cases import METHODS, ON_GPU, adapter_for, quantized, trainer_for
from tests.tiny import text_pairs, tiny_model
from tests.trainers.test_groups import assert_gradient_of_one_dropout
from tests.trainers.twins import assert_same_step, build, logged, one_step, parts_of, whole_run

pytestmark = [pytest.mark.gpu, pytest.mark.parity]

IN_TRL = ["dpo", "kto", "reward"]


def under_autocast(trainer):
    """The loss and gradients of one step, as in a run with mixed precision."""
    if trainer.args.fp16:
        trainer.accelerator.scaler = torch.amp.GradScaler(init_scale=64.0)  # its default overflows at first
    trainer.model = trainer.accelerator.prepare(trainer.model)
    return *one_step(trainer)[:2], {}


@pytest.mark.parametrize("task", IN_TRL)
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.08), ("fp16", 0.01)])
@pytest.mark.sweep(3)
def test_a_mixed_precision_step_is_near_trls(flash, tmp_path, task, precision, tolerance):
    ours = trainer_for(tmp_path, task, **{precision: True})
    assert parts_of(ours).engines.policy.scorer.kernels.varlen is not None
    found = under_autocast(ours)
    assert_same_step(found, under_autocast(trainer_for(tmp_path, task, stock=True, **{precision: True})), tolerance)


@pytest.mark.parametrize("task", IN_TRL)
@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.sweep(2)
def test_an_fp32_step_equals_trls(tmp_path, task, adapter):
    def step(stock):
        given = {"peft_config": adapter_for(task)} if adapter else {}
        return one_step(build(tmp_path, task, stock=stock, with_=given, **ON_GPU))

    assert_same_step(step(False), step(True), 1e-4)


@pytest.mark.parametrize("method", [method for method in METHODS if method not in IN_TRL])
@pytest.mark.sweep(3)
def test_a_loss_of_our_own_equals_a_cpus_and_is_near_it_in_bf16(flash, tmp_path, method):
    def trainer(**settings):
        found = trainer_for(tmp_path, method, **settings)
        random = torch.Generator().manual_seed(0)
        for weight in (weight for weight in found.model.parameters() if weight.requires_grad):
            weight.data.copy_(0.1 * torch.randn(weight.shape, generator=random))
        return found

    def on_the_host(loss, gradients, metrics):
        return loss, {name: gradient.cpu() for name, gradient in gradients.items()}, metrics

    expected = one_step(trainer(use_cpu=True, dataloader_pin_memory=False))
    assert_same_step(on_the_host(*one_step(trainer())), expected, 1e-4)
    assert_same_step(on_the_host(*under_autocast(trainer(bf16=True))), (*expected[:2], {}), 0.15)


@pytest.mark.parametrize("task", IN_TRL)
@pytest.mark.sweep(2)
def test_a_qlora_step_equals_trls(flash, tmp_path, task):
    def step(stock):
        return *one_step(trainer_for(tmp_path, task, stock=stock, with_=quantized(tmp_path, task)))[:2], {}

    assert_same_step(step(False), step(True), 0.05)  # TRL keeps a quantized model's adapter in bf16


@pytest.mark.parametrize("task", IN_TRL)
@pytest.mark.parametrize("budget", [None, 45])
@pytest.mark.sweep(5)
def test_merged_steps_over_two_epochs_equal_trls(tmp_path, task, budget):
    def given():
        return {"peft_config": adapter_for(task), "eval_dataset": Dataset.from_list(text_pairs(5, seed=1))}

    settings = {"num_train_epochs": 2, "eval_strategy": "epoch", "pad_to_multiple_of": None, **ON_GPU}
    rows = text_pairs(4 if task == "kto" else 9)
    whole_run(tmp_path, task, rows=rows, with_=given, ours={"max_batch_tokens": budget}, **settings)


def test_a_subclass_that_edits_its_batch_on_the_device_gets_trls_run(tmp_path):
    def editing(base):
        class Editing(base):
            def compute_loss(self, model, inputs, *args, **kwargs):
                inputs["input_ids"][:, 1] = 9
                return super().compute_loss(model, inputs, *args, **kwargs)

        return Editing

    whole_run(tmp_path, subclass=editing, with_=lambda: {"peft_config": adapter_for("dpo")}, **ON_GPU)


@pytest.mark.parametrize(
    "settings",
    [
        {"precompute_ref_log_probs": True},
        {"max_batch_tokens": 60},
        {"pad_vocab_to_multiple_of": 128},
        {"packing": False},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_leaves_the_run_as_it_is_on_a_cpu(tmp_path, settings):
    settings = {"rows": text_pairs(12), "num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.05, **settings}
    runs = []
    for where in ({}, ON_GPU):
        runs.append(build(tmp_path, with_={"eval_dataset": Dataset.from_list(text_pairs(4))}, **where, **settings))
        runs[-1].train()
        runs[-1].evaluate()
    assert [run.model.device.type for run in runs] == ["cpu", "cuda"]
    for key in ("loss", "grad_norm", "entropy", "eval_loss"):
        assert logged(runs[1], key) == pytest.approx(logged(runs[0], key), rel=1e-3)


def test_a_cut_group_meets_the_dropout_that_it_was_scored_with(tmp_path):
    assert_gradient_of_one_dropout(tmp_path, **ON_GPU)


def test_an_encoder_trains_as_a_reward_model(tmp_path):
    def step(stock):
        return one_step(build(tmp_path, "reward", stock=stock, with_={"model": tiny_model("bert", "reward")}, **ON_GPU))

    assert_same_step(step(False), step(True), 1e-3)
