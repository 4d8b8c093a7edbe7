"""The internals of TRL, transformers and accelerate that prefpad relies on. After an upgrade, start with these."""

import inspect

import pytest
import torch
from datasets import Dataset
from transformers import Trainer
from transformers.masking_utils import create_causal_mask
from trl import DPOTrainer, RewardTrainer
from trl.trainer.utils import FusedCausalLMOutput

from prefpad import PrefPadDPOTrainer, PrefPadRewardTrainer
from prefpad.modeling.dispatch import without_masks
from prefpad.modeling.head import TokenScores
from prefpad.modeling.scorer import TokenOutput
from tests.tiny import text_pairs, tiny_model
from tests.trainers.twins import build, lora, one_step

PREPARE = ["dataset", "processing_class", "args", "dataset_name"]


@pytest.mark.parametrize(
    ("owner", "method", "leading"),
    [
        (DPOTrainer, "_prepare_dataset", PREPARE),
        (RewardTrainer, "_prepare_dataset", PREPARE),
        (DPOTrainer, "_precompute_ref_logps", ["dataset", "name", "batch_size"]),
        (DPOTrainer, "_compute_loss", ["model", "inputs", "return_outputs"]),
        (DPOTrainer, "compute_ref_log_probs", ["model", "inputs"]),
        (DPOTrainer, "_set_signature_columns_if_needed", []),
        (Trainer, "_get_dataloader", ["dataset"]),
        (Trainer, "_run_epoch", ["model", "epoch"]),
        (Trainer, "_save", ["output_dir", "state_dict"]),
        (Trainer, "_save_checkpoint", ["model", "trial"]),
        (Trainer, "_save_rng_state", ["output_dir"]),
        (Trainer, "_get_output_dir", ["trial"]),
        (Trainer, "save_model", ["output_dir", "_internal_call"]),
    ],
)
def test_the_methods_that_we_override_or_call_keep_their_arguments(owner, method, leading):
    assert list(inspect.signature(getattr(owner, method)).parameters)[1 : len(leading) + 1] == leading


@pytest.mark.parametrize(("ours", "theirs"), [(PrefPadDPOTrainer, DPOTrainer), (PrefPadRewardTrainer, RewardTrainer)])
def test_our_constructors_take_trls_arguments_in_trls_order(ours, theirs):
    assert list(inspect.signature(ours).parameters) == [*inspect.signature(theirs).parameters, "packing"]


@pytest.mark.parametrize(("task", "calls"), [("dpo", 2), ("reward", 1)])
def test_trl_hands_unknown_batch_keys_to_the_policy_and_then_the_reference(tmp_path, task, calls):
    trainer, seen = build(tmp_path, task, stock=True, with_={"peft_config": lora(task)}), []
    trainer.model.register_forward_pre_hook(
        lambda m, a, kw: seen.append((kw, torch.is_grad_enabled())), with_kwargs=True
    )
    one_step(trainer, {**next(iter(trainer.get_train_dataloader())), "marker": "here"})
    assert [(kwargs["marker"], "labels" in kwargs, grad) for kwargs, grad in seen] == [
        ("here", task == "dpo", True),
        ("here", True, False),
    ][:calls]


def test_trls_loss_reads_the_fields_that_our_output_has():
    assert set(TokenOutput.__dataclass_fields__) == {*TokenScores._fields, "aux_loss"}
    assert set(TokenOutput.__dataclass_fields__) <= set(FusedCausalLMOutput.__dataclass_fields__)


def test_trl_prepares_the_training_data_first_and_precomputes_inside_its_constructor(tmp_path, mocker):
    prepare, precompute = (mocker.spy(DPOTrainer, name) for name in ("_prepare_dataset", "_precompute_ref_logps"))
    build(tmp_path, stock=True, with_={"eval_dataset": Dataset.from_list(text_pairs(2))}, precompute_ref_log_probs=True)
    assert [call.args[4] for call in prepare.call_args_list] == ["train", "eval"]
    assert [call.args[2] for call in precompute.call_args_list] == ["train", "eval"]


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_trl_keeps_its_running_metrics_where_we_restore_them_and_gathers_through_the_accelerator(
    tmp_path, mocker, task
):
    trainer = build(tmp_path, task, stock=True)
    gather = mocker.spy(trainer.accelerator, "gather")
    one_step(trainer)
    assert trainer._metrics["train"]["num_tokens"] == [trainer._total_train_tokens] != [0]
    assert gather.call_count >= 3
    assert trainer.loss_is_scaled_for_ga is False


def test_transformers_writes_the_trainer_state_last(tmp_path, mocker):
    trainer, found = build(tmp_path, stock=True, max_steps=1, save_strategy="steps", save_steps=1), []
    mocker.patch.object(trainer, "_save_rng_state", lambda folder: found.extend(p.name for p in tmp_path.glob("*/*")))
    trainer.train()
    assert {path.name for path in tmp_path.glob("*/*")} - set(found) == {"trainer_state.json"}


def test_transformers_builds_no_mask_for_our_attention():
    config, inputs = tiny_model("gemma2").config, (torch.zeros(1, 4, 32), torch.ones(1, 4), None)
    with without_masks(config):
        assert create_causal_mask(config, *inputs) is None
    assert create_causal_mask(config, *inputs).shape == (1, 1, 4, 4)
