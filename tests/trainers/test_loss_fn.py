"""The user's own loss, against each pair scored alone by plain transformers."""

import csv
import json
import re

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset

from prefpad import PrefPadCollator, PrefPadDPOTrainer, PrefPadError
from prefpad.engine.scorer import Scorer
from tests.encode.samples import write_rows
from tests.test_docs import ROOT, examples
from tests.tiny import logp_alone, text_pairs, tiny_model
from tests.trainers.test_no_reference import STEPS, CallsSuper, change_of, ours
from tests.trainers.twins import assert_same_gradients, assert_same_step, build, logged, lora, one_step

ROWS = [{**row, "weight": 0.5 + n, "margin": n / 4, "note": f"row {n}"} for n, row in enumerate(text_pairs(6))]
ONE_STEP = {**STEPS, "learning_rate": 1.0, "max_grad_norm": 0}


def documented():
    names = {}
    exec(examples(ROOT / "docs/methods.md")[0].partition("\nargs = ")[0], names)
    return names["weighted_dpo"]


def leads(pairs):
    return 0.1 * (pairs.chosen.logps - pairs.chosen.ref_logps - pairs.rejected.logps + pairs.rejected.ref_logps)


def training(folder, loss_fn, data=None, kind=PrefPadDPOTrainer, with_=None, **settings):
    given = {"ref_model": tiny_model(seed=1), "loss_fn": loss_fn, **(with_ or {})}
    return ours(folder, tiny_model(), data or Dataset.from_list(ROWS), kind, given, **{**ONE_STEP, **settings})


def expected_step(trainer, loss_of):
    """`loss_of` takes three pairs' leads and their rows. Returns the step's loss, and what it adds to the weights."""
    policy, reference, rows = tiny_model(), tiny_model(seed=1), list(trainer.train_dataset)

    def ratio(row, side):
        ids = row["prompt_ids"], row[f"{side}_ids"]
        return logp_alone(policy, *ids) - logp_alone(reference, *ids).detach()

    lead = torch.stack([0.1 * (ratio(row, "chosen") - ratio(row, "rejected")) for row in rows])
    loss = torch.cat([loss_of(lead[start : start + 3], ROWS[start : start + 3]) for start in (0, 3)]).mean()
    loss.backward()
    return loss.item(), {name: -weight.grad for name, weight in policy.named_parameters()}


def assert_step(trainer, loss_of):
    loss, change = expected_step(trainer, loss_of)
    assert_same_gradients(change_of(trainer), change, 1e-4)
    assert logged(trainer) == [pytest.approx(loss, rel=1e-4)]


def marking(rows):
    return {**PrefPadCollator(pad_token_id=0)(rows), "output_hidden_states": True}


@pytest.mark.parametrize(
    "way",
    [
        {},
        {"max_batch_tokens": 30},
        {"precompute_ref_log_probs": True},
        {"kind": CallsSuper},
        {"with_": {"data_collator": marking}},
    ],
    ids=["merged", "split", "precomputed", "subclass", "the model's own path"],
)
def test_the_documented_loss_weighs_each_pair_and_gives_it_its_margin(tmp_path, notices, way):
    def by_hand(lead, rows):
        weight, margin = (torch.tensor([row[key] for row in rows]) for key in ("weight", "margin"))
        return -weight * F.logsigmoid(lead - margin)

    trainer = training(tmp_path, documented(), **way)
    before = trainer.evaluate()
    assert_step(trainer, by_hand)
    assert [before["eval_loss"]] == pytest.approx(logged(trainer), rel=1e-4)
    assert 0 < before["eval_clears_margin"] == logged(trainer, "clears_margin")[0] < 1
    assert "starts over" not in notices()
    assert ("share passes" in notices()) == ("kind" not in way)


def test_plain_dpo_as_a_function_equals_trl_with_an_adapter(tmp_path):
    def dpo(pairs):
        chosen, rejected = ((s.token_logps - s.ref_token_logps).sum(dim=1) for s in (pairs.chosen, pairs.rejected))
        return -F.logsigmoid(0.1 * (chosen - rejected))

    expected = one_step(build(tmp_path, stock=True, with_={"peft_config": lora()}))
    for collator in (None, marking):
        trainer = build(tmp_path, with_={"peft_config": lora(), "loss_fn": dpo, "data_collator": collator})
        assert_same_step(one_step(trainer), expected)


@pytest.mark.parametrize(
    "coupled",
    [
        lambda lead: -F.logsigmoid(lead) * lead.detach().softmax(0),  # which no derivative gives away
        lambda lead: -F.logsigmoid(lead) / lead.detach().sign().prod(),  # not finite until all pairs are scored
    ],
)
def test_a_loss_that_couples_its_pairs_gets_the_right_gradient_when_split(tmp_path, notices, coupled):
    split = training(tmp_path, lambda pairs: (coupled(leads(pairs)), {"one": 1}), max_batch_tokens=30)
    assert_step(split, lambda lead, rows: coupled(lead))
    assert notices().count("This step starts over") == 1
    assert (logged(split, "pairs")[0], logged(split, "one")) == (6, [1])


def test_a_loss_that_couples_its_pairs_sees_one_micro_batch_of_a_shared_pass(tmp_path, notices):
    def centred(lead, rows=None):
        return -F.logsigmoid(lead - lead.mean())

    assert_step(training(tmp_path, lambda pairs: centred(leads(pairs))), centred)
    assert "starts over" not in notices()


def test_a_function_that_needs_no_reference_gets_none(tmp_path, mocker):
    def simpo(pairs):
        return -F.logsigmoid(2 * (pairs.chosen.mean_logps - pairs.rejected.mean_logps) - 0.5)

    expected = one_step(ours(tmp_path, tiny_model(), loss_type="simpo", beta=2.0))
    trainer = ours(tmp_path, tiny_model(), with_={"loss_fn": simpo, "reference_free": True})
    passes = mocker.spy(Scorer, "run_inside")
    assert_same_gradients(one_step(trainer)[1], expected[1])
    assert (trainer.ref_model, passes.call_count) == (None, 1)


def sources(folder, rows):
    write_rows(folder / "parts/a.jsonl", rows[:3])
    write_rows(folder / "parts/b.jsonl", rows[3:])
    with (folder / "pairs.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    data = Dataset.from_list(rows)
    return [data, data.to_iterable_dataset(), str(folder / "parts"), str(folder / "pairs.csv")]


def test_the_columns_come_alike_from_a_dataset_a_stream_and_files(tmp_path, tokenizer):
    def noting(pairs):
        replies = [
            tokenizer.decode(ids[mask][:-1]) for ids, mask in zip(pairs.chosen.ids, pairs.chosen.mask, strict=True)
        ]
        numbers = (pairs.numbers(name).tolist() for name in ("weight", "margin"))
        seen.extend(zip(replies, *numbers, [row["note"] for row in pairs.rows], strict=True))
        return leads(pairs)

    skipped = {**ROWS[0], "rejected": ROWS[0]["chosen"], "note": "no preference"}
    (one_line := tmp_path / "one_line.json").write_text(json.dumps(ROWS))  # its line 1 is not its row 1
    for data in [*sources(tmp_path, [ROWS[0], skipped, *ROWS[1:]]), one_line]:
        seen = []
        trainer = training(tmp_path, noting, data, with_={"eval_dataset": None}, max_steps=1, validation_pairs=1)
        trainer.train()
        trainer.evaluate()
        assert sorted(seen) == sorted((r["chosen"], r["weight"], r["margin"], r["note"]) for r in ROWS), data


class WantsNotes(PrefPadDPOTrainer):
    def _set_signature_columns_if_needed(self):
        self._signature_columns = ["prompt_ids", "chosen_ids", "rejected_ids", "note"]


@pytest.mark.parametrize(
    ("way", "columns"),
    [({}, set()), ({"kind": WantsNotes}, {"note"}), ({"remove_unused_columns": False}, {"note", "weight"})],
)
def test_a_collator_gets_the_columns_of_a_stream_or_file_that_it_would_in_trl(tmp_path, way, columns):
    def collator(rows):
        seen.extend({key: row[key] for key in ("note", "weight") if key in row} for row in rows)
        return PrefPadCollator(pad_token_id=0)(rows)

    for data in sources(tmp_path, ROWS)[1:3]:
        seen = []
        trainer = training(tmp_path, None, data, with_={"data_collator": collator}, max_steps=1, **way)
        list(trainer.get_train_dataloader())
        assert seen == [{key: row[key] for key in columns} for row in ROWS]


def test_a_file_is_not_read_again_for_columns_that_nothing_asks_for(tmp_path):
    write_rows(path := tmp_path / "pairs.jsonl", ROWS)
    assert "file_row" not in training(tmp_path, None, str(path)).train_dataset.column_names


def test_a_padded_streams_own_masks_do_not_reach_our_collator(tmp_path):
    row = {"prompt_ids": [5], "chosen_ids": [6, 0], "chosen_attention_mask": [1, 0], "rejected_ids": [7, 8]}
    stream = Dataset.from_list([row]).to_iterable_dataset()
    trainer = training(tmp_path, None, stream, max_steps=1, remove_unused_columns=False)
    assert next(iter(trainer.get_train_dataloader()))["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]


def test_a_functions_mistakes_are_named(tmp_path):
    class Dropping(PrefPadDPOTrainer):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, {k: v for k, v in inputs.items() if k != "source_rows"}, **options)

    write_rows(path := tmp_path / "pairs.jsonl", [{**ROWS[0], "weight": None}, *ROWS[1:]])
    free = {"with_": {"reference_free": True, "ref_model": None}}
    for loss_fn, message, way in [
        (lambda p: leads(p).mean(), "returned a tensor of shape []. It must return each pair's loss", {}),
        (lambda p: leads(p).detach(), "has no gradient", {}),
        (
            lambda p: (leads(p), {"m": p.chosen.token_logps}),
            "The metric 'm' of `loss_fn` is a tensor of shape [3, ",
            {},
        ),
        (lambda p: (leads(p), {"loss": 1.0}), "a metric named 'loss'", {}),
        (lambda p: p.numbers("wieght"), 'line 1: `loss_fn` reads "wieght", but the row has "prompt", ', {}),
        (lambda p: p.numbers("weight"), 'line 1: "weight" is empty', {}),
        (lambda p: p.numbers("note"), "line 1: \"note\" is 'row 0'; expected a number", {}),
        (lambda p: p.numbers("weight"), "the batch has lost them", {"kind": Dropping}),
        (lambda p: p.chosen.ref_token_logps, "keeps only each reply's sum", {"precompute_ref_log_probs": True}),
        (leads, "there is none. Drop `reference_free`", free),
        (leads, "takes the place of `loss_type`", {"loss_type": "ipo"}),
        (leads, "`ld_alpha` has no meaning with `loss_fn`", {"ld_alpha": 0.5}),
        (leads, "`sync_ref_model` has no meaning with `reference_free`", {**free, "sync_ref_model": True}),
        ("simpo", "A loss's name goes in `loss_type`", {}),
        (None, "`reference_free` describes a `loss_fn`", free),
    ]:
        with pytest.raises(PrefPadError, match=re.escape(message)):
            one_step(training(tmp_path, loss_fn, str(path), **way))
