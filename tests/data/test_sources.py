import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
from datasets import Dataset, DatasetDict
from torch.utils.data import DataLoader
from xopen import xopen

from prefpad import PrefPadError, load_pairs
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from tests.data.samples import CHAT, ROW, assistant, read, write

REAL_DATA = Path(__file__).parents[3] / "shared" / "data"


def numbered(*numbers):
    return [{**ROW, "prompt": f"Q{number}"} for number in numbers]


@pytest.mark.parametrize("source", ["data", Path("data"), "data/part*", "data/**/*.jsonl"])
def test_a_folder_or_glob_is_read_in_natural_order(source):
    for number in (10, 2, 1):
        write(f"data/part{number}.jsonl", numbered(number))
    write("data/README.md", "Notes")
    write("data/.cache/old.jsonl", numbered(0))
    assert read(source) == numbered(1, 2, 10)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train.jsonl", "test.jsonl"),
        ("hh_train.jsonl", "hh-test.jsonl"),
        ("train/0.jsonl", "test/0.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("latest.jsonl", "test.jsonl"),
        ("trainset.jsonl", "testset.jsonl"),
        ("hhTrainData.jsonl", "hhTESTSET.jsonl"),
        ("pairs.jsonl", "holdout.jsonl"),
    ],
)
def test_the_splits_of_a_folder_are_kept_apart(train, test, caplog):
    write(f"eval/{train}", numbered(1))
    write(f"eval/{test}", numbered(2))
    assert sorted(open_source("eval").splits) == ["test", "train"]
    assert 'reading "train"' in caplog.text
    assert read("eval") == read("eval/**") == numbered(1)
    assert read("eval", split="test") == numbered(2)


def test_a_file_outside_every_split_is_reported(caplog):
    write("data/train.jsonl", numbered(1))
    write("data/extra.jsonl", numbered(2))
    assert read("data") == numbered(1)
    assert "left out" in caplog.text and "extra.jsonl" in caplog.text


def test_every_file_of_a_folder_is_read_or_named(caplog):
    write("data/part1.jsonl", numbered(1))
    with xopen("data/part2.jsonl.zst", "wt", threads=0) as file:
        json.dump(numbered(2), file)
    os.symlink("nowhere", "data/part3.jsonl")
    for name in ("part4.jsonl.lz4", "notes.xlsx", "README.md"):
        write(f"data/{name}", "other")
    assert read("data") == numbered(1, 2)
    assert caplog.messages == [
        'data: reading "data/part1.jsonl", "data/part2.jsonl.zst".',
        'data: left out "data/notes.xlsx" (a spreadsheet beside other data); "data/part3.jsonl" (it cannot be opened); '
        '"data/part4.jsonl.lz4" (not a known format).',
    ]


@pytest.mark.parametrize("name", ["train.jsonl.lz4", "pairs.pkl"])
def test_test_data_does_not_stand_in_for_training_data_that_cannot_be_read(name):
    write(f"data/{name}", "other")
    write("data/test.jsonl", numbered(2))
    with pytest.raises(PrefPadError, match=f"data/{name}"):
        open_source("data")
    assert read("data", split="test") == numbered(2)


def test_only_data_files_make_a_split(caplog):
    for name in ("train.py", "test_plot.png", "training_notes.txt"):
        write(f"data/{name}", "other")
    write("data/pairs.jsonl", numbered(1))
    assert read("data") == numbered(1)
    assert caplog.messages[1:] == ['data: left out "data/training_notes.txt" (not a known format).']


def test_a_benchmark_is_read_without_a_split(caplog):
    write("two/data/test-00000-of-00001.jsonl", numbered(2))
    assert read("two") == numbered(2)
    assert "no training split" in caplog.text
    write("one/data/filtered-00000-of-00001.jsonl", numbered(1))
    write("one/data/raw-00000-of-00001.jsonl", numbered(1, 3))
    assert read("one") == numbered(1)


@pytest.mark.parametrize(
    "copies",
    [
        ["train.csv", "train.json", "train.jsonl.gz"],
        ["csv/train.csv", "parquet/train.parquet"],
        ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"],
    ],
)
def test_a_split_in_several_formats_is_read_once(copies, caplog):
    for name in ("train.jsonl", *copies):
        write(f"set/{name}", numbered(1))
    assert read("set") == numbered(1)
    assert all(f"set/{name}" in caplog.messages[-1] for name in copies)
    assert "(another form of set/train.jsonl)" in caplog.messages[-1]


@pytest.mark.parametrize(
    "names",
    [("a.jsonl", "b.json"), ("en/a.jsonl", "fr/a.json"), ("a-00000-of-00002.jsonl", "a-00001-of-00002.json")],
)
def test_different_files_may_have_different_formats(names):
    for number, name in enumerate(names):
        write(f"data/{name}", numbered(number))
    assert read("data") == numbered(0, 1)


@pytest.mark.parametrize("option", ["config", "data_dir"])
def test_a_subfolder_can_be_picked(option):
    write("data/helpful/train.jsonl", numbered(1))
    write("data/harmless/train.jsonl", numbered(2))
    assert read("data", **{option: "helpful"}) == numbered(1)


def test_standard_input_can_be_read_again_and_is_named_in_messages(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"prompt,chosen,rejected\nQ1, blue., green.\n")))
    source = open_source("-")
    assert read(source) == read(pickle.loads(pickle.dumps(source))) == numbered(1)
    assert str(next(source.rows()).origin) == "standard input, line 2"


def test_a_pipe_is_read_like_the_file_that_it_carries():
    content = Path(write("a.jsonl", numbered(1))).read_bytes()
    reading, writing = os.pipe()
    with open(reading), open(writing, "wb") as pipe:
        pipe.write(content)
        pipe.close()
        source = open_source(f"/dev/fd/{reading}")
    assert read(source) == numbered(1)
    assert source.fingerprint() == open_source("a.jsonl").fingerprint()


def test_saved_and_loaded_datasets_are_read():
    splits = DatasetDict(train=Dataset.from_list(numbered(1)), test=Dataset.from_list(numbered(2)))
    splits.save_to_disk("saved")
    assert read(splits) == read("saved") == read("saved/train") == read(splits["train"]) == numbered(1)
    assert read(splits, split="test") == read("saved", split="test") == numbered(2)


def test_a_datasets_order_and_transform_are_kept():
    dataset = Dataset.from_list(numbered(1, 2, 3)).select([2, 0])
    assert read(dataset.with_format("numpy")) == numbered(3, 1)
    renamed = dataset.with_transform(lambda batch: {**batch, "prompt": [f"{text}0" for text in batch["prompt"]]})
    assert read(renamed) == numbered(30, 10)


@pytest.mark.parametrize("streaming", [False, True])
def test_keys_that_arrow_filled_in_are_removed(streaming):
    calls = [[{"type": "function", "function": {"name": "f", "arguments": args}}] for args in ({"a": 1}, {"b": "x"})]
    rows = [{**CHAT, "chosen": [{**assistant(""), "tool_calls": call}]} for call in calls]
    dataset = Dataset.from_list(rows)
    assert read(dataset.to_iterable_dataset() if streaming else dataset) == rows


@pytest.mark.parametrize(
    ("source", "options", "complaint"),
    [
        ("data/pairs.jsnol", {}, "Did you mean data/pairs.jsonl"),
        ("dta/pairs.jsonl", {}, "There is no file"),
        ("pairs", {}, "There is no file"),
        ("data/other", {}, "hf://datasets/data/other"),
        (Path("owner/name"), {}, "There is no file"),
        ("data/*.csv", {}, "Found no"),
        ("", {}, "path is empty"),
        ("data/pairs.jsonl", {"split": "test"}, "Leave `split` out"),
        ("data/pairs.jsonl", {"config": "x"}, 'no config "x"'),
        ("data/pairs.jsonl", {"revision": "v1"}, 'no revision "v1"'),
        ("hf://datasets/owner/name@v1", {"revision": "v2"}, "Leave one out"),
        ("hf://datasets/owner/name@", {}, "Write hf://datasets/owner/name"),
        ([ROW], {}, "Dataset.from_list"),
    ],
)
def test_a_wrong_source_is_refused_without_asking_the_hub(source, options, complaint):
    write("data/pairs.jsonl", [ROW])
    with pytest.raises(PrefPadError, match=complaint):
        open_source(source, **options)


def test_a_hub_name_is_loaded_with_its_config_and_split(mocker):
    splits = DatasetDict({name: Dataset.from_list(numbered(name)) for name in ("train_prefs", "train_sft")})
    load = mocker.patch.object(datasets, "load_dataset", return_value=splits)
    assert read("owner/name-v0.1", config="en", split="train_prefs") == numbered("train_prefs")
    load.assert_called_once_with("owner/name-v0.1", "en", streaming=False)
    for split in (None, "test"):
        with pytest.raises(PrefPadError, match='one of "train_prefs", "train_sft"'):
            open_source("owner/name", split=split)


def test_a_hub_split_may_be_a_slice(mocker):
    whole = Dataset.from_list(numbered(1, 2))
    load = mocker.patch.object(datasets, "load_dataset", side_effect=[DatasetDict(train=whole), whole.select([0])])
    assert read("hf://datasets/owner/name", split="train[:1]") == numbered(1)
    load.assert_called_with("owner/name", None, split="train[:1]", streaming=False)


@pytest.mark.parametrize(
    ("source", "options", "passed"),
    [
        ("owner/name", {"data_dir": "en", "revision": "v1"}, {"data_dir": "en", "revision": "v1"}),
        ("hf://datasets/owner/name@refs/pr/2/en/", {}, {"data_dir": "en", "revision": "refs/pr/2"}),
        ("hf://datasets/owner/name/en/a.parquet", {"revision": "v1"}, {"data_files": "en/a.parquet", "revision": "v1"}),
        ("hf://datasets/owner/name/en/part*", {}, {"data_files": "en/part*"}),
    ],
)
def test_a_part_or_version_of_a_hub_dataset_can_be_asked_for(source, options, passed, mocker):
    load = mocker.patch.object(datasets, "load_dataset", return_value=DatasetDict(train=Dataset.from_list([ROW])))
    assert list(load_pairs(source, **options)) == [ROW]
    load.assert_called_once_with("owner/name", None, streaming=False, **passed)


def test_a_hub_dataset_that_is_a_script_is_read_from_its_parquet_copy(mocker, caplog):
    refusal = RuntimeError("Dataset scripts are no longer supported, but found a.py")
    load = mocker.patch.object(datasets, "load_dataset", side_effect=[refusal, {"train": Dataset.from_list([ROW])}])
    assert read("openai/summarize_from_feedback") == [ROW]
    assert load.call_args.kwargs == {"streaming": False, "data_dir": "comparisons", "revision": "refs/convert/parquet"}
    assert "Parquet copy" in caplog.text


def test_a_hub_failure_keeps_its_cause(mocker):
    mocker.patch.object(datasets, "load_dataset", side_effect=ConnectionError("offline"))
    with pytest.raises(PrefPadError, match="Hub failed: offline"):
        load_pairs("owner/name")


def test_a_stream_that_breaks_off_is_an_error():
    def rows():
        yield ROW
        raise ConnectionError("reset")

    with pytest.raises(PrefPadError, match="reset"):
        read(datasets.IterableDataset.from_generator(rows))


@pytest.mark.filterwarnings("ignore")
def test_a_stream_loses_no_shard_to_dataloader_workers():
    stream = load_pairs(Dataset.from_list(numbered(*range(8))).to_iterable_dataset(num_shards=4))
    assert list(DataLoader(stream, batch_size=None, num_workers=2)) == numbered(*range(8))


def test_a_source_can_be_pickled_and_read_again():
    source = open_source(write("a.jsonl", [{"q": "Q1", **ROW}]), columns="prompt=q")
    assert open_source(source) is source
    assert read(source) == read(pickle.loads(pickle.dumps(source))) == numbered(1)


def test_a_files_fingerprint_follows_content_and_columns_only():
    first = open_source(write("a.jsonl", numbered(1))).fingerprint()
    assert open_source(write("b/c.jsonl", numbered(1))).fingerprint() == first
    assert open_source("a.jsonl", columns="system=").fingerprint() != first
    assert open_source(write("a.jsonl", numbered(2))).fingerprint() != first


def test_a_datasets_fingerprint_follows_content_only():
    rows = [{**CHAT, "chosen": [assistant("x" * size)], "margin": size or None} for size in range(6)]
    whole = Dataset.from_list(rows)
    same = [
        Dataset.from_list(rows[:3]),
        whole.select(range(3)),
        Dataset.from_list(rows[::-1]).select([5, 4, 3]),
        datasets.concatenate_datasets([whole.select([0]), whole.select([1, 2])]),
    ]
    assert len({open_source(dataset).fingerprint() for dataset in same}) == 1
    assert open_source(whole.select([0, 2, 1])).fingerprint() != open_source(same[0]).fingerprint()


def test_reading_a_file_imports_no_heavy_library():
    code = (
        "import sys; from prefpad.data import open_source; list(open_source('a.jsonl').rows());"
        "print({'torch', 'trl', 'datasets'} & set(sys.modules))"
    )
    write("a.jsonl", [ROW])
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="needs the public data in ../shared/data")
@pytest.mark.parametrize(
    ("name", "rows", "empty", "identical", "chat"),
    [
        ("hh-helpful.jsonl", 1799, 3, 1, False),
        ("ultrafeedback-flat.jsonl", 897, 2, 2, False),
        ("qa-feedback-pairs.jsonl.gz", 2310, 0, 0, False),
        ("ultrafeedback-binarized-messages.jsonl", 16, 0, 0, True),
        ("orca-openai-dpo.jsonl", 284, 0, 0, True),
        ("orca-style-zh.jsonl", 499, 0, 0, True),
        ("sharegpt-dpo-en.json", 300, 0, 0, True),
        ("alpaca-preference.json", 1100, 0, 6, True),
    ],
)
def test_public_data_reads_with_no_options(name, rows, empty, identical, chat, caplog):
    counts = RowCounts()
    pairs = list(open_source(REAL_DATA / name).pairs_only().examples(counts))
    assert (counts.rows, len(pairs)) == (rows, rows - empty - identical)
    assert (counts.skipped.counts["empty reply"], counts.skipped.counts["identical replies"]) == (empty, identical)
    assert all(pair.prompt and isinstance(pair.prompt, list) == chat for pair in pairs)
    assert not caplog.messages
