"""Parquet and the other columns."""

import json

import datasets
import pytest

from prefpad import load_pairs
from prefpad.data import storage
from tests.encode.samples import write_rows
from tests.report.rows import row, turn


def call(**arguments):
    return [
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}],
        }
    ]


CHAT = row([turn("user", "Q")], [turn("assistant", "yes")], [turn("assistant", "no")])
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
CASES = {
    "plain": [row(), row("é", score_chosen=2, score_rejected=1.5)],
    "chat": [CHAT, {**CHAT, "chat_template_kwargs": {"enable_thinking": True}}],
    "tools": [CHAT, {**CHAT, "chosen": call(a=1, b=None), "tools": TOOLS}, {**CHAT, "chosen": call(a="x", c=0.3)}],
    "unpaired": [{"prompt": "Q", "completion": " a", "label": label} for label in (True, False)],
}


@pytest.fixture(autouse=True)
def a_batch_for_each_row(monkeypatch):
    monkeypatch.setattr(storage, "_BATCH_BYTES", 1)


@pytest.mark.parametrize("rows", CASES.values(), ids=CASES)
def test_parquet_reads_back_as_the_source_does(prefpad, tmp_path, rows):
    write_rows(tmp_path / "a.jsonl", rows)
    assert prefpad("convert", "a.jsonl", "-o", "b.parquet")[0] == 0
    assert prefpad("convert", "b.parquet")[1] == prefpad("convert", "a.jsonl")[1] != ""
    loaded = datasets.Dataset.from_parquet("b.parquet", cache_dir=str(tmp_path))
    assert loaded[1].get("chosen") == rows[1].get("chosen")


def test_a_kept_column_gets_a_type_that_fits_all_its_rows(prefpad, tmp_path, notices):
    columns = {
        "late": [None, "x"],
        "number": [1, 2.5],
        "mixed": [1, "x"],
        "empty": [{}, {}],
        "meta": [{"a": 1}, {"b": "x"}],
    }
    write_rows(tmp_path / "a.jsonl", [row(**{name: both[at] for name, both in columns.items()}) for at in (0, 1)])
    assert prefpad("convert", "a.jsonl", "--keep-columns", "all", "-o", "b.parquet")[0] == 0
    found = storage.pq.read_table("b.parquet").to_pydict()
    assert (found["late"], found["number"], found["mixed"]) == ([None, "x"], [1, 2.5], ["1", '"x"'])
    assert found["meta"] == [{"a": 1, "b": None}, {"a": None, "b": "x"}]
    assert notices().count('"mixed" is kept as JSON text') == 1


def test_text_and_chat_cannot_share_a_parquet_file(prefpad, tmp_path):
    write_rows(tmp_path / "a.jsonl", [row(), CHAT])
    status, _, err = prefpad("convert", "a.jsonl", "-o", "b.parquet")
    assert (status, "Write .jsonl" in err, (tmp_path / "b.parquet").exists()) == (1, True, False)


def test_all_keeps_the_columns_that_the_layout_does_not_read(prefpad, tmp_path):
    first = {"instruction": "Q", "input": "", "chosen": "yes", "rejected": "no", "topic": "t"}
    write_rows(tmp_path / "a.jsonl", [first, {**first, "late": 7}])
    found = list(map(json.loads, prefpad("convert", "a.jsonl", "--keep-columns", "all")[1].splitlines()))
    assert found == [{**CHAT, "topic": "t"}, {**CHAT, "topic": "t", "late": 7}]
    assert load_pairs("a.jsonl", keep_columns="all").to_list() == [{**found[0], "late": None}, found[1]]
