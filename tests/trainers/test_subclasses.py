"""The ways in which people extend TRL's trainers, each against the same subclass of the stock trainer."""

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import TrainerCallback
from trl.trainer.dpo_trainer import DataCollatorForPreference

from tests.tiny import text_pairs
from tests.trainers.twins import build, logged, lora, whole_run


def overriding(**methods):
    """Each method is given the stock one that it replaces, and then its own arguments."""

    def subclass(base):
        def bound(name, method):
            return lambda self, *args, **kwargs: method(getattr(super(kind, self), name), self, *args, **kwargs)

        kind = type("Mine", (base,), {"__module__": __name__, **{n: bound(n, m) for n, m in methods.items()}})
        return kind

    return subclass


def last_tokens_only(inputs, in_place):
    mask = inputs["completion_mask"]
    keep = mask.flip(1).cumsum(1).flip(1) <= 2
    return mask.mul_(keep) if in_place else mask * keep


def edits_the_mask(stock, self, model, inputs, return_outputs=False, num_items_in_batch=None):
    inputs["completion_mask"] = last_tokens_only(inputs, in_place=False)
    return stock(model, inputs, return_outputs, num_items_in_batch)


def edits_in_place(stock, self, model, inputs, *args, **kwargs):
    inputs["input_ids"][:, 1] = 9
    if "completion_mask" in inputs:
        last_tokens_only(inputs, in_place=True)
    return stock(model, inputs, *args, **kwargs)


def swaps_the_sides(stock, self, inputs):
    return {key: value.roll(len(value) // 2, 0) for key, value in stock(inputs).items()}


def edits_the_samples(stock, self, *args):
    batches, items = stock(*args)
    return [*batches[:-1], swaps_the_sides(dict, self, batches[-1])], items


def fused_call(model, inputs, rows=slice(None)):
    ids, mask = inputs["input_ids"][rows], inputs["attention_mask"][rows]
    labels = ids.masked_fill(inputs["completion_mask"][rows] == 0, -100)
    return model(input_ids=ids, attention_mask=mask, labels=labels, fused_lm_head=True)


def coupled_loss_of_its_own(stock, self, model, inputs, *args, **kwargs):
    outputs = fused_call(model, inputs)
    chosen, rejected = outputs.log_probs.sum(1).chunk(2)
    return F.softplus(0.1 * (rejected[:, None] - chosen)).mean() + outputs.loss - 0.05 * outputs.entropy.sum(1).mean()


def adds_a_second_call(stock, self, model, inputs, *args, **kwargs):
    return stock(model, inputs, *args, **kwargs) + fused_call(model, inputs, slice(1)).loss


def ranks_all_rewards(stock, self, model, inputs, return_outputs=False, **kwargs):
    outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
    loss = -outputs.logits[:, 0].log_softmax(0).chunk(2)[0].mean()
    return (loss, outputs) if return_outputs else loss


def evaluated(task):
    return lambda: {"peft_config": lora(task), "eval_dataset": Dataset.from_list(text_pairs(3, seed=1))}


@pytest.mark.parametrize(
    ("task", "methods"),
    [
        ("dpo", {"compute_loss": edits_the_mask}),
        ("dpo", {"compute_loss": edits_in_place}),
        ("dpo", {"_compute_loss": edits_in_place}),
        ("dpo", {"training_step": edits_in_place, "prediction_step": edits_in_place}),
        ("dpo", {"_prepare_inputs": swaps_the_sides}),
        ("dpo", {"get_batch_samples": edits_the_samples}),
        ("dpo", {"compute_loss": coupled_loss_of_its_own}),
        ("dpo", {"compute_loss": adds_a_second_call}),
        ("reward", {"compute_loss": edits_in_place}),
        ("reward", {"compute_loss": ranks_all_rewards}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(f"{k} {v.__name__}" for k, v in value.items()),
)
@pytest.mark.parametrize("budget", [None, 45])
@pytest.mark.sweep(5)
def test_a_subclass_gets_trls_run_and_is_still_packed(tmp_path, notices, task, methods, budget):
    settings = {"with_": evaluated(task), "eval_strategy": "epoch", "ours": {"max_batch_tokens": budget}}
    trainer = whole_run(tmp_path, task, subclass=overriding(**methods), **settings)
    assert {seen.rows for seen in trainer.passes} == {1}
    assert max(seen.width for seen in trainer.passes) <= (budget or 1000)
    assert f"Micro-batches run one at a time, because Mine overrides `{next(iter(methods))}`" in notices()


def from_whole_logits(stock, self, model, inputs, *args, **kwargs):
    logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    return (logits.logsumexp(-1) * inputs["completion_mask"]).mean()


def masks_a_token_out(stock, self, model, inputs, *args, **kwargs):
    inputs["attention_mask"][:, 1] = 0
    return stock(model, inputs, *args, **kwargs)


def shifts_the_positions(stock, self, model, inputs, *args, **kwargs):
    positions = 2 * torch.arange(inputs["input_ids"].shape[1]).expand_as(inputs["input_ids"])
    return stock(model, {**inputs, "position_ids": positions}, *args, **kwargs)


@pytest.mark.parametrize(
    ("loss", "said"),
    [(from_whole_logits, "whole logits"), (masks_a_token_out, "a hole in"), (shifts_the_positions, "positions of")],
)
def test_a_call_that_cannot_be_packed_is_trls_and_claims_no_saving(tmp_path, notices, loss, said):
    trainer = whole_run(tmp_path, subclass=overriding(compute_loss=loss), ours={"max_batch_tokens": 45})
    assert logged(trainer, "tokens/computed") == logged(trainer, "tokens/padded")
    assert notices().count(said) == 1


def test_a_callback_sees_the_gradient_of_each_micro_batch(tmp_path, notices):
    norms = []

    class Watch(TrainerCallback):
        def on_substep_end(self, args, state, control, model, **kwargs):
            norms.append(model.lm_head.weight.grad.norm().item())

    whole_run(tmp_path, with_=lambda: {"callbacks": [Watch()]})
    assert norms[4:] == pytest.approx(norms[:4], rel=1e-4)
    assert "because Watch has an `on_substep_end`" in notices()


def test_a_loader_that_edits_its_batches_is_obeyed_and_still_merged(tmp_path):
    class Edited:
        def __init__(self, loader):
            self.loader = loader

        def __len__(self):
            return len(self.loader)

        def __iter__(self):
            for batch in self.loader:
                last_tokens_only(batch, in_place=True)
                yield batch

    trainer = whole_run(tmp_path, subclass=overriding(get_train_dataloader=lambda stock, self: Edited(stock())))
    assert sum(seen.trains for seen in trainer.passes) == 2


def test_a_subclass_may_change_the_data_before_or_after_it_is_prepared(tmp_path):
    def prepare(stock, self, dataset, *args):
        shorter = dataset.map(lambda row: {"prompt": row["prompt"][:9]})
        return stock(shorter, *args).filter(lambda row: "cat" not in row["chosen"])

    assert 0 < len(whole_run(tmp_path, subclass=overriding(_prepare_dataset=prepare)).train_dataset) < 11
    trainer = build(tmp_path, rows=text_pairs(20), subclass=overriding(_prepare_dataset=prepare), validation_pairs=4)
    assert {len(row["prompt"]) <= 9 and "cat" not in row["chosen"] for row in trainer.eval_dataset} == {True}
    assert not set(trainer.eval_dataset["origin_number"]) & set(trainer.train_dataset["origin_number"])


@pytest.mark.parametrize("skipped", [False, True])
def test_a_column_added_to_the_signature_reaches_the_loss(tmp_path, skipped):
    def columns(stock, self):
        stock()
        self._signature_columns = [*self._signature_columns, "weight"]

    def collate(rows, stock=DataCollatorForPreference(0)):  # noqa: B008
        assert "prompt" not in rows[0]
        return {**stock(rows), "weight": torch.tensor([row["weight"] for row in rows])}

    def weighted(stock, self, model, inputs, *args, **kwargs):
        weight = inputs.pop("weight").mean()
        return weight * stock(model, inputs, *args, **kwargs)

    def without_empty(stock, self, dataset, *args):  # prefpad skips such a row by itself
        return stock(dataset if hasattr(self, "_parts") else dataset.filter(lambda row: row["chosen"]), *args)

    rows = [{"prompt": "Q", "chosen": "", "rejected": " a"}] * skipped + text_pairs(11)
    methods = {"_set_signature_columns_if_needed": columns, "compute_loss": weighted, "_prepare_dataset": without_empty}
    settings = {
        "rows": [{**row, "weight": n / 4} for n, row in enumerate(rows)],
        "with_": lambda: {"data_collator": collate},
    }
    assert {seen.rows for seen in whole_run(tmp_path, subclass=overriding(**methods), **settings).passes} == {1}


def test_a_subclass_may_name_a_loss_of_its_own(tmp_path):
    whole_run(tmp_path, subclass=overriding(compute_loss=coupled_loss_of_its_own), loss_type=["mine"])


def test_a_subclasss_reference_values_are_used_and_not_cached(tmp_path):
    halved = overriding(compute_ref_log_probs=lambda stock, self, *args: [side / 2 for side in stock(*args)])
    whole_run(tmp_path, subclass=halved, precompute_ref_log_probs=True)
    plain, again = (
        build(tmp_path, rows=text_pairs(11), subclass=kind, precompute_ref_log_probs=True).train_dataset[0]
        for kind in (None, halved)
    )
    assert plain["ref_chosen_logps"] == pytest.approx(2 * again["ref_chosen_logps"])
