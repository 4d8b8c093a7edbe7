"""On the same batch, the DPO trainer gives stock TRL's loss, gradients and metrics."""

import math

import pytest
from datasets import Dataset
from peft import PromptTuningConfig, get_peft_model
from trl.trainer.dpo_trainer import DataCollatorForPreference

from prefpad import PrefPadCollator
from tests.tiny import text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import LOSSES, assert_same_step, build, logged, lora, one_step, parts_of


def both(folder, make=dict, ours=None, **settings):
    theirs = one_step(build(folder, stock=True, with_=make(), **settings))
    trainer = build(folder, with_=make(), **settings, **(ours or {}))
    assert_same_step(one_step(trainer), theirs)
    return trainer


@pytest.mark.parametrize("loss_type", LOSSES)
def test_every_loss(tmp_path, loss_type):
    engines = parts_of(both(tmp_path, loss_type=[loss_type], label_smoothing=0.1)).engines
    assert engines.packed
    assert engines.why_trls_loss() is None  # or TRL would have been compared with itself


@pytest.mark.parametrize(
    "settings",
    [
        {"ld_alpha": 0.3},
        {"use_weighting": True},
        {"f_divergence_type": "js_divergence"},
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]},
        {"activation_checkpointing": False},
        {"activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"precompute_ref_log_probs": True, "ld_alpha": 0.3},
        {"pad_to_multiple_of": 16},
    ],
    ids=str,
)
@pytest.mark.parametrize("adapted", [False, True], ids=["full", "lora"])
def test_every_setting(tmp_path, settings, adapted):
    assert parts_of(both(tmp_path, lambda: {"peft_config": lora()} if adapted else {}, **settings)).engines.packed


@pytest.mark.parametrize(
    ("family", "packed"), [("gpt2", True), ("gemma2", True), ("mixtral", True), ("gpt_neo", False)]
)
def test_other_families(tmp_path, family, packed, notices):
    assert parts_of(both(tmp_path, family=family)).engines.packed == packed
    assert ("Batches are padded for the model: its attention does not go through" in notices()) != packed


def test_the_moe_auxiliary_loss_is_trls_when_padded_too(tmp_path):
    trainer = both(tmp_path, family="mixtral", ours={"packing": False})
    assert trainer._metrics["train"]["aux_loss"][0] > 0


def test_packing_can_be_turned_off(tmp_path):
    assert not parts_of(both(tmp_path, ours={"packing": False})).engines.packed
    assert not parts_of(build(tmp_path, with_={"packing": False})).engines.packed


def test_an_adapter_trained_before_is_its_own_reference(tmp_path):
    both(tmp_path, lambda: {"model": get_peft_model(tiny_model(), lora())})


def test_prompt_tuning_is_padded_and_equal(tmp_path, notices):
    both(tmp_path, lambda: {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)})
    assert "prompt tuning puts virtual tokens" in notices()


def test_chat_rows(tmp_path):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    both(tmp_path, rows=[{k: [{"role": roles[k], "content": v}] for k, v in row.items()} for row in text_pairs(6)])


@pytest.mark.parametrize(
    "collator",
    [DataCollatorForPreference(0), PrefPadCollator(tiny_tokenizer(), padding_side="left")],
    ids=["trl", "left"],
)
def test_a_given_collator_is_used_and_still_packed(tmp_path, collator):
    trainer = build(tmp_path, with_={"data_collator": collator})
    assert_same_step(one_step(trainer), one_step(build(tmp_path, stock=True)))
    assert trainer.data_collator is collator
    assert parts_of(trainer).steps.totals["tokens/computed"] < parts_of(trainer).steps.totals["tokens/padded"]


def test_a_batch_made_by_trl_is_packed_too(tmp_path):
    stock, trainer = build(tmp_path, stock=True), build(tmp_path)
    batch = next(iter(stock.get_train_dataloader()))
    assert_same_step(one_step(trainer, batch), one_step(stock, batch))
    assert parts_of(trainer).steps.totals["tokens/computed"] < batch["attention_mask"].sum()


def test_a_whole_run_with_accumulation_and_evaluation_logs_the_same(tmp_path):
    runs = []
    for stock in (True, False):
        given = {"peft_config": lora(), "eval_dataset": Dataset.from_list(text_pairs(5, seed=1))}
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
        runs.append(build(tmp_path, stock=stock, rows=text_pairs(11), with_=given, num_train_epochs=2, **settings))
        runs[-1].train()
    assert len(logged(runs[0])) == 6
    for theirs, ours in zip(runs[0].state.log_history, runs[1].state.log_history, strict=True):
        timeless = {key: value for key, value in theirs.items() if "runtime" not in key and "second" not in key}
        assert {key: ours[key] for key in timeless} == pytest.approx(timeless, rel=2e-4, abs=2e-5)


def test_bf16_stays_near_trl(tmp_path):
    ours, theirs = (one_step(build(tmp_path, stock=s, with_={"peft_config": lora()}, bf16=True)) for s in (False, True))
    assert_same_step((*ours[:2], {}), (*theirs[:2], {}), tolerance=0.08)


def test_a_separate_reference_runs_in_the_precision_of_the_policy(tmp_path):
    trainer = build(tmp_path, with_={"ref_model": None}, bf16=True, max_steps=1)
    trainer.train()
    assert logged(trainer) == [pytest.approx(math.log(2), abs=1e-6)]
