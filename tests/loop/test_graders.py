"""`prefpad rank` and `compare` with a function, or with the file's own scores."""

import gzip
import json
import subprocess
import sys
from dataclasses import replace

import pytest

from prefpad import load_pairs
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.data.records import DataKind, Reading
from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.source import encode_source
from tests.encode.samples import turns, write_rows
from tests.loop.rows import read
from tests.tiny import tiny_model, tiny_tokenizer

SUMS = [
    {"prompt": "1+1?", "answer": "2", "replies": ["3", "2", "two", "2."]},
    {"prompt": "2+2?", "answer": "4", "replies": ["4", "4.", "4!", "4"]},
    {"prompt": "3+3?", "answer": "6", "replies": ["5", "7", "8", "9"]},
]
GRADERS = """
import asyncio

def right(completions, answer, **others):
    return [text.rstrip(".!") == wanted for text, wanted in zip(completions, answer)]

def long(completions):
    print("a line that is no pair")
    return [len(text) for text in completions]

def picky(prompts, completions):
    return [None if prompts[0] == "3+3?" or text == "two" else 1 for text in completions]

async def later(completions, answer):
    await asyncio.sleep(0)
    return right(completions, answer)

def logged(prompts, completions, answer):
    with open(__file__ + ".log", "a") as log:
        print(prompts[0], file=log)
    return [int(text == str(int(wanted))) for text, wanted in zip(completions, answer)]

def few(completions): return [1]
def words(completions): return ["1"] * len(completions)
def nothing(completions): return [float("nan")] * len(completions)
"""


@pytest.fixture
def rank(tmp_path):
    (tmp_path / "grade.py").write_text(GRADERS)

    def build(*names, rows=SUMS):
        functions = [word for name in names for word in ("--reward", f"{tmp_path}/grade.py:{name}")]
        outputs = ["-o", tmp_path / "out.jsonl", "--scores", tmp_path / "scores.jsonl"]
        return ["rank", write_rows(tmp_path / "in.jsonl", rows), *functions, *outputs]

    return build


def scores(tmp_path):
    return [row["scores"] for row in read(tmp_path / "scores.jsonl")]


def pairs(tmp_path):
    return [(row["chosen"], row["rejected"]) for row in read(tmp_path / "out.jsonl")]


@pytest.mark.parametrize("name", ["right", "later"])
def test_a_function_gets_the_rows_columns_and_pass_rates_are_given(said, rank, tmp_path, name):
    log = said(*rank(name))
    assert scores(tmp_path) == [[0, 1, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]] and pairs(tmp_path) == [("2", "two")]
    assert "pass@1 is 50.0% and pass@4 is 66.7%. Of 3 prompts, all replies solve 1, and none solves 1." in log


def test_what_a_function_prints_stays_out_of_the_pairs(prefpad, rank):
    status, output, errors = prefpad(*rank("long")[:-4])
    assert status == 0 and "no pair" in errors
    assert [json.loads(line)["chosen"] for line in output.splitlines()] == ["two", "4."]


def test_trls_own_functions_work_unchanged(said, refused, rank, saved, tmp_path):
    thinking = [{"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}]
    command = rank(rows=[{"prompt": turns("why"), "replies": [" no no no no no no", thinking]}])
    said(*command, "--reward", "trl.rewards:think_format_reward")
    assert scores(tmp_path) == [[0, 1]] and pairs(tmp_path)[0][0] == thinking
    (tmp_path / "ids.py").write_text(
        "from trl import rewards\nshort = rewards.get_soft_overlong_punishment(1000, 1000)"
    )
    assert "--tokenizer" in refused(*command, "--reward", f"{tmp_path}/ids.py:short")
    said(*command, "--reward", f"{tmp_path}/ids.py:short", "--tokenizer", saved("model", tiny_model()))
    assert scores(tmp_path)[0][0] == pytest.approx(-len(tiny_tokenizer().encode(" no" * 6)) / 1000)


def test_graders_are_summed_with_weights_and_none_is_never_a_score(said, rank, tmp_path):
    rows = [row | {"scores": [0, 0, 0, 100]} for row in SUMS]
    log = said(*rank("right", "long", "picky", rows=rows), "--weight", "long=-0.5,right=10", "--weight", "scores=2")
    assert scores(tmp_path)[0] == [0.5, 10.5, None, 210] and scores(tmp_path)[2] == [-0.5, -0.5, -0.5, 199.5]
    assert "1 reply that picky did not grade" in log and "pass@" not in log


def test_an_exception_names_the_row_and_finished_work_is_kept(said, refused, rank, tmp_path, private_cache):
    error = refused(*rank("logged", rows=[*SUMS[:2], SUMS[2] | {"answer": "six"}]))
    assert "in.jsonl, line 3" in error and "ValueError: invalid literal" in error and "grade.py, line 21" in error
    assert "2 prompts had their logged from an earlier run" in said(*rank("logged"))
    assert (tmp_path / "grade.py.log").read_text().split() == ["1+1?", "2+2?", "3+3?", "3+3?"]
    assert scores(tmp_path) == [[0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]] and not list(private_cache.glob("grades/*"))


def test_a_changed_function_grades_anew(said, refused, rank, tmp_path):
    command = rank("logged", rows=[*SUMS[:2], SUMS[2] | {"answer": "six"}])
    refused(*command)
    (tmp_path / "grade.py").write_text(GRADERS.replace("== str(int(wanted))", "!= wanted"))
    said(*command)
    assert scores(tmp_path)[0] == [1, 0, 1, 1]


def test_a_changed_neighbour_grades_anew(said, refused, rank, tmp_path):
    (tmp_path / "marks_of_sums.py").write_text("MARKS = {'1+1?': [0, 0, 0, 1]}")
    (tmp_path / "grade.py").write_text("from marks_of_sums import MARKS\ndef f(prompts): return MARKS[prompts[0]]")
    assert "KeyError" in refused(*rank("f", rows=SUMS[:2]))
    del sys.modules["marks_of_sums"]
    (tmp_path / "marks_of_sums.py").write_text("MARKS = {'1+1?': [0, 1, 0, 0], '2+2?': [1, 0, 0, 1]}")
    said(*rank("f", rows=SUMS[:2]))
    assert scores(tmp_path) == [[0, 1, 0, 0], [1, 0, 0, 1]]


@pytest.mark.parametrize("grade", ["None", "0"])
def test_grades_that_gave_no_pair_are_not_reused(said, refused, rank, tmp_path, monkeypatch, grade):
    (tmp_path / "grade.py").write_text(f"import os\ndef f(): return [1, 0, 0, 0] if os.getenv('UP') else [{grade}] * 4")
    refused(*rank("f"))
    monkeypatch.setenv("UP", "1")
    assert "Wrote 3 pairs" in said(*rank("f"))


def test_a_ground_truth_in_the_column_reward_model_reaches_the_function(said, fake, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": turns("why"), "reward_model": {"ground_truth": "0"}}])
    said(*fake.command)
    (tmp_path / "grade.py").write_text(
        "def f(completions, reward_model):\n"
        "    return [reply[0]['content'][-1] == reward_model[0]['ground_truth'] for reply in completions]"
    )
    said("rank", tmp_path / "out.jsonl", "--reward", f"{tmp_path}/grade.py:f", "--scores", tmp_path / "scores.jsonl")
    assert scores(tmp_path) == [[1, 0, 0]]


def test_the_files_own_scores_are_the_default(said, refused, rank, tmp_path):
    listed = [{"text": "a", "score": 1}, {"text": "b", "score": 3}, {"text": "c"}]
    said(*rank(rows=[{"prompt": "why", "completions": listed}]))
    assert pairs(tmp_path) == [("b", "a")] and scores(tmp_path) == [[1, 3, None]]
    said(*rank(rows=[{"prompt": "why", "response": text, "rating": at} for at, text in enumerate("xyz")]))
    assert pairs(tmp_path) == [("z", "x")]
    assert "Name a grader" in refused(*rank())


@pytest.mark.parametrize("names", [(), ("long",)], ids=["own scores", "function"])
def test_unfinished_null_and_identical_replies_win_no_pair(said, rank, tmp_path, names):
    replies = ["ab", "a", None, "ab", "cut by the limit", "aborted early", "filtered out", "abc \ud800"]
    reasons = ["stop", "tool_calls", "stop", "stop", "length", "abort", "content_filter", "stop"]
    row = {"prompt": "why", "replies": replies, "finish_reasons": reasons, "scores": [2, 1, 9, 2, 9, 9, 9, 9]}
    log = said(*rank(*names, rows=[row]), "--all-pairs")
    assert pairs(tmp_path) == [("ab", "a")] and len(scores(tmp_path)[0]) == 8
    assert all(words in log for words in ('"abort"', '"content_filter"', "token limit", "2 empty", "1 identical"))
    assert {(pair["chosen"], pair["rejected"]) for pair in load_pairs(tmp_path / "scores.jsonl")} == {("ab", "a")}
    said(*rank(*names, rows=[row]), "--keep-cut")
    assert pairs(tmp_path) == [("cut by the limit", "a")]
    assert {pair["chosen"] for pair in load_pairs(tmp_path / "scores.jsonl")} == {"ab", "cut by the limit"}


@pytest.mark.parametrize("form", ["rows", "objects"])
def test_a_finish_reason_may_stand_beside_each_reply(said, rank, tmp_path, form):
    found = [("a", 1, "stop"), ("b", 0, None), ("cut", 9, "length")]
    replies = [{"response": text, "score": score, "finish_reason": reason} for text, score, reason in found]
    rows = (
        [{"prompt": "why", **reply} for reply in replies] if form == "rows" else [{"prompt": "why", "outputs": replies}]
    )
    said(*rank(rows=rows))
    assert pairs(tmp_path) == [("a", "b")]
    for name in ("in.jsonl", "scores.jsonl"):
        assert [(pair["chosen"], pair["rejected"]) for pair in load_pairs(tmp_path / name)] == [("a", "b")]


@pytest.mark.parametrize(("flags", "texts"), [([], ["2", "two"]), (["--kto"], ["2", "two"]), (["--best"], ["2"])])
def test_no_old_column_takes_the_place_of_the_ranked_replies(said, rank, tmp_path, tokenizer, flags, texts):
    old = {"Response": "old", "chosen_votes": 2, "rejected_votes": 2}
    old |= {f"{name}_ids": [5, 6] for name in ("prompt", "chosen", "rejected", "completion", "input")}
    said(*rank("right", rows=[SUMS[0] | old]), *flags)
    reading = Reading(DataKind.SUPERVISED if flags == ["--best"] else None)
    source = replace(open_source(tmp_path / "out.jsonl"), reading=reading)
    examples = encode_source(source, Encoder(tokenizer, EncodeSettings(as_chat=False)), RowCounts())
    assert [tokenizer.decode(reply[:-1]) for example in examples for reply in example.whole.replies] == texts


def test_the_best_reply_is_one_that_solves_its_prompt(said, refused, rank, tmp_path):
    assert "Wrote 2 best replies" in said(*rank("right"), "--best")
    assert read(tmp_path / "out.jsonl") == [
        {"prompt": "1+1?", "completion": "2", "answer": "2"},
        {"prompt": "2+2?", "completion": "4", "answer": "4"},
    ]
    said(*rank("long"), "--best", "--min-score", 2)
    assert [row["completion"] for row in read(tmp_path / "out.jsonl")] == ["two", "4."]
    assert "with --best" in refused(*rank("right"), "--best", "--kto")


def test_a_limit_on_pairs_takes_each_reply_once_and_then_the_widest_margins(said, rank, tmp_path):
    command = rank(rows=[{"prompt": "why", "replies": [*"abcd"], "scores": [9, 3, 2, 1]}])
    assert "3 pair beyond --max-pairs 3" in said(*command, "--max-pairs", 3)
    assert pairs(tmp_path) == [("a", "d"), ("b", "c"), ("a", "c")]


def test_bad_graders_are_explained(refused, rank, tmp_path):
    for names, words in [
        (["absent"], "has no function absent"),
        (["few"], "None for each of the 4"),
        (["words"], "returned ['1'"),
        (["nothing"], "No reply of"),
    ]:
        assert words in refused(*rank(*names))
    (tmp_path / "broken.py").write_text("def f(:")
    for flags, words in [
        (["--reward", "grade.py"], "expected a function"),
        (["--reward", f"{tmp_path}/no.py:f"], "not there"),
        (["--reward", f"{tmp_path}/broken.py:f"], "SyntaxError"),
        (["--reward", "math:log"], "has no function log"),
        (["--weight", "wrong=1"], "one of right, scores"),
        (["--judge", "m"], "Add --endpoint"),
        (["--label", "GOOD"], "without a reward model"),
    ]:
        assert words in refused(*rank("right"), *flags)
    assert not (tmp_path / "out.jsonl").exists()


def test_compare_grades_two_sampled_files_and_leaves_out_unfinished_replies(prefpad, rank, notices, tmp_path):
    better = [row | {"replies": [row["answer"], "cut"], "finish_reasons": ["stop", "abort"]} for row in SUMS]
    files = [write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in (("a", SUMS), ("b", better))]
    status, output, _ = prefpad("compare", *files, "--reward", f"{tmp_path}/grade.py:right", "--json")
    found = json.loads(output)
    assert (status, found["a"], found["b"], found["win_rate"]["value"]) == (0, 0.5, 1, 0.75)
    assert "Left out of B: 3 unfinished" in notices()


@pytest.mark.slow
def test_a_function_needs_no_torch(rank):
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from prefpad.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, rank("right"))], capture_output=True, text=True, check=True
    )
    assert "prefpad.loop.graders" in done.stdout and not {"torch", "transformers", "openai"} & set(done.stdout.split())


def test_a_few_lines_give_the_marks_of_gsm8k(said, shared_data, tmp_path):
    (tmp_path / "marks.py").write_text(
        "def right(completions, answer, **others):\n"
        "    found = [reply[0]['content'].rpartition('A: ')[2].strip() for reply in completions]\n"
        "    return [text.replace(',', '') == wanted.replace(',', '') for text, wanted in zip(found, answer)]\n"
    )
    data = shared_data / "gsm8k-solutions.jsonl.gz"
    said("rank", data, "--reward", f"{tmp_path}/marks.py:right", "--scores", tmp_path / "scores.jsonl")
    with gzip.open(data) as file:
        assert scores(tmp_path) == [json.loads(line)["scores"] for line in file]
