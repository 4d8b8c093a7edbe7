"""A `split` column divides the data as files and folders do."""

import pytest
from datasets import ClassLabel, Dataset, DatasetDict

from prefpad import PrefPadError, load_pairs
from prefpad.data import open_source
from tests.data.samples import ROW, converted, read, write
from tests.data.test_recipe_sources import picked
from tests.trainers.twins import build

SPLITS = ["test", "train", "train", "val"]
ROWS = [{**ROW, "prompt": f"Q{number}", "split": split} for number, split in enumerate(SPLITS)]
SOURCES = {
    "file": lambda: write("a.jsonl", ROWS),
    "table": lambda: write("a.csv", "Split,prompt,chosen,rejected\n Test,Q0,a,b\nTRAIN,Q1,a,b\n,Q2,a,b\nval,Q3,a,b\n"),
    "folder": lambda: write("data/train.jsonl", ROWS) and "data",
    "classes": lambda: Dataset.from_list(ROWS).cast_column("split", ClassLabel(names=["train", "val", "test"])),
    "splits": lambda: DatasetDict(train=Dataset.from_list(ROWS)),
    "stream": lambda: Dataset.from_list(ROWS).to_iterable_dataset(),
}


def prompts(source, **options):
    return [pair["prompt"] for pair in load_pairs(source, **options)]


@pytest.mark.parametrize("kind", SOURCES)
def test_held_out_rows_are_read_only_when_they_are_asked_for(kind, caplog):
    source = SOURCES[kind]()
    assert prompts(source) == prompts(source, split="train") == ["Q1", "Q2"]
    assert '"val"' in caplog.text
    assert (prompts(source, split="test"), prompts(source, split="val")) == (["Q0"], ["Q3"])
    assert len(prompts(source, columns="split=")) == 4


def test_a_column_that_first_appears_late_holds_its_rows_out_too(caplog):
    assert len(read(write("a.jsonl", [ROW] * 150 + ROWS))) == 152
    assert 'the rows of the split "test" are left out' in caplog.text


@pytest.mark.parametrize("column", ["Data Split", "split_name", "set", "subset", "fold", "metadata"])
def test_the_column_may_have_another_usual_name(column):
    cells = [{"split": split} if column == "metadata" else split for split in SPLITS]
    write("a.jsonl", [{**ROW, "prompt": f"Q{number}", column: cell} for number, cell in enumerate(cells)])
    assert (prompts("a.jsonl"), prompts("a.jsonl", split="test")) == (["Q1", "Q2"], ["Q0"])


@pytest.mark.parametrize(
    ("column", "value", "kept"), [("split", "held-out", 1), ("split", "devtest", 1), ("subset", "web dev", 2)]
)
def test_a_value_holds_a_row_out_unless_it_may_be_a_topic(column, value, kept):
    assert len(read(write("a.jsonl", [{**ROW, column: "train"}, {**ROW, column: value}]))) == kept


def test_any_column_can_be_named_and_one_that_names_no_held_out_rows_divides_nothing():
    write("a.jsonl", [{**ROW, "use": split, "split": topic} for split, topic in (("train", "maths"), ("dev", "code"))])
    assert len(converted("a.jsonl")) == 2
    assert len(converted("a.jsonl", "--columns", "split=use")) == 1


def test_the_splits_have_their_own_fingerprints_and_a_wrong_name_is_refused():
    write("a.jsonl", ROWS)
    assert len({open_source("a.jsonl", split=split).fingerprint() for split in SPLITS}) == 3
    with pytest.raises(PrefPadError, match=r'no split "dev".* "test", "train", "val"'):
        open_source("a.jsonl", split="dev")


def test_a_recipe_evaluates_on_the_test_rows_and_never_trains_on_them():
    write("a.jsonl", ROWS)
    expected = ["a.jsonl (train)", "a.jsonl (test)"]
    assert picked(dataset_name="a.jsonl") == picked(dataset_name="a.jsonl", eval_dataset_name="a.jsonl") == expected
    with pytest.raises(PrefPadError, match="no training split"):
        picked(dataset_name=write("b.jsonl", ROWS[:1]))


def test_a_trainer_that_is_given_one_file_for_both_evaluates_on_its_held_out_rows(tmp_path):
    write("a.jsonl", ROWS)
    trainer = build(tmp_path / "run", with_={"train_dataset": "a.jsonl", "eval_dataset": "a.jsonl"})
    assert [list(data["origin_number"]) for data in (trainer.train_dataset, trainer.eval_dataset)] == [[2, 3], [1]]
