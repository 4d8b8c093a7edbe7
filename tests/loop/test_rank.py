"""`prefpad rank`. The oracle is each sequence scored alone by plain transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from prefpad import load_pairs
from prefpad.recipes import dpo, kto
from tests.encode.samples import turns, write_rows
from tests.loop.rows import candidates, read
from tests.tiny import reward_alone, tiny_model, tiny_tokenizer
from tests.tiny_vision import image_pairs, score_alone, tiny_processor, tiny_vlm

ROWS = candidates(5)


@pytest.fixture
def command(saved, tmp_path):
    def build(rows=ROWS, model=None):
        model = model or saved("reward", tiny_model(task="reward"))
        outputs = ["-o", tmp_path / "pairs.jsonl", "--scores", tmp_path / "scores.jsonl"]
        return ["rank", write_rows(tmp_path / "in.jsonl", rows), "--model", model, *outputs]

    return build


def scores(tmp_path):
    return np.array([row["scores"] for row in read(tmp_path / "scores.jsonl")])


def ids_of(row, frame=None):
    return [tiny_tokenizer(frame).encode(row["prompt"] + reply + "</s>" * (not frame)) for reply in row["replies"]]


@pytest.mark.parametrize("budget", [8192, 40])
@pytest.mark.parametrize(("family", "frame"), [("llama", None), ("gpt2", None), ("bert", "<s> $A </s>")])
def test_scores_are_those_alone_and_the_best_meets_the_worst(said, command, saved, tmp_path, family, frame, budget):
    model = tiny_model(family, "reward")
    said(*command(model=saved(family, model, tiny_tokenizer(frame))), "--max-batch-tokens", budget, "--batch-size", 3)
    alone = np.array([[reward_alone(model, ids).item() for ids in ids_of(row, frame)] for row in ROWS])
    assert scores(tmp_path) == pytest.approx(alone, abs=1e-4)
    assert [(pair["prompt"], pair["chosen"], pair["rejected"]) for pair in load_pairs(tmp_path / "pairs.jsonl")] == [
        (row["prompt"], row["replies"][own.argmax()], row["replies"][own.argmin()])
        for row, own in zip(ROWS, alone, strict=True)
    ]


def test_an_overlong_or_null_reply_changes_no_other_score(said, command, tmp_path):
    row = {"prompt": " cat" * 25, "replies": [" yes", " no"]}
    said(
        *command([row, row | {"replies": [" yes", " no", " dog" * 60]}, row | {"replies": [" yes", " no", None]}]),
        "--max-length",
        40,
    )
    alone = [reward_alone(tiny_model(task="reward"), ids).item() for ids in ids_of(row)]
    assert [found["scores"][:2] for found in read(tmp_path / "scores.jsonl")] == [pytest.approx(alone, abs=1e-4)] * 3


def test_the_prompt_is_computed_once(said, command, saved, mocker):
    row = {"prompt": " cat" * 200, "replies": [" yes", " no", " why", " how", " red", " blue", " mat", " tree"]}
    seen, forward = [], torch.nn.Embedding.forward
    mocker.patch.object(torch.nn.Embedding, "forward", lambda self, ids: seen.append(ids.numel()) or forward(self, ids))
    said(*command([row]))
    assert 200 < seen[-1] < 240


def test_replies_to_a_conversation_or_an_image_are_scored_as_turns(said, command, saved, tmp_path):
    rows, model, processor = image_pairs()[:2], tiny_vlm("llava", "reward"), tiny_processor()
    for at, row in enumerate(rows):
        row["images"][0].save(tmp_path / f"{at}.png")
    given = [
        {"prompt": row["prompt"], "images": [f"{at}.png"], "replies": [row["chosen"], row["rejected"], row["chosen"]]}
        for at, row in enumerate(rows)
    ]
    said(*command(given, saved("vlm", model, processor)))
    alone = [[score_alone(model, processor, row, side).item() for side in ("chosen", "rejected")] for row in rows]
    assert scores(tmp_path)[:, :2] == pytest.approx(np.array(alone), abs=2e-4)
    assert [row["images"] for row in read(tmp_path / "pairs.jsonl")] == [["0.png"], ["1.png"]]


@pytest.mark.parametrize("family", ["llama", "distilbert"])
def test_with_several_labels_the_user_names_one(said, refused, command, saved, tmp_path, family):
    config, frame = tiny_model(family, "reward").config, "<s> $A </s>"
    config.id2label = dict(enumerate(["BAD", "FAIR", "GOOD"]))
    config.label2id = {name: at for at, name in config.id2label.items()}
    model = AutoModelForSequenceClassification.from_config(config).eval()
    run = command(model=saved(family, model, tiny_tokenizer(frame)))
    assert '"BAD", "FAIR", "GOOD"' in refused(*run)
    assert "'great' is none of them" in refused(*run, "--label", "great")
    said(*run, "--label", "fair")
    chances = [
        [model(torch.tensor([ids])).logits.softmax(-1)[0, 1].item() for ids in ids_of(row, frame)] for row in ROWS
    ]
    assert scores(tmp_path) == pytest.approx(torch.tensor(chances).logit().numpy(), abs=1e-3)
    assert "no label to choose" in refused(*command(), "--label", "GOOD")


def test_all_pairs_and_a_least_margin(said, command, tmp_path):
    said(*command(), "--all-pairs")
    margins = sorted(pair["score_chosen"] - pair["score_rejected"] for pair in read(tmp_path / "pairs.jsonl"))
    assert len(margins) == 5 * 6 and margins[0] > 0
    assert "Wrote 20 pairs. Left out: 10 " in said(*command(), "--all-pairs", "--min-margin", sum(margins[9:11]) / 2)


def test_for_kto_each_reply_gets_at_most_one_label(said, command, tmp_path):
    said(*command(), "--kto", "--all-pairs")
    labels = {row["completion"]: row["label"] for row in read(tmp_path / "pairs.jsonl")}
    rows = read(tmp_path / "scores.jsonl")
    assert labels == {
        reply: score > np.median(row["scores"])
        for row in rows
        for reply, score in zip(row["replies"], row["scores"], strict=True)
    }


@pytest.mark.parametrize(("recipe", "flags"), [(dpo, []), (kto, ["--kto"])], ids=["dpo", "kto"])
def test_the_recipes_train_on_the_output_as_it_is(said, command, saved, tmp_path, recipe, flags):
    stale = {"chosen": " old", "rejected": " older", "margin": 3, "topic": "cats"}
    assert '"margin"' in said(*command([row | stale | {"prompt": turns(row["prompt"])} for row in ROWS]), *flags)
    assert all(row["topic"] == "cats" and "old" not in json.dumps(row) for row in read(tmp_path / "pairs.jsonl"))
    run = ["--model_name_or_path", saved("policy", tiny_model()), "--dataset_name", tmp_path / "pairs.jsonl"]
    recipe.main([*map(str, [*run, "--max_steps", 1, "--validation_pairs", 0, "--output_dir", tmp_path / "run"])])
    assert (tmp_path / "run/model.safetensors").exists()


def test_identical_empty_and_cut_replies_are_counted_and_left_out(said, command, tmp_path):
    rows = [
        {"prompt": "a", "replies": [" yes", " yes", "", " no", " cat"], "finish_reasons": [*["stop"] * 4, "length"]},
        {"prompt": "b", "replies": [" yes", " yes"]},
        {"prompt": "c", "replies": [" yes", " no", " dog" * 40]},
    ]
    log = said(*command(rows), "--all-pairs", "--max-length", 20)
    for words in (
        "Wrote 2 pairs",
        "identical reply",
        "empty reply",
        "the token limit",
        "--max-length",
        "fewer than two",
    ):
        assert words in log
    assert [{row["chosen"], row["rejected"]} for row in read(tmp_path / "pairs.jsonl")] == [{" yes", " no"}] * 2
    assert [len(row["scores"]) for row in read(tmp_path / "scores.jsonl")] == [5, 2, 3]
    assert "Wrote 6 pairs" in said(*command(rows), "--all-pairs", "--max-length", 20, "--keep-cut")


def test_ties_make_no_pair(refused, command, saved, tmp_path):
    model = tiny_model(task="reward")
    model.score.weight.data.zero_()
    assert "gives no pair. Left out: 5 " in refused(*command(model=saved("flat", model)))
    assert not (tmp_path / "pairs.jsonl").exists()


@pytest.mark.parametrize(("longer", "warned"), [(20, True), (11, False)])
def test_a_length_bias_is_shown(said, command, saved, longer, warned):
    model, rows, wanted = tiny_model(task="reward"), [], {True: longer, False: 20 - longer}
    for row in candidates(90, 2):
        (a, b), (x, y) = (ids := ids_of(row)), [reward_alone(model, each).item() for each in ids]
        if len(a) != len(b) and wanted[won := (len(a) > len(b)) == (x > y)]:
            wanted[won] -= 1
            rows.append(row)
    log = said(*command(rows))
    assert f"The longer reply won {longer / 20:.0%} of the 20 pairs" in log
    assert ("will make replies longer" in log) == warned


def test_replies_may_stand_in_numbered_columns(said, saved, tmp_path):
    (tmp_path / "a.csv").write_text("prompt;response_1;response_2;response_3\nwhy;yes;no;\nhow;1;2;3\nnone;;;\n")
    model = saved("reward", tiny_model(task="reward"))
    said("rank", tmp_path / "a.csv", "--model", model, "--scores", tmp_path / "scores.jsonl")
    assert [row["replies"] for row in read(tmp_path / "scores.jsonl")] == [["yes", "no"], ["1", "2", "3"]]


def test_bad_input_is_explained(refused, command, saved):
    assert "prefpad sample" in refused(*command([{"prompt": "why"}]))
    assert "is a language model" in refused(*command(model=saved("policy", tiny_model())))
    assert "one value for each reply" in refused(*command([ROWS[0] | {"finish_reasons": ["stop"]}]))
