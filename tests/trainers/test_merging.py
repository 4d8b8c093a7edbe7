"""A step's micro-batches share passes, and the run is still stock TRL's."""

from collections import Counter

import pytest
import torch
from datasets import Dataset
from peft import PromptTuningConfig
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BitsAndBytesConfig, TrainerCallback

from prefpad import PrefPadError
from prefpad.engine import passes as passes_module
from prefpad.engine import scorer
from prefpad.stack import release
from tests.tiny import text_pairs, tiny_model
from tests.trainers.twins import LOSSES, build, logged, lora, passes_of, whole_run


def adapted():
    return {"peft_config": lora()}


def training_passes(trainer):
    return [seen for seen in trainer.passes if seen.trains]


@pytest.mark.parametrize("loss_type", LOSSES)
@pytest.mark.sweep(5)
def test_every_loss_with_a_short_last_step(tmp_path, loss_type):
    trainer = whole_run(tmp_path, with_=adapted, loss_type=[loss_type], label_smoothing=0.1)
    assert [seen.rows for seen in training_passes(trainer)] == [1, 1]


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        pytest.param(
            "dpo",
            {"ld_alpha": 0.3, "use_weighting": True, "loss_type": ["sigmoid", "sft"]},
            marks=pytest.mark.skipif(release("trl") < (1, 20), reason="an older TRL fails on these settings"),
        ),
        ("dpo", {"precompute_ref_log_probs": True}),
        ("dpo", {"family": "mixtral"}),
        ("dpo", {"include_num_input_tokens_seen": "all", "activation_checkpointing_kwargs": {"use_reentrant": True}}),
        ("reward", {"center_rewards_coefficient": 0.1}),
    ],
    ids=str,
)
def test_other_settings(tmp_path, notices, task, settings):
    assert len(training_passes(whole_run(tmp_path, task, **settings))) == 2
    assert "Micro-batches share passes: a pass takes up to" in notices()


@pytest.mark.parametrize("budget", [45, 120])
def test_a_budget_merges_small_micro_batches_and_divides_large_ones(tmp_path, budget):
    passes = training_passes(whole_run(tmp_path, with_=adapted, ours={"max_batch_tokens": budget}))
    assert max(seen.width for seen in passes) <= budget
    assert (len(passes) > 6) == (budget == 45)
    assert len(passes) != 6


def test_padded_micro_batches_do_not_pad_each_other(tmp_path, notices):
    assert len(training_passes(whole_run(tmp_path, ours={"packing": False}))) == 6
    assert "one at a time, because they are padded" in notices()


def test_prompt_tuning_can_be_split(tmp_path):
    tuning = lambda: {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)}  # noqa: E731
    whole_run(tmp_path, with_=tuning, ours={"max_batch_tokens": 50})


def test_micro_batches_share_their_prefixes(tmp_path):
    rows = [{"prompt_ids": [5] * 10, "chosen_ids": [6 + n], "rejected_ids": [20 + n]} for n in range(4)]
    trainer = build(tmp_path, rows=rows, per_device_train_batch_size=1, gradient_accumulation_steps=4, max_steps=1)
    trainer.train()
    assert (logged(trainer, "tokens/computed")[0], logged(trainer, "tokens/padded")[0]) == (18, 88)


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_evaluation_batches_share_a_pass(tmp_path, task):
    given = lambda: {"eval_dataset": Dataset.from_list(text_pairs(9, seed=1))}  # noqa: E731
    trainer = whole_run(tmp_path, task, with_=given, eval_strategy="epoch", per_device_eval_batch_size=2)
    assert sum(not seen.trains for seen in trainer.passes) == 1


def test_the_precompute_is_planned_too(tmp_path):
    reference = tiny_model(seed=1)
    passes = passes_of(None, reference)
    settings = {"precompute_ref_log_probs": True, "per_device_train_batch_size": 1, "max_batch_tokens": 300}
    build(tmp_path, rows=text_pairs(20), with_={"ref_model": reference}, **settings)
    assert 200 < max(seen.width for seen in passes) <= 300


def test_merging_divides_the_dequantizations(tmp_path):
    tiny_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path / "base")

    def dequantizations(stock):
        given = {"model": str(tmp_path / "base"), "quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6, "max_steps": 1}
        trainer = build(
            tmp_path, stock=stock, with_=given | adapted(), model_init_kwargs={"device_map": "cpu"}, **settings
        )
        with Operations() as seen:
            trainer.train()
        return sum(count for name, count in seen.counts.items() if "4bit" in name)

    assert 0 < 8 * dequantizations(stock=False) <= dequantizations(stock=True)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def test_a_passs_indices_go_to_the_device_in_one_copy(tmp_path, mocker):
    trainer = build(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=1)
    upload = mocker.spy(scorer, "upload")
    trainer.train()
    assert upload.call_count == 1  # for the policy and the reference together
    with Operations() as seen:
        sent = passes_module.upload(torch.device("meta"), *upload.call_args.args[1:])
    assert seen.counts["_to_copy"] == 1
    assert [(t.shape, t.dtype) for t in sent] == [(t.shape, t.dtype) for t in upload.spy_return]


@pytest.mark.slow
@pytest.mark.extended
def test_compiled_layers_stay_packed_and_new_trees_compile_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")  # the config sets it, for the rest of the process
    torch._dynamo.reset()
    counters.clear()
    graphs = []

    class Count(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            graphs.append(counters["stats"]["unique_graphs"])

    settings = {"rows": text_pairs(40), "gradient_accumulation_steps": 4}
    with_ = lambda: {**adapted(), "callbacks": [Count()]}  # noqa: E731
    trainer = whole_run(tmp_path, with_=with_, ours={"torch_compile_backend": "aot_eager"}, **settings)
    assert len({seen.width for seen in training_passes(trainer) if seen.rows == 1}) >= 4
    assert graphs[:5] == [0] * 5
    assert graphs[5:] == [graphs[5]] * 5
    assert graphs[5] > 0


def test_under_a_gradient_scaler_a_bad_step_is_skipped_and_a_run_of_them_stops(tmp_path, tokenizer, notices):
    def trainer_with(rows, **settings):
        settings |= {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential", "num_train_epochs": 1}
        trainer = build(tmp_path, rows=rows, with_=adapted(), **settings)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0)  # as fp16 on a GPU has
        trainer.model.get_input_embeddings().weight.data[tokenizer.convert_tokens_to_ids("<|tool|>")] = torch.nan
        return trainer

    bad = {"prompt_ids": [9, tokenizer.convert_tokens_to_ids("<|tool|>")], "chosen_ids": [7], "rejected_ids": [8]}
    good = {**bad, "prompt_ids": [9]}
    trainer = trainer_with([good, bad, good])
    trainer.train()
    assert logged(trainer, "steps/skipped")[-1] == 1
    assert "The loss is nan at step 2, on dataset, row 1. The gradient scaler skips this step." in notices()
    assert all(weight.isfinite().all() for weight in trainer.model.parameters() if weight.requires_grad)
    with pytest.raises(PrefPadError, match=r"at step 11, on dataset, row 10\. That is 10 steps in a row"):
        trainer_with([good, *[bad] * 12]).train()
