"""Checkpoints of each release go on as that release's unbroken run did. Never write the files in `checkpoints` again.

Each is step 1 of 3, on questions that those releases trained on without the chat template. `expected.json` has the
unbroken run's losses and its last logit. Pickles and tokenizer files were left out: plain SGD has no state.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import AutoTokenizer

from prefpad import PrefPadError
from prefpad.collate.sampler import hold_out
from tests.trainers.twins import build, logged

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "checkpoints/expected.json").read_text())
SETTINGS = {
    "per_device_train_batch_size": 2,
    "learning_rate": 0.05,
    "optim": "sgd",
    "lr_scheduler_type": "constant",
    "max_steps": 3,
    "validation_pairs": 1,
}


@pytest.fixture(autouse=True)
def beside_the_base(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "checkpoints", tmp_path / "checkpoints"))
    shutil.copytree(HERE / "v1/tokenizer", "base", dirs_exist_ok=True)


def trainer_for(name, **settings):
    method = name.partition("-")[2]
    given = {
        "model": "base",
        "train_dataset": "questions.jsonl",
        "processing_class": AutoTokenizer.from_pretrained("base"),
    }
    if method != "dpo":
        kind = "SEQ_CLS" if method == "reward" else "CAUSAL_LM"
        given["peft_config"] = LoraConfig(r=2, target_modules=["dense"], init_lora_weights=False, task_type=kind)
    if method == "simpo":
        settings["loss_type"] = ["simpo"]
    return build("out", "reward" if method == "reward" else "dpo", with_=given, **SETTINGS, **settings)


def assert_ends_as_the_unbroken_run(trainer, name):
    assert logged(trainer) == pytest.approx(EXPECTED[name]["losses"], abs=1e-6)
    logits = trainer.model.eval()(input_ids=torch.tensor([[5, 270, 41, 280, 2]])).logits
    assert logits.flatten()[-1].item() == pytest.approx(EXPECTED[name]["logit"], abs=1e-6)


@pytest.mark.parametrize("name", EXPECTED)
def test_it_resumes_with_the_weights_and_the_encoding_that_it_had(name):
    trainer = trainer_for(name)
    trainer.train(name)
    assert_ends_as_the_unbroken_run(trainer, name)


def test_the_checkpoints_of_a_resumed_run_keep_that_encoding():
    trainer_for("e6f2035-dpo", save_strategy="steps", save_steps=1).train("e6f2035-dpo")
    again = trainer_for("e6f2035-dpo")
    again.train("out/checkpoint-2")
    assert_ends_as_the_unbroken_run(again, "e6f2035-dpo")


def test_precomputed_log_probs_follow_the_encoding():
    trainer = trainer_for("e6f2035-dpo", precompute_ref_log_probs=True)
    trainer.train("e6f2035-dpo")
    assert_ends_as_the_unbroken_run(trainer, "e6f2035-dpo")


def test_data_that_a_script_has_changed_needs_the_checkpoint_in_the_config():
    def changed(**settings):
        trainer = trainer_for("e6f2035-dpo", **settings)
        trainer.train_dataset = trainer.train_dataset.add_column("mine", range(6))
        return trainer

    with pytest.raises(PrefPadError, match="Set `resume_from_checkpoint` in the config too"):
        changed().train("e6f2035-dpo")
    trainer = changed(resume_from_checkpoint="e6f2035-dpo")
    trainer.train("e6f2035-dpo")
    assert_ends_as_the_unbroken_run(trainer, "e6f2035-dpo")


def test_a_config_that_asks_for_another_encoding_is_refused():
    with pytest.raises(PrefPadError, match="`as_chat` is False there and True here"):
        trainer_for("e6f2035-dpo", as_chat=True).train("e6f2035-dpo")


@pytest.mark.parametrize("name", ["e6f2035-dpo", "e6f2035-reward"])
def test_it_is_scored(prefpad, name):
    shutil.copytree(HERE / "v1/tokenizer", name, dirs_exist_ok=True)
    status, _, err = prefpad("score", "questions.jsonl", "--model", name)
    assert status == 0, err


def test_the_held_out_rows_depend_on_no_seed_unless_an_earlier_release_drew_them_by_one():
    def held_out(trainer):
        return list(trainer.eval_dataset["origin_number"])

    def trainer(**settings):
        return trainer_for("e6f2035-dpo", save_strategy="steps", save_steps=1, **settings)

    usual = held_out(trainer())
    assert held_out(trainer(seed=3)) == held_out(trainer(data_seed=5)) == usual
    earlier = trainer(seed=3)
    lines = np.array([*earlier.train_dataset["origin_number"], *usual])
    keys = np.array([*earlier.train_dataset["prompt_key"], *earlier.eval_dataset["prompt_key"]])[lines.argsort()]
    by_own_seed = np.sort(lines)[hold_out(keys, 1, seed=3)].tolist()
    assert by_own_seed != usual

    path = Path("e6f2035-dpo/prefpad_run.json")  # as that release would have written it for this seed
    record = json.loads(path.read_text())
    record["order"] |= {"the seed": 3, "the data's fingerprint": None}
    path.write_text(json.dumps(record))
    earlier.train("e6f2035-dpo")
    again = trainer(seed=3)
    again.train("out/checkpoint-2")
    assert held_out(earlier) == held_out(again) == by_own_seed
