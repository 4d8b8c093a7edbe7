"""KTO's loss, gradients and metrics, against stock TRL's with the same batch size and accumulation."""

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import KTOTrainer

from prefpad import PrefPadCollator, PrefPadKTOTrainer
from prefpad.engine.scorer import Scorer
from prefpad.training import learner
from tests.tiny import text_pairs, tiny_tokenizer, unpaired_rows
from tests.trainers import twins
from tests.trainers.twins import assert_same_gradients, build, lora

OURS = ("tokens/computed", "tokens/padded", "examples")
SETTINGS = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
SETTINGS |= {"desirable_weight": 0.9, "undesirable_weight": 1.2, "learning_rate": 0.0, "max_grad_norm": 0.0}
ROWS = unpaired_rows(14)


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})


def run(folder, *, rows=ROWS, with_=None, **settings):
    """Each step's gradients, and the log of training and of an evaluation."""
    given = {**(with_ or {}), "callbacks": [seen := Gradients()], "eval_dataset": Dataset.from_list(rows[:7])}
    settings = {**SETTINGS, "per_device_eval_batch_size": 2, **settings}
    trainer = build(folder, "kto", rows=rows, with_=given, **settings)
    trainer.train()
    trainer.evaluate()
    skipped = (*OURS, "runtime", "_per_second", "_time")
    return seen.steps, [{k: v for k, v in e.items() if not k.endswith(skipped)} for e in trainer.state.log_history]


def assert_same_run(ours, theirs, *, with_kl=True):
    for mine, stock in zip(ours[0], theirs[0], strict=True):
        assert_same_gradients(mine, stock, 5e-5)
    for mine, stock in zip(ours[1], theirs[1], strict=True):
        assert mine == pytest.approx(stock, rel=5e-5, abs=5e-5)
    assert any(entry.get("kl", 0) > 0.1 for entry in theirs[1]) == with_kl  # TRL sets a negative estimate to 0


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return run(tmp_path_factory.mktemp("stock"), stock=True)


@pytest.mark.parametrize(
    ("loss_type", "precompute", "adapter"),
    [
        ("kto", False, True),
        ("kto", True, True),
        ("apo_zero_unpaired", False, False),
        ("apo_zero_unpaired", True, False),
    ],
)
@pytest.mark.sweep(2)
def test_each_loss_with_each_reference(tmp_path, loss_type, precompute, adapter):
    settings = {"loss_type": loss_type, "precompute_ref_log_probs": precompute}
    both = [
        run(tmp_path, stock=stock, with_={"peft_config": lora()} if adapter else {}, **settings)
        for stock in (False, True)
    ]
    assert_same_run(*both, with_kl=loss_type == "kto")


def test_pairs_are_unpaired_and_shuffled_into_trls_order(tmp_path):
    assert_same_run(*(run(tmp_path, stock=stock, rows=text_pairs(7)) for stock in (False, True)))


@pytest.mark.parametrize(
    "settings",
    [{"packing": False}, {"max_batch_tokens": 45}, {"max_batch_tokens": 45, "precompute_ref_log_probs": True}],
)
def test_padded_or_divided_batches_change_nothing(tmp_path, stock, notices, settings):
    assert_same_run(run(tmp_path, **settings), stock)
    assert "starts over" not in notices()  # as it would if a part had not known the KL term


@pytest.mark.parametrize(("cost", "ahead"), [(0, False), (1000, True)])
def test_kl_rows_on_the_tree_or_ahead_of_it(tmp_path, stock, monkeypatch, mocker, cost, ahead):
    monkeypatch.setattr(learner, "_TRAINING_COST", cost)
    scored = mocker.spy(learner.Learner, "plan")
    assert_same_run(run(tmp_path), stock)
    assert {bool(step.ahead) for step in scored.spy_return_list} == {ahead}


@pytest.mark.parametrize(
    ("prompt", "reply", "passes"),
    [(20, 3, [(4 * 26, False), (4 * 26, True)]), (2, 20, [(88, False)] * 3 + [(88, True)])],
)
def test_a_long_prompt_is_computed_once_and_a_long_kl_reply_gets_no_gradient(
    tmp_path, monkeypatch, prompt, reply, passes
):
    rows = [{"prompt_ids": [10 + n] * prompt, "completion_ids": [50 + n] * reply, "label": n % 2} for n in range(4)]
    trainer = build(
        tmp_path, "kto", rows=rows, max_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=2
    )
    seen, inside = [], Scorer.run_inside

    def spy(scorer, work, *args, **kwargs):
        seen.append((len(work.tree.input_ids), torch.is_grad_enabled()))
        return inside(scorer, work, *args, **kwargs)

    monkeypatch.setattr(Scorer, "run_inside", spy)
    trainer.train()
    assert seen == passes
    last = trainer.state.log_history[0]
    assert [last[key] for key in OURS] == [sum(tokens for tokens, _ in passes) // 2, 8 * (prompt + reply), 4]


def test_a_mixture_of_experts_balances_the_batchs_own_rows_alone(tmp_path):
    both = [run(tmp_path, stock=stock, family="mixtral", router_aux_loss_coef=0.5) for stock in (False, True)]
    assert_same_run(*both)
    assert both[1][1][0]["aux_loss"] > 0


def test_running_out_of_memory_divides_the_batch_and_keeps_the_kl_term(tmp_path, stock, monkeypatch, notices):
    inside = Scorer.run_inside

    def cramped(scorer, work, *args, **kwargs):
        if work.groups[0].origin.source != "a probe" and len(work.samples) > 2:
            raise torch.OutOfMemoryError
        return inside(scorer, work, *args, **kwargs)

    monkeypatch.setattr(Scorer, "run_inside", cramped)
    assert_same_run(run(tmp_path), stock)
    assert "Out of memory" in notices()


class MaskingTheEnd:
    def compute_loss(self, model, inputs, *args, **kwargs):
        for key in ("completion_mask", "KL_completion_mask"):
            inputs[key][:, -2:] = 0
        return super().compute_loss(model, inputs, *args, **kwargs)


class HalvingTheKl:
    def _compute_kl_logps(self, model, batch):
        return super()._compute_kl_logps(model, batch) / 2


@pytest.mark.parametrize("edit", [MaskingTheEnd, HalvingTheKl])
def test_a_subclass_gets_what_it_would_in_trl(tmp_path, monkeypatch, edit):
    for stock, trainer in ((False, PrefPadKTOTrainer), (True, KTOTrainer)):
        config = twins.CLASSES["kto", stock][1]
        monkeypatch.setitem(
            twins.CLASSES, ("kto", stock), (type("Own", (edit, trainer), {"__module__": __name__}), config)
        )
    assert_same_run(*(run(tmp_path, stock=stock) for stock in (False, True)))


def test_our_collator_serves_the_stock_trainer(tmp_path, stock):
    given = {"data_collator": PrefPadCollator(tiny_tokenizer())}
    assert_same_run(run(tmp_path, stock=True, with_=given), stock)


def test_a_kl_reply_that_does_not_fit_is_cut_as_in_trl(tmp_path, notices):
    rows = [
        {"prompt": "Q:" + " a" * (n % 7), "completion": " cat" * (7 - n % 7), "label": n % 3 > 0} for n in range(14)
    ]
    limit = len(tiny_tokenizer()(rows[0]["prompt"] + rows[0]["completion"]).input_ids) + 1
    both = (build(tmp_path, "kto", stock=stock, rows=rows, max_length=limit) for stock in (False, True))
    torch.testing.assert_close(*([dict(batch) for batch in trainer.get_train_dataloader()] for trainer in both))
    stream = {"train_dataset": Dataset.from_list(rows).to_iterable_dataset()}
    batches = list(build(tmp_path, "kto", with_=stream, max_length=limit, max_steps=1).get_train_dataloader())
    assert max(batch["KL_input_ids"].shape[1] for batch in batches) == limit
    assert notices().count("KL replies of the train data are cut") == 2
