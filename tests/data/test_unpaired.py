"""Unpaired data: one reply and a label in each row."""

import json

import pytest
from typer.testing import CliRunner

from prefpad import PrefPadError, load_pairs
from prefpad.cli import app
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.data.records import DataKind, Reading
from prefpad.objectives.kto_weights import MOST_RATIO, Weights, suitable_weights, weight_ratio
from tests.data.samples import assistant, system, user, write

Q, A = user("Q"), assistant("A")
PLAIN = {"prompt": "Q", "completion": " A", "label": True}
CALL = {**assistant(""), "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
RESULT = {"role": "tool", "content": "7"}


def read(content, name="a.jsonl", **options):
    counts = RowCounts()
    found = open_source(write(name, content), **options).examples(counts)
    return [(each.prompt, each.replies[0], each.label) for each in found], counts


@pytest.mark.parametrize(
    ("row", "prompt", "reply"),
    [
        (PLAIN, "Q", " A"),
        ({"prompt": [Q], "completion": [A], "label": 1}, [Q], [A]),
        ({"prompt": [Q], "completion": "A", "label": 1}, [Q], [A]),
        ({"prompt": "Q", "completion": [Q, A], "label": 1}, [Q], [A]),
        ({"messages": [system("S"), Q, A, user("R"), A], "label": True}, [system("S"), Q, A, user("R")], [A]),
        ({"messages": [Q, CALL, RESULT, A], "label": True}, [Q], [CALL, RESULT, A]),
        ({"messages": [Q], "response": "A", "label": True}, [Q], [A]),
        ({"messages": [Q, A], "response": "A", "label": True}, [Q], [A]),
        ({"prompt": "Q", "messages": [Q, A], "label": True}, [Q], [A]),
        ({"system": "S", "messages": [Q, A], "label": True}, [system("S"), Q], [A]),
        ({"instruction": "Q", "input": "x", "output": "A", "kto_tag": True}, [user("Q\n\nx")], [A]),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "kto_tag": 1}, [Q], [A]),
        ({"completion": "\n\nHuman: Q\n\nAssistant: A", "label": True}, "\n\nHuman: Q\n\nAssistant:", " A"),
        ({"completion": "All of it.", "label": True}, "", "All of it."),
    ],
)
def test_each_layout_gives_the_prompt_once_and_the_last_answer(row, prompt, reply, notices):
    assert read([row])[0] == [(prompt, reply, True)]
    assert "not used" not in notices()


def test_labels_are_read_as_people_and_spreadsheets_write_them():
    spellings = [("TRUE", "FALSE"), ("1", "0"), ("1.0", "0.0"), ("yes", " No"), ("good", "bad"), ("WAHR", "FALSCH")]
    spellings += [("Thumbs up", "thumbs_down"), ("\N{THUMBS UP SIGN}", "\N{THUMBS DOWN SIGN}")]
    lines = [f"Q;007;{label}\n" for both in spellings for label in both]
    found, _ = read("Prompt;Completion;Label\n" + "".join(lines), "a.csv")
    assert found == [("Q", "007", True), ("Q", "007", False)] * len(spellings)


@pytest.mark.parametrize("label", [2, -1, 0.5, "maybe", [True]])
def test_any_other_label_is_refused_with_its_line(label):
    with pytest.raises(PrefPadError, match=r'a.jsonl, line 2: "label" is .*Write true or 1'):
        read([PLAIN, {**PLAIN, "label": label}])


def test_rows_that_teach_nothing_are_counted():
    rows = [PLAIN, {**PLAIN, "label": None}, {**PLAIN, "completion": " "}, {**PLAIN, "completion": None}]
    _, counts = read([*rows, {key: key for key in PLAIN}])
    assert list(counts.skipped.counts) == ["no label given", "empty reply", "missing reply", "repeated header"]
    assert counts.describe_reading("a").startswith("a: 1 example from 5 rows (prompt -> completion by label)")
    rows = [{"messages": messages, "label": True} for messages in ([Q, A], [Q], [A])]
    assert read(rows)[1].skipped.counts == {"empty reply": 1, "missing prompt": 1}


def test_other_column_names_take_the_roles_that_the_error_offers():
    row = {"q": "Q", "said": " A", "ok": 0}
    with pytest.raises(PrefPadError, match="prompt=COLUMN,completion=COLUMN,label=COLUMN"):
        read([row])
    assert read([row], columns="prompt=q,completion=said,label=ok")[0] == [("Q", " A", False)]


def test_a_score_beside_the_label_still_makes_pairs_unless_labels_are_asked_for(notices):
    rows = [{**PLAIN, "rating": 5}, {"prompt": "Q", "completion": " B", "label": False, "rating": 1}]
    assert load_pairs(write("a.jsonl", rows))["chosen"] == [" A"]
    assert "set `columns` to label=label" in notices()
    for_kto = Reading(DataKind.UNPAIRED)
    for source in open_source("a.jsonl", columns="label=label"), open_source("a.jsonl").read_as(for_kto):
        assert [each.label for each in source.examples(RowCounts())] == [True, False]
    assert len(list(open_source("a.jsonl", columns="scores=rating").read_as(for_kto).examples(RowCounts()))) == 1


def test_pairs_far_down_an_unpaired_file_are_refused():
    with pytest.raises(PrefPadError, match=r"line 151: .*rows before it are unpaired"):
        read([PLAIN] * 150 + [{"prompt": "Q", "chosen": "a", "rejected": "b"}])


def test_load_pairs_names_the_trainer_for_such_data():
    with pytest.raises(PrefPadError, match=r"line 1: the data is unpaired.*PrefPadKTOTrainer"):
        load_pairs(write("a.jsonl", [PLAIN]))


def test_convert_writes_trls_unpaired_form():
    write("a.jsonl", [{"messages": [Q, A], "kto_tag": "false", "tools": [{"name": "f"}], "id": 7}])
    result = CliRunner().invoke(app, ["convert", "a.jsonl", "--keep-columns", "id"], catch_exceptions=False)
    tools = [{"name": "f"}]
    assert json.loads(result.stdout) == {"prompt": [Q], "completion": [A], "label": False, "tools": tools, "id": 7}
    with pytest.raises(PrefPadError, match='has "label" of its own'):
        CliRunner().invoke(app, ["convert", "a.jsonl", "--keep-columns", "label"], catch_exceptions=False)


def test_suitable_weights_land_in_the_papers_range():
    for counts in [(a, b) for a in (1, 3, 7, 100, 133, 134, 9999) for b in (1, 3, 7, 100, 9999)]:
        assert 1 - 1e-9 <= weight_ratio(*counts, suitable_weights(*counts)) <= MOST_RATIO
    assert (suitable_weights(133, 100), suitable_weights(5, 0)) == (Weights(1, 1), None)
