"""What scripts that were written for TRL do around a trainer."""

import copy
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from datasets import Dataset
from peft import LoraConfig
from transformers import modeling_utils
from trl import RewardTrainer

from prefpad import PrefPadCollator, PrefPadError
from tests.tiny import text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import assert_same_step, build, logged, lora, one_step

SAVING = {"rows": text_pairs(12), "per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 2}


@pytest.mark.parametrize("streaming", [False, True])
def test_the_reward_trainers_dataset_holds_whole_sequences(tmp_path, streaming):
    data, stock = Dataset.from_list(text_pairs(6)), build(tmp_path, "reward", stock=True)
    ours = build(
        tmp_path, "reward", with_={"train_dataset": data.to_iterable_dataset() if streaming else data}, max_steps=1
    )
    for side in ("chosen_ids", "rejected_ids"):
        assert [list(row[side]) for row in ours.train_dataset] == list(stock.train_dataset[side])
    if not streaming:
        again = build(tmp_path, "reward", stock=True, with_={"train_dataset": ours.train_dataset})
        assert_same_step(one_step(again), one_step(stock))


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_the_datas_own_columns_stay_with_their_pairs(tmp_path, task):
    rows = [{"prompt": "Q", "chosen": " a", "rejected": " a"}, *text_pairs(10)]
    data = Dataset.from_list([{**row, "topic": n} for n, row in enumerate(rows)]).select(range(10, -1, -1))
    trainer = build(tmp_path, task, with_={"train_dataset": data}, validation_pairs=2, max_steps=1)
    for row in (*trainer.train_dataset, *trainer.eval_dataset):
        assert (row["prompt"], row["origin_number"]) == (rows[row["topic"]]["prompt"], 10 - row["topic"])
    trainer.train_dataset = trainer.train_dataset.filter(lambda row: row["prompt"] != rows[1]["prompt"])
    trainer.train()
    assert logged(trainer, "pairs")[0] == 6


@pytest.mark.parametrize("targets", [["score"], ["q_proj", "score"]])
def test_an_adapter_on_the_reward_head_trains_as_in_trl(tmp_path, targets):
    def step(stock):
        config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return one_step(build(tmp_path, "reward", stock=stock, with_={"peft_config": config}))

    assert_same_step(step(stock=False), step(stock=True))


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_the_callers_adapter_config_is_left_alone(tmp_path, task):
    config = lora()
    before = copy.deepcopy(config)
    build(tmp_path, task, with_={"peft_config": config})
    assert config == before


@pytest.mark.parametrize("from_config", [False, True])
def test_the_collator_follows_a_tokenizer_that_the_stock_reward_trainer_extends(tmp_path, from_config):
    source = tiny_tokenizer(chat_template="{% for m in messages %}<|new|>{{ m.content }}<|end|>{% endfor %}")
    source.add_special_tokens({"eos_token": "<|end|>", "extra_special_tokens": ["<|new|>"]})
    source.save_pretrained(tmp_path / "source")
    chat = [
        {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
        for row in text_pairs(6)
    ]

    def step(ours):
        tokenizer, model, args = (
            tiny_tokenizer(),
            tiny_model(task="reward"),
            build(tmp_path, "reward").args,
        )
        collator = PrefPadCollator.from_config(tokenizer, args, model) if from_config else PrefPadCollator(tokenizer)
        given = {"model": model, "processing_class": tokenizer, "data_collator": collator if ours else None}
        trainer = build(
            tmp_path, "reward", stock=True, rows=chat, with_=given, chat_template_path=str(tmp_path / "source")
        )
        assert type(trainer) is RewardTrainer
        return one_step(trainer)

    assert_same_step(step(ours=True), step(ours=False))


def test_saving_removes_only_an_earlier_saves_weights(tmp_path):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    others = ["model.safetensors.bak", "model_best.safetensors", "model-ema.safetensors"]
    for name in stale + others:
        (tmp_path / name).write_text("x")
    build(tmp_path).save_model()
    assert sorted(path.name for path in tmp_path.glob("model*")) == sorted([*others, "model.safetensors"])


def test_a_full_disk_during_a_checkpoint_is_explained(tmp_path, mocker):
    def to_a_full_disk(tensors, filename, **options):  # stands in for the disk, with safetensors' own error
        safetensors.torch.save_file(tensors, tmp_path / "absent/model.safetensors", **options)

    mocker.patch.object(modeling_utils, "safe_save_file", to_a_full_disk)
    with pytest.raises(PrefPadError, match=r"Cannot write .*checkpoint-2.*Free some space"):
        build(tmp_path, **SAVING).train()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": text_pairs(12, seed=1)}, "the data's fingerprint is"),
        ({"per_device_train_batch_size": 3}, "the pairs in a step is 2 there and 3 here"),
        ({"seed": 1}, "the seed is 42 there and 1 here"),
        ({"max_steps": 3}, "it is at step 4, and this run ends at 3"),
        ({"max_steps": 4, "beta": 0.5}, "`beta` is 0.1 there and 0.5 here"),
    ],
)
@pytest.mark.sweep(2)
def test_another_runs_checkpoint_is_refused_with_what_differs(tmp_path, change, message):
    build(tmp_path, **SAVING, max_steps=4).train()
    with pytest.raises(PrefPadError, match=message):
        build(tmp_path, **{**SAVING, "max_steps": 6, **change}).train(True)


def test_a_folder_with_the_checkpoints_of_two_runs_is_refused(tmp_path):
    build(tmp_path, **SAVING, max_steps=4).train()
    build(tmp_path, **SAVING, max_steps=2).train()
    (tmp_path / "_earlier-1/checkpoint-4").rename(tmp_path / "checkpoint-4")  # as earlier releases left it
    with pytest.raises(PrefPadError, match="checkpoint-2 was written last, but checkpoint-4 is further on"):
        build(tmp_path, **SAVING, max_steps=6).train(True)
    assert build(tmp_path, **SAVING, max_steps=3).train(str(tmp_path / "checkpoint-2")).global_step == 3


def test_a_run_resumes_with_its_step_divided_otherwise_or_on_other_data_if_asked(tmp_path, notices):
    build(tmp_path, **SAVING, max_steps=2).train()
    halves = {**SAVING, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    assert build(tmp_path, **halves, max_steps=4).train(True).global_step == 4
    other = {**SAVING, "rows": text_pairs(8), "ignore_data_skip": True}
    assert build(tmp_path, **other, max_steps=5).train(True).global_step == 5
    assert "was trained otherwise: the number of pairs is 12 there and 8 here" in notices()


def test_a_checkpoint_with_no_record_resumes_unless_its_steps_were_of_another_size(tmp_path):
    whole = build(tmp_path, stock=True, **SAVING, max_steps=6)
    whole.train()
    shutil.rmtree(tmp_path / "checkpoint-6")
    with pytest.raises(PrefPadError, match="an epoch has about 6 steps there and 3 here"):
        build(tmp_path, **{**SAVING, "per_device_train_batch_size": 4}, max_steps=6).train(True)
    resumed = build(tmp_path, **SAVING, max_steps=6)
    resumed.train(True)
    assert logged(resumed) == pytest.approx(logged(whole), rel=1e-3)
    assert json.loads((tmp_path / "checkpoint-6/prefpad_run.json").read_text())["version"] == 3
    assert build(tmp_path, **SAVING, max_steps=7).train(True).global_step == 7


@pytest.mark.parametrize(("pairs", "held"), [(2, 1), (30, 6), (64, 12)])
def test_a_short_stream_holds_out_a_fifth(tmp_path, pairs, held):
    data = Dataset.from_list(text_pairs(pairs)).to_iterable_dataset()
    trainer = build(tmp_path, with_={"train_dataset": data}, validation_pairs=64, max_steps=1)
    assert [len(list(part)) for part in (trainer.eval_dataset, trainer.train_dataset)] == [held, pairs - held]
    assert trainer.train().global_step == 1


@pytest.mark.parametrize(("pairs", "size"), [(7, 4), (6, 4)])
@pytest.mark.parametrize("squeezed", [False, True])
def test_compute_metrics_gets_every_reward_of_a_short_last_batch(tmp_path, pairs, size, squeezed):
    def evaluate(rows, stock=False):
        seen, given = [], {"preprocess_logits_for_metrics": (lambda logits, _: logits[:, 0]) if squeezed else None}
        given["compute_metrics"] = lambda found: seen.append(found.predictions) or {}
        trainer = build(tmp_path, "reward", stock=stock, with_=given, per_device_eval_batch_size=min(size, len(rows)))
        return trainer.evaluate(Dataset.from_list(rows))["eval_loss"], seen[0]

    rows = text_pairs(pairs)
    (loss, rewards), batches = evaluate(rows), [evaluate(part, stock=True)[1] for part in (rows[:size], rows[size:])]
    np.testing.assert_allclose(rewards, np.concatenate(batches), rtol=1e-4, atol=1e-5)
    assert loss == pytest.approx(evaluate(rows, stock=True)[0], rel=1e-5)


@pytest.mark.parametrize(("task", "key"), [("dpo", "rewards/margins"), ("reward", "margin")])
def test_each_evaluation_set_has_metrics_of_its_own(tmp_path, task, key):
    sets = {name: Dataset.from_list(text_pairs(4, seed=seed)) for seed, name in enumerate("ab")}
    found = build(tmp_path, task, with_={"eval_dataset": sets}).evaluate()
    for name, data in sets.items():
        expected = build(tmp_path, task, stock=True).evaluate(data)[f"eval_{key}"]
        assert found[f"eval_{name}_{key}"] == pytest.approx(expected, rel=1e-5)


def test_padding_free_is_answered_truly(tmp_path, caplog, notices):
    assert build(tmp_path, padding_free=True).args.padding_free
    assert "`padding_free` is not needed" in notices()
    assert "Falling back" not in caplog.text


@pytest.mark.parametrize("setting", [{"loss_type": ["sigmoid", "sigmiod"]}, {"f_divergence_type": "kl"}], ids=str)
def test_an_unknown_name_is_refused_before_anything_is_read(tmp_path, setting):
    with pytest.raises(PrefPadError, match=f"Unknown .*{next(iter(setting))}.*Choose from"):
        build(tmp_path, with_={"model": "./absent", "train_dataset": "absent.jsonl"}, **setting)
