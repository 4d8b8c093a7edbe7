"""`prefpad convert` removes what `prefpad inspect` reports."""

import json
import random
import shlex
import tracemalloc
from pathlib import Path
from tempfile import TemporaryFile
from unittest.mock import Mock

import pyarrow.parquet as pq
import pytest
from transformers import LlamaConfig

from prefpad.data import example_from_row
from prefpad.data.records import Origin
from prefpad.data.repeats import Identity
from tests.encode.samples import write_rows
from tests.report.rows import row, turn
from tests.tiny import text_pairs, tiny_model

ALL = "duplicates,contradictions,ties,reversed"
MESSY = [
    row("A"),
    row("A"),
    row("B"),
    row("B", " no", " yes"),
    row("C", score_chosen=1, score_rejected=1),
    row("D", score_chosen=1, score_rejected=2),
    row("E", score_chosen=2, score_rejected=1),
    row("F", " same", " same"),
]


@pytest.fixture
def model(tokenizer):
    tokenizer.chat_template = tokenizer.chat_template.replace("m.content", "m.content | trim")
    tokenizer.save_pretrained("model")
    LlamaConfig().save_pretrained("model")
    return "model"


@pytest.mark.parametrize(
    ("kinds", "left"),
    [
        ("duplicates", [1, 3, 4, 5, 6, 7]),
        ("contradictions", [1, 2, 5, 6, 7]),
        ("ties", [1, 2, 3, 4, 6, 7]),
        ("reversed", [1, 2, 3, 4, 5, 7]),
        ("Ties, reversed,", [1, 2, 3, 4, 7]),
        (ALL, [1, 7]),
    ],
)
def test_each_kind_drops_its_own_pairs(kept, kinds, left):
    assert kept(MESSY, "--drop", kinds) == left


def test_each_drop_is_counted_with_its_place(kept, notices):
    kept(MESSY, "--drop", "duplicates,ties", "--drop", "contradictions,reversed")
    places = {2: "duplicating an earlier one", 3: "contradicted by a later one", 4: "contradicting an earlier one"}
    for line, reason in (places | {5: "with equal scores", 6: "with reversed scores"}).items():
        assert f"1 {reason} (a.jsonl, line {line})" in notices()
    assert "That leaves 2 of 7." in notices()


def test_a_pair_that_is_dropped_for_its_scores_contradicts_nothing(kept):
    rows = [row(score_chosen=1, score_rejected=2), row("Q:", " no", " yes", score_chosen=2, score_rejected=1)]
    assert kept(rows, "--drop", ALL) == [2]


def test_unpaired_examples_contradict_by_their_labels(kept, notices):
    rows = [
        {"prompt": "Q", "completion": said, "label": good} for said, good in zip("aabbc", [1, 0, 1, 1, 0], strict=True)
    ]
    assert kept(rows, "--drop", ALL) == [3, 5]
    assert "--drop ties,reversed changes nothing" in notices()


@pytest.mark.parametrize("seed", range(5))
def test_what_is_left_equals_a_plain_search(kept, seed):
    draw = random.Random(seed)
    rows = [row(draw.choice("ABCDEFGH"), *draw.sample("wxyz", 2)) for _ in range(40)]
    swapped = [{**each, "chosen": each["rejected"], "rejected": each["chosen"]} for each in rows]
    expected = [at + 1 for at, each in enumerate(rows) if each not in rows[:at] and each not in swapped]
    assert kept(rows, "--drop", "duplicates,contradictions") == expected


@pytest.mark.parametrize("name", ["a.jsonl", "it's $(my) data.jsonl", "./-x.jsonl"])
def test_inspect_ends_with_a_command_that_leaves_nothing_to_report(prefpad, tmp_path, name):
    write_rows(tmp_path / name, [{"q": each.pop("prompt"), **each, "topic": "t"} for each in map(dict, MESSY)])
    program, *words = shlex.split(prefpad("inspect", name, "--columns", "prompt=q")[1].splitlines()[-1])
    assert (program, prefpad(*words)[0]) == ("prefpad", 0)
    assert json.loads(Path(words[-1]).read_text().splitlines()[0]) == row("A", topic="t")
    after = json.loads(prefpad("inspect", words[-1], "--json")[1])
    assert (after["rows"], after["clean_command"]) == (2, None)


def test_with_a_model_pairs_are_compared_and_measured_in_tokens(prefpad, kept, model, notices):
    def chat(question, answer="yes"):
        return row([turn("user", question)], [turn("assistant", answer)], [turn("assistant", "no")])

    rows = [chat("why"), chat("why "), chat("how", " cat" * 30), chat("so", "no ")]
    assert kept(rows, "--drop", "duplicates") == [1, 2, 3, 4]
    assert kept(rows, "--drop", "duplicates", "--model", model) == [1, 3]
    assert "renders both replies alike" in notices()
    found = json.loads(
        prefpad("inspect", "a.jsonl", "--model", model, "--max-length", 20, "--overlong", "drop", "--json")[1]
    )
    words = shlex.split(found["clean_command"])[1:]
    assert prefpad(*words)[0] == 0
    assert [json.loads(line) for line in Path(words[-1]).read_text().splitlines()] == [{**rows[0], "id": 1}]


def test_overlong_is_what_training_would_cut(kept, model, tokenizer):
    rows = text_pairs(20)
    sizes = [
        max(len(tokenizer(f"{r['prompt']}{r[side]}</s>").input_ids) for side in ("chosen", "rejected")) for r in rows
    ]
    limit = sorted(sizes)[10]
    expected = [at for at, size in enumerate(sizes, 1) if size <= limit]
    assert kept(rows, "--drop", "overlong", "--model", model, "--max-length", limit) == expected


def test_all_lines_lists_every_place(prefpad, tmp_path):
    write_rows(tmp_path / "a.jsonl", [row(score_chosen=1, score_rejected=1), row("Q", " a", " a")] * 30)
    for flags, most in (((), 20), (("--all-lines",), 30)):
        found = json.loads(prefpad("inspect", "a.jsonl", "--json", *flags)[1])
        assert [place["number"] for place in found["scores"]["ties"]["first"]] == list(range(1, 2 * most, 2))
        assert [place["number"] for place in found["skipped"][0]["first"]] == list(range(2, 2 * most + 1, 2))
        assert len(found["duplicates"]["first"]) == len(found["duplicates"]["earlier"]) == min(most, 29)


def test_margins_follow_their_pairs_into_another_order(prefpad, kept, saved, tmp_path, notices):
    rows = text_pairs(9)
    write_rows(tmp_path / "b.jsonl", rows[:0:-1])
    prefpad("score", "b.jsonl", "--model", saved("reward", tiny_model(task="reward")), "-o", "scores.jsonl")
    margins = [json.loads(line)["margin"] for line in Path("scores.jsonl").read_text().splitlines()][::-1]
    for least, flags in ((0, ()), (middle := sorted(margins)[5], ("--min-margin", middle))):
        expected = [at for at, margin in enumerate(margins, 2) if margin >= least]
        assert 0 < len(expected) < 8
        assert kept(rows, "--scores", "scores.jsonl", *flags) == [1, *expected]
    assert "no score for 1 of the 9" in notices()


def test_records_without_a_hash_are_matched_by_their_place(prefpad, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"prompt": "Q", "responses": ["a", "b", "c"], "scores": [3, 2, 1]}])
    write_rows(tmp_path / "s.jsonl", [{"source": "./a.jsonl", "line": 1, "margin": margin} for margin in (1, -1, 2)])
    found = map(json.loads, prefpad("convert", "a.jsonl", "--scores", "s.jsonl")[1].splitlines())
    assert [pair["chosen"] + pair["rejected"] for pair in found] == ["ab", "bc"]


@pytest.mark.parametrize(
    "held_out",
    [
        row("why  is it so?"),
        row("Why is it so?", " same", " same"),
        {"prompt": "Why is it so?"},
        {"instruction": "Why is", "input": "it so?"},
        {"messages": [turn("system", "Be brief."), turn("user", "Why is it so?"), turn("assistant", "Because.")]},
        {"question": "Why is it so?", "response_a": "a", "response_b": "b", "winner": "tie"},
        {side: f"\n\nHuman: Why is it so?\n\nAssistant: {side}" for side in ("chosen", "rejected")},
    ],
)
def test_an_evaluation_prompt_is_found_in_any_layout(kept, tmp_path, held_out):
    write_rows(tmp_path / "eval.jsonl", [held_out])
    rows = [row("Why is it so?"), row("Why is it?"), row(""), row([turn("user", "Why is it so?")])]
    assert kept(rows, "--exclude-prompts", "eval.jsonl") == [2, 3]


def test_of_data_with_splits_the_held_out_ones_count(kept, tmp_path):
    for split, prompt in (("train", "A"), ("test", "B"), ("validation", "C")):
        write_rows(tmp_path / f"data/{split}.jsonl", [row(prompt)])
    Path("more.csv").write_text("prompt\nD\n")
    assert kept(map(row, "ABCDE"), "--exclude-prompts", "data", "--exclude-prompts", "more.csv") == [1, 5]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--drop dupes", 'does not know "dupes"'),
        ("--drop overlong", "Add --model"),
        ("--max-length 5", "--max-length would change nothing without --drop overlong"),
        ("--as-chat", "--as-chat would change nothing without a tokenizer"),
        ("--min-margin 1", "Add --scores"),
        ("--scores a.jsonl", 'a.jsonl, line 1: there is no "margin"'),
        ("--scores s.jsonl", "has a score for none of this data"),
        ("--scores empty.jsonl", "holds no scores"),
        ("--scores missing.jsonl", "There is no file or folder"),
        ("--exclude-prompts s.jsonl", "Found no prompt in s.jsonl"),
        ("--exclude-prompts a.jsonl", "Nothing is left"),
        ("--scores s.jsonl -o s.jsonl", "is also the input"),
    ],
)
def test_bad_options_are_explained_and_nothing_is_written(prefpad, tmp_path, flags, message):
    write_rows(tmp_path / "a.jsonl", [row()])
    write_rows(tmp_path / "s.jsonl", [{"hash": "00ff", "margin": 1}])
    write_rows(tmp_path / "empty.jsonl", [])
    status, _, err = prefpad("convert", "a.jsonl", "-o", "b.jsonl", *flags.split())
    assert (status, message in err, Path("b.jsonl").exists()) == (1, True, False), err


@pytest.mark.parametrize("output", ["b.jsonl", "b.parquet"])
@pytest.mark.sweep(2)
def test_memory_holds_no_text(prefpad, tmp_path, output):
    def peak(count):
        write_rows(tmp_path / "a.jsonl", [row(f"{number} " + "x" * 10_000) for number in range(count)])
        tracemalloc.start()
        try:
            assert prefpad("convert", "a.jsonl", "--drop", "duplicates,contradictions", "-o", output)[0] == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(3000) - peak(1000) < 2000 * 10_000 / 10


def test_a_row_is_hashed_once_and_waits_in_one_file(prefpad, tmp_path, monkeypatch):
    write_rows(tmp_path / "a.jsonl", [row("A"), row("A"), row("B")])
    key = f"{Identity.of_text(example_from_row(row('B'), Origin('', 0))).whole():016x}"
    write_rows(tmp_path / "s.jsonl", [{"hash": key, "margin": 1}])
    monkeypatch.setattr(Identity, "of_text", hashed := Mock(wraps=Identity.of_text))
    monkeypatch.setattr("prefpad.data.storage.TemporaryFile", opened := Mock(wraps=TemporaryFile))
    assert prefpad("convert", "a.jsonl", "--drop", "duplicates", "--scores", "s.jsonl", "-o", "b.parquet")[0] == 0
    assert pq.read_table("b.parquet")["prompt"].to_pylist() == ["A", "B"]
    assert (hashed.call_count, opened.call_count) == (3, 1)
