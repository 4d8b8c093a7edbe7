"""Whose code computes the loss: ours on the fast path, and TRL's where we do not know the installed one's."""

import sys
from pathlib import Path

import pytest
import torch.nn.functional as F
from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOTrainer, KTOTrainer, RewardTrainer

import prefpad
from prefpad import PrefPadError
from prefpad.objectives import table
from prefpad.objectives.dpo import DIVERGENCES, PairLoss, lead
from tests.tiny import text_pairs
from tests.trainers.twins import LOSSES, assert_same_step, build, logged, lora, one_step, parts_of, whole_run

TRLS_LOSS = {
    "dpo": (DPOTrainer, "_compute_loss"),
    "kto": (KTOTrainer, "_compute_loss"),
    "reward": (RewardTrainer, "compute_loss"),
}


@pytest.mark.parametrize("task", TRLS_LOSS)
def test_the_fast_path_never_enters_trls_loss(tmp_path, mocker, task):
    given = {"eval_dataset": Dataset.from_list(text_pairs(3, seed=1))}
    trainer = build(tmp_path, task, with_=given, max_steps=2, eval_strategy="steps", eval_steps=1)
    mocker.patch.object(*TRLS_LOSS[task], side_effect=AssertionError)
    trainer.train()
    assert len(logged(trainer)) == len(logged(trainer, "eval_loss")) == 2


@pytest.mark.parametrize("task", TRLS_LOSS)
def test_a_release_that_computes_the_loss_otherwise_is_obeyed(tmp_path, monkeypatch, notices, task):
    stock = getattr(*TRLS_LOSS[task])
    monkeypatch.setattr(*TRLS_LOSS[task], lambda *args, **kwargs: 1.5 * stock(*args, **kwargs))
    assert parts_of(whole_run(tmp_path, task)).engines.packed
    assert "TRL's own code computes the loss, one micro-batch at a time, because the installed TRL's" in notices()


def test_a_loss_that_only_trl_knows_is_served_and_one_that_nobody_knows_is_refused(tmp_path, monkeypatch, notices):
    monkeypatch.delitem(table.LOSSES, "hinge")
    assert parts_of(whole_run(tmp_path, loss_type=["hinge"])).engines.packed
    assert "because prefpad has no formula for 'hinge'" in notices()
    with pytest.raises(PrefPadError, match="Unknown loss type 'hinj'"):
        build(tmp_path, loss_type=["hinj"])


def test_the_table_holds_trls_losses():
    assert set(LOSSES) <= {name for name, loss in table.LOSSES.items() if loss.in_trl}


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_every_divergence_is_trls(tmp_path, divergence):
    settings = {"f_divergence_type": divergence, "with_": {"peft_config": lora(lora_alpha=1)}}
    theirs = one_step(build(tmp_path, stock=True, **settings))
    assert_same_step(one_step(trainer := build(tmp_path, **settings)), theirs, tolerance=1e-4)
    assert parts_of(trainer).engines.why_trls_loss() is None


def test_a_new_loss_is_a_formula_and_a_row(tmp_path, monkeypatch):
    monkeypatch.setitem(table.LOSSES, "steep", PairLoss(lambda pairs, settings: F.softplus(-lead(pairs, settings))))
    ours = one_step(build(tmp_path, loss_type=["steep"]))
    theirs = one_step(build(tmp_path, stock=True, beta=1.0))
    assert_same_step((*ours[:2], {}), (*theirs[:2], {}))


def test_a_warm_step_runs_through_few_files(tmp_path):
    files = set()

    class Trace(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            sys.setprofile((lambda frame, *_: files.add(frame.f_code.co_filename)) if state.global_step == 2 else None)

    given = {"peft_config": lora(), "callbacks": [Trace()]}
    steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4}
    build(tmp_path, rows=text_pairs(16), with_=given, **steps).train()
    ours = sorted(file for file in files if Path(file).is_relative_to(Path(prefpad.__file__).parent))
    assert 10 < len(ours) <= 28, "\n".join(ours)
