"""A live reference scores each pair once, for as long as its weights stay."""

import copy
import math

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback

from prefpad.engine import reference
from tests.tiny import text_pairs, tiny_model, tiny_tokenizer
from tests.trainers.twins import assert_same_step, build, logged, lora, one_step, parts_of, passes_of, whole_run

EVALUATED = {"eval_strategy": "epoch", "num_train_epochs": 3}


def with_evaluation(**more):
    return lambda: {"eval_dataset": Dataset.from_list(text_pairs(5, seed=1)), **{k: make() for k, make in more.items()}}


def test_later_epochs_and_evaluations_reuse_the_scores(tmp_path):
    trainer = whole_run(tmp_path, with_=with_evaluation(peft_config=lora), **EVALUATED, ld_alpha=0.5)
    first_epoch, later_epoch = [False, True] * 2 + [False] * 2, [True] * 2 + [False]
    assert [seen.trains for seen in trainer.passes] == first_epoch + 2 * later_epoch


def test_only_the_new_pairs_of_a_batch_are_scored(tmp_path):
    rows, trainer = text_pairs(6), build(tmp_path)
    trainer.evaluate(Dataset.from_list(rows[:5]))
    passes = passes_of(trainer, trainer.ref_model)
    found, expected = (t.evaluate(Dataset.from_list(rows)) for t in (trainer, build(tmp_path, stock=True)))
    assert found["eval_rewards/margins"] == pytest.approx(expected["eval_rewards/margins"], abs=1e-5)
    assert [seen.width <= trainer.train_dataset[5]["tokens"] for seen in passes] == [True]


class Average(TrainerCallback):
    """Writes through `.data`, which PyTorch does not count."""

    def __init__(self):
        self.reference = tiny_model(seed=1)

    def on_epoch_end(self, *args, **kwargs):
        self.reference.model.layers[1].mlp.up_proj.weight.data.mul_(0.9)


def averaged():
    return {"ref_model": (callback := Average()).reference, "callbacks": [callback], **with_evaluation()()}


@pytest.mark.parametrize(
    ("with_", "settings"),
    [
        (with_evaluation(), {"sync_ref_model": True, "ref_model_sync_steps": 3}),
        (with_evaluation(peft_config=lambda: lora(bias="all")), {"family": "gpt2"}),
        (averaged, {}),
    ],
    ids=["synced", "trained biases", "a callback"],
)
@pytest.mark.sweep(2)
def test_a_reference_that_changes_is_scored_anew(tmp_path, notices, with_, settings):
    whole_run(tmp_path, with_=with_, **EVALUATED, **settings)
    assert notices().count("The reference's weights have changed") == 1


@pytest.mark.parametrize("change", ["loaded", "one value", "replaced"])
def test_a_reference_that_was_given_other_weights_is_scored_anew(tmp_path, change):
    trainer, other = build(tmp_path, with_=with_evaluation()()), tiny_model(seed=1)
    before = trainer.evaluate()["eval_loss"]
    with torch.no_grad():
        other.model.layers[0].mlp.down_proj.weight[0, 1] += 3
        if change == "loaded":
            trainer.ref_model.load_state_dict(other.state_dict())
        elif change == "one value":
            trainer.ref_model.model.layers[0].mlp.down_proj.weight[0, 1] += 3
        else:
            trainer.ref_model = copy.deepcopy(other)
    expected = build(tmp_path, stock=True, with_={**with_evaluation()(), "ref_model": other}).evaluate()["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5) != before


def test_scores_under_dropout_are_not_kept(tmp_path):
    trainer = build(tmp_path, family="gpt2", with_={"peft_config": lora()}, disable_dropout=False, num_train_epochs=2)
    passes = passes_of(trainer)
    trainer.train()
    assert [seen.trains for seen in passes] == [False, True] * 2


def test_a_full_store_keeps_what_it_has_and_says_so(tmp_path, monkeypatch, notices):
    monkeypatch.setattr(reference, "_MOST_BYTES", 1500)
    whole_run(tmp_path, num_train_epochs=2)
    assert notices().count("further ones are not kept") == 1


@pytest.mark.parametrize("first", ["prefpad", "trl"])
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.sweep(2)
def test_a_snapshot_of_a_trained_model_runs_on_its_own_weights(tmp_path, first, bf16):
    trainer = build(tmp_path, stock=first == "trl", max_steps=1, learning_rate=0.02, bf16=bf16)
    trainer.train()
    snapshot, plain = copy.deepcopy(trainer.model), tiny_model()
    plain.load_state_dict(snapshot.state_dict())
    trainer.train()
    live = tiny_model()
    live.load_state_dict(trainer.model.state_dict())
    if first == "prefpad":
        ids = torch.tensor([[5, 6, 7]])
        torch.testing.assert_close(snapshot(ids).logits, plain(ids).logits, rtol=0, atol=0.2 if bf16 else 1e-5)
    trainer.accelerator.state._reset_state(reset_partial_state=True)  # it remembers the precision
    ours = build(tmp_path, with_={"model": trainer.model, "ref_model": snapshot})
    assert parts_of(ours).engines.packed
    assert_same_step(one_step(ours), one_step(build(tmp_path, stock=True, with_={"model": live, "ref_model": plain})))


def test_a_second_trainer_on_one_t5_has_a_reference_of_its_own(tmp_path):
    given = {"model": tiny_model("t5"), "processing_class": tiny_tokenizer("$A </s>", bos_token=None)}
    build(tmp_path, with_=given)
    trainer = build(tmp_path, with_=given, max_steps=3)
    trainer.train()
    assert logged(trainer)[0] == pytest.approx(math.log(2))
    assert logged(trainer)[-1] < 0.65


@pytest.mark.parametrize("change", ["loaded", "trained biases"])
def test_precomputed_values_are_stored_under_the_weights_that_made_them(tmp_path, change):
    def trainer():
        adapter = lora(init_lora_weights=True, bias="all") if change == "trained biases" else None
        given = {"model": tiny_model("gpt2"), "peft_config": adapter}
        return build(tmp_path, with_=given, precompute_ref_log_probs=True, max_steps=2, learning_rate=0.05)

    first, new = trainer(), Dataset.from_list(text_pairs(4, seed=3))
    if change == "loaded":
        first.model.load_state_dict(tiny_model("gpt2", seed=7).state_dict())
    else:
        first.train()
    first.evaluate(new)
    assert trainer().evaluate(new)["eval_loss"] == pytest.approx(math.log(2), abs=1e-5)
