"""Splitting a batch, running out of memory, and the order of pairs."""

import pytest
import torch
from datasets import Dataset

from prefpad import PrefPadDPOConfig, PrefPadError
from prefpad.engine.memory import free as memory
from tests.tiny import text_pairs
from tests.trainers.twins import assert_same_step, build, logged, lora, one_step, parts_of, peak_memory, plan_of

GROUPED = [{**row, "prompt": f"Q{index % 4}:" + " the cat sat" * 9} for index, row in enumerate(text_pairs(12))]


def tokens_seen(trainer):
    """The size of each input to the policy's embedding from now on. For T5, to its decoder's."""
    sizes, model = [], trainer.model.decoder if trainer.model.config.is_encoder_decoder else trainer.model
    model.get_input_embeddings().register_forward_hook(lambda module, args, out: sizes.append(args[0].numel()))
    return sizes


def limit_memory(trainer, tokens, *, spare=0):
    """Stand in for a full GPU: a backward pass fails halfway on more than `tokens`, after `spare` such passes."""
    left = [spare]

    def fail(grad):
        if grad.shape[:2].numel() > tokens:
            left[0] -= 1
            if left[0] < 0:
                raise torch.OutOfMemoryError("CUDA out of memory")

    layer = trainer.model.model.layers[0]
    layer.register_forward_hook(
        lambda module, args, out: out.register_hook(fail) and None if out.requires_grad else None
    )


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("dpo", {}),
        ("dpo", {"packing": False}),
        ("dpo", {"loss_type": ["sft", "discopop"], "precompute_ref_log_probs": True}),
        ("dpo", {"use_weighting": True}),
        ("dpo", {"family": "t5"}),
        ("reward", {"center_rewards_coefficient": 0.1}),
    ],
    ids=str,
)
@pytest.mark.sweep(2)
def test_several_passes_give_the_loss_gradients_and_metrics_of_one(tmp_path, task, settings):
    split = build(tmp_path, task, max_batch_tokens=60, **settings)
    sizes = tokens_seen(split)
    assert_same_step(one_step(split), one_step(build(tmp_path, task, **settings)))
    assert len(sizes) > 1
    assert max(sizes) <= 60


def test_evaluation_is_split_too(tmp_path):
    data = {"eval_dataset": Dataset.from_list(text_pairs(8, seed=1))}
    whole, split = (build(tmp_path, with_=data, max_batch_tokens=budget) for budget in (None, 60))
    sizes, expected = tokens_seen(split), whole.evaluate()
    found = split.evaluate()
    assert max(sizes) <= 60
    for key in ("eval_loss", "eval_entropy", "eval_rewards/margins"):
        assert found[key] == pytest.approx(expected[key], rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": ["aot"]},
        {"loss_type": ["sigmoid", "aot_unpaired"]},
        {"loss_type": ["sft"], "use_weighting": True},
        {"family": "mixtral"},
    ],
)
def test_a_loss_that_couples_pairs_cannot_be_split(tmp_path, settings):
    with pytest.raises(PrefPadError, match="`max_batch_tokens` cannot split a batch"):
        build(tmp_path, max_batch_tokens=60, **settings)


def test_out_of_memory_splits_the_batch_and_counts_no_gradient_twice(tmp_path, notices):
    settings = {"rows": text_pairs(24), "gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.1}
    roomy, tight = build(tmp_path, num_train_epochs=1, **settings), build(tmp_path, num_train_epochs=1, **settings)
    limit_memory(tight, 60, spare=1)  # so that the failure comes when a gradient has been accumulated already
    roomy.train()
    tight.train()
    assert "Out of memory" in notices()
    for key in ("loss", "grad_norm", "entropy", "num_tokens", "pairs"):
        assert logged(tight, key) == pytest.approx(logged(roomy, key), rel=1e-4)
    torch.testing.assert_close(tight.model.state_dict(), roomy.model.state_dict())


def test_a_single_pair_that_does_not_fit_is_named(tmp_path):
    trainer = build(tmp_path)
    limit_memory(trainer, 3)
    with pytest.raises(PrefPadError, match=r"dataset, row \d: out of memory on this one pair"):
        trainer.train()


def test_an_automatic_budget_fits_the_free_memory(tmp_path, mocker):
    free = 6_000_000
    mocker.patch.object(memory, "free_memory", return_value=free)
    settings = {"rows": text_pairs(200), "per_device_train_batch_size": 200, "activation_checkpointing": False}
    trainer = build(tmp_path, max_batch_tokens="auto", max_length=64, **settings)
    assert_same_step(one_step(trainer), one_step(build(tmp_path, max_length=64, **settings)))
    batch = next(iter(trainer.get_train_dataloader()))
    assert plan_of(trainer).split < parts_of(trainer).steps.totals["tokens/computed"]
    assert free / 4 < peak_memory(lambda: one_step(trainer, batch)) < free


def test_pad_to_multiple_of_rounds_the_packed_row(tmp_path):
    trainer = build(tmp_path, pad_to_multiple_of=64)
    sizes = tokens_seen(trainer)
    one_step(trainer)
    assert [size % 64 for size in sizes] == [0]


def test_grouping_by_prompt_is_offered_and_saves_tokens(tmp_path, notices):
    shuffled = build(tmp_path, rows=GROUPED, per_device_train_batch_size=3, num_train_epochs=1)
    assert "`group_by_prompt=True` would save about" in notices()
    grouped = build(tmp_path, rows=GROUPED, per_device_train_batch_size=3, num_train_epochs=1, group_by_prompt=True)
    rows = [[origin.number for origin in batch.origins] for batch in grouped.get_train_dataloader()]
    assert sorted(map(sorted, rows)) == [[0, 4, 8], [1, 5, 9], [2, 6, 10], [3, 7, 11]]
    shuffled.train()
    grouped.train()
    assert logged(grouped, "tokens/computed")[-1] < 0.8 * logged(shuffled, "tokens/computed")[-1]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_resumed_run_goes_on_as_the_whole_one_did(tmp_path, grouped):
    settings = {"rows": GROUPED, "per_device_train_batch_size": 3, "group_by_prompt": grouped, "num_train_epochs": 3}
    whole = build(tmp_path, with_={"peft_config": lora()}, save_strategy="steps", save_steps=5, **settings)
    whole.train()
    resumed = build(tmp_path, with_={"peft_config": lora()}, **settings)
    resumed.train(str(tmp_path / "checkpoint-5"))
    assert logged(resumed, "pairs")[-1] == 21
    assert logged(resumed) == pytest.approx(logged(whole), rel=1e-5)


@pytest.mark.parametrize("strategy", ["group_by_length", "sequential", "batch_rebalance"])
def test_every_sampling_strategy_gives_each_pair_once(tmp_path, strategy):
    trainer = build(tmp_path, rows=text_pairs(11), train_sampling_strategy=strategy, per_device_train_batch_size=4)
    rows = [origin.number for batch in trainer.get_train_dataloader() for origin in batch.origins]
    assert sorted(rows) == list(range(11))


def test_batches_are_planned_in_loader_workers(tmp_path):
    assert_same_step(one_step(build(tmp_path, dataloader_num_workers=2)), one_step(build(tmp_path)))


@pytest.mark.parametrize("setting", [{"max_batch_tokens": "lots"}, {"overlong": "clip"}, {"max_prompt_length": 2000}])
def test_a_bad_setting_is_refused_by_the_config(tmp_path, setting):
    with pytest.raises(PrefPadError, match=next(iter(setting))):
        PrefPadDPOConfig(str(tmp_path), **setting)
