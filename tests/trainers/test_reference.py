"""Precomputed reference log-probs are keyed by what changes them, and by nothing else."""

import math

import pytest
import torch
from datasets import Dataset

from prefpad import PrefPadCollator, PrefPadDPOTrainer, PrefPadError
from tests.tiny import logp_alone, text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import build, lora, one_step


@pytest.fixture
def precomputes(tmp_path, mocker):
    """Call it with a trainer's settings; it says whether the reference had to be run."""
    spy = mocker.spy(PrefPadDPOTrainer, "compute_ref_log_probs")

    def run(with_=None, **settings):
        spy.reset_mock()
        given = {"ref_model": None, **(with_ or {})}
        run.trainer = build(tmp_path, with_=given, precompute_ref_log_probs=True, **settings)
        return spy.called

    return run


def test_the_values_are_those_of_each_reply_alone(precomputes):
    precomputes(per_device_train_batch_size=4)
    for row in precomputes.trainer.train_dataset:
        for side in ("chosen", "rejected"):
            expected = logp_alone(tiny_model(), row["prompt_ids"], row[f"{side}_ids"]).item()
            assert row[f"ref_{side}_logps"] == pytest.approx(expected, rel=1e-5)


def test_settings_that_do_not_change_them_reuse_the_cache(precomputes):
    assert precomputes()
    assert not precomputes(learning_rate=0.5, beta=0.7, seed=9, per_device_train_batch_size=2, max_length=900)
    assert not precomputes({"peft_config": lora(r=2)})
    assert not precomputes({"peft_config": lora(r=8, target_modules=["q_proj"])}, packing=False)
    assert not precomputes({"model": tiny_model(seed=5), "ref_model": tiny_model()})


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"max_length": 16},
        lambda: {"ld_alpha": 0.5},
        lambda: {"bf16": True},
        lambda: {"rows": text_pairs(6, seed=1)},
        lambda: {"with_": {"model": tiny_model(seed=5)}},
        lambda: {"with_": {"model": tiny_model(rms_norm_eps=0.1)}},
    ],
)
@pytest.mark.sweep(2)
def test_what_changes_them_recomputes_them(precomputes, change):
    precomputes()
    assert precomputes(**change())
    assert one_step(precomputes.trainer)[0] == pytest.approx(math.log(2), abs=0.02)


def test_a_collator_that_cuts_differently_recomputes_them(precomputes):
    for max_length, expected in ((64, True), (16, True), (16, False)):
        assert precomputes({"data_collator": PrefPadCollator(tiny_tokenizer(), max_length=max_length)}) == expected
        assert one_step(precomputes.trainer)[0] == pytest.approx(math.log(2), abs=1e-5)


def test_a_damaged_cache_is_computed_again(precomputes, private_cache, notices):
    precomputes()
    (data,) = private_cache.glob("reference/*/*.arrow")
    data.write_bytes(data.read_bytes()[:-20] + bytes(20))
    assert precomputes()
    assert "is damaged" in notices()


def test_values_that_come_with_the_data_are_used_unless_a_pair_was_cut(precomputes, notices):
    rows = [{**row, "ref_chosen_logps": -1.0, "ref_rejected_logps": -2.0} for row in text_pairs(6)]
    assert not precomputes(rows=rows)
    assert "own reference log-probs are used" in notices()
    assert precomputes(rows=rows, max_length=16)


def test_data_given_to_evaluate_gets_them_too(precomputes):
    precomputes({"peft_config": lora(init_lora_weights=True)})
    metrics = precomputes.trainer.evaluate({"a": Dataset.from_list(text_pairs(3, seed=2))})
    assert metrics["eval_a_loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_a_reference_that_gives_no_number_is_not_cached(precomputes, private_cache):
    broken = tiny_model()
    with torch.no_grad():
        broken.model.embed_tokens.weight[tiny_tokenizer()("Q")["input_ids"]] = torch.nan
    with pytest.raises(PrefPadError, match="dataset, row 0: the reference log-prob is not finite"):
        precomputes({"ref_model": broken}, self_check=False)
    assert not list(private_cache.glob("reference/*/*"))
