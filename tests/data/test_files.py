import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from xopen import xopen

from prefpad import PrefPadError, load_pairs
from prefpad.data import files, json_rows, open_source
from prefpad.data.counts import RowCounts
from tests.data.samples import CHAT, ROW, assistant, converted, read, system, user, write

ROWS = [
    {"prompt": "The café is, they say,", "chosen": " open “late”.", "rejected": " shut; sorry"},
    {"prompt": 'Two lines\nand a "quote"', "chosen": "007", "rejected": "NA"},
    {"prompt": "Two and two?", "chosen": "4", "rejected": "null"},
]


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(
        [rows[0], *(map(row.get, rows[0]) for row in rows)]
    )
    return text.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
FORMATS = {"a.jsonl": LINES, "a.json": ARRAY, "a.csv": table(), "a.tsv": table(delimiter="\t")}
SAVINGS = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
@pytest.mark.parametrize("name", FORMATS)
def test_a_file_reads_the_same_however_it_was_saved(name, save):
    assert read(write(name, save(FORMATS[name]))) == ROWS


SPELLINGS = {
    "array.jsonl": ARRAY,
    "lines.json": LINES,
    "lines.txt": LINES,
    "joined.jsonl": LINES.replace("\n", "\n\ufeff", 1),
    "spread.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "one-line.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    "pandas.json": pd.DataFrame(ROWS).to_json(),
    "pandas.csv": pd.DataFrame(ROWS).to_csv(),
    "semicolons.csv": table(delimiter=";"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Export, May;;\n;;\n" + table(delimiter=";") + ";;\n",
    "header.csv": table().replace("prompt,chosen,rejected", " Prompt ,CHOSEN, Rejected"),
    "spaced-header.csv": table().replace("prompt,chosen,rejected", "prompt, chosen, rejected"),
    "quoted.txt": table(quoting=csv.QUOTE_ALL),
    "unpacked.jsonl.gz": LINES,
    "export.xls": table(delimiter="\t"),
    "a.parquet": pd.DataFrame(ROWS).to_parquet(),
    "parquet.bin": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_of_a_format_read_the_same(name):
    assert read(write(name, SPELLINGS[name])) == ROWS


@pytest.mark.parametrize("name", ["a.arrow", "a.feather", "a.bin"])
def test_feather_files_are_read(name):
    pd.DataFrame(ROWS).to_feather(name)
    assert read(name) == ROWS


@pytest.mark.parametrize("name", FORMATS)
def test_zstandard_is_unpacked_and_a_cut_file_is_refused(name):
    with xopen(f"{name}.zst", "wb", threads=0) as file:
        file.write(FORMATS[name].encode())
    packed = Path(f"{name}.zst").read_bytes()
    assert read(f"{name}.zst") == read(write(name, packed)) == ROWS
    with pytest.raises(PrefPadError, match="Cannot read"):
        read(write(name, packed[:-8]))


ENCODED = {
    "cp1252": "Café",
    "cp1251": "Привет",
    "gbk": "你好",
    "shift_jis": "こんにちは",
    "utf-16": "é",
    "utf-16-le": "a",
}


@pytest.mark.parametrize("encoding", ENCODED)
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_another_encoding_is_read_only_when_it_is_named(name, encoding):
    rows = [ROW, {**ROW, "rejected": ENCODED[encoding]}]
    lines = "\n" + "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    write(name, (table(rows) if name == "a.csv" else lines).encode(encoding))
    with pytest.raises(PrefPadError, match=f"{name}, line {1 if '16' in encoding else 3}: .* --encoding"):
        read(name)
    assert load_pairs(name, encoding=encoding).to_list() == converted(name, "--encoding", encoding) == rows


def test_the_encoding_is_checked_and_is_part_of_the_fingerprint():
    write("a.csv", table().encode("cp1252"))
    assert (
        open_source("a.csv", encoding="cp1252").fingerprint() != open_source("a.csv", encoding="cp1251").fingerprint()
    )
    for unknown in ("ansi 2", "hex"):
        with pytest.raises(PrefPadError, match=f'--encoding is "{unknown}"'):
            converted("a.csv", "--encoding", unknown)


@pytest.mark.parametrize("text", ["é\x01\x02\x03\x00", "Ã© \x1b$B$3$s\x1b(B", 'é<meta charset="koi8-r">', "+AGEAYgBj-"])
def test_odd_text_in_utf_8_is_not_taken_for_another_encoding(text):
    rows = [{**ROW, "chosen": text}]
    assert read(write("a.csv", table(rows))) == rows


def test_conversations_survive_a_trip_through_datasets_and_csv():
    call = {"type": "function", "function": {"name": "f", "arguments": {"at": [1.5, -2.0], "tags": ["a", "b c"]}}}
    prompt = [system("It's \"nan\" 'a' 'b'"), user("array([1 2], dtype=int)\n\\")]
    rows = [{**CHAT, "prompt": prompt, "chosen": [{**assistant(""), "tool_calls": [call]}]}]
    Dataset.from_list(rows).to_csv("a.csv")
    assert read("a.csv") == rows


def test_lists_of_replies_survive_a_trip_through_datasets_and_csv():
    Dataset.from_list([{"prompt": "Q", "responses": ["x", "y", "z"], "scores": [-1, 20, None]}]).to_csv("a.csv")
    assert read("a.csv") == [{"prompt": "Q", "chosen": "y", "rejected": "x"}]


def test_a_space_after_every_comma_is_part_of_the_comma(caplog):
    assert read(write("a.csv", 'prompt, chosen, rejected\nQ, "x, y", z\n')) == [
        {"prompt": "Q", "chosen": "x, y", "rejected": "z"}
    ]
    assert "spaces after" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        'prompt, chosen, rejected\nQ,"x, y", z\n',
        'prompt,chosen,rejected\nQ, "x, y", z\n',
        '"prompt", "chosen", "rejected"\n"Q", "x, y", z\n',
    ],
)
def test_quoted_cells_do_not_hide_the_spaces_after_commas(text):
    assert read(write("a.csv", text)) == [{"prompt": "Q", "chosen": "x, y", "rejected": "z"}]


def test_an_empty_cell_is_a_missing_prompt():
    counts = RowCounts()
    assert len(list(open_source(write("a.csv", table([ROW, {**ROW, "prompt": ""}]))).examples(counts))) == 1
    assert counts.skipped.describe() == "1 missing prompt (a.csv, line 3)"


def test_spaces_that_open_replies_are_kept_under_a_header_without_any():
    assert read(write("a.csv", table([ROW]))) == [ROW]


def test_conversations_survive_a_trip_through_pandas_and_csv():
    assert read(write("a.csv", pd.DataFrame([CHAT]).to_csv(index=False))) == [CHAT]


@pytest.mark.parametrize("row", [CHAT, {**ROW, "examples": [{"a": 1}]}, {"chosen_ids": [1, 2], "rejected_ids": [1, 3]}])
def test_a_lone_row_is_not_taken_for_a_wrapper_or_for_columns(row):
    assert [found.values for found in open_source(write("a.jsonl", [row])).rows()] == [row]


@pytest.mark.parametrize(
    ("name", "text", "places"),
    [
        ("a.jsonl", "\n" + LINES, ["line 2", "line 3", "line 4"]),
        ("a.json", ARRAY, ["line 2", "line 7", "line 12"]),
        ("a.json", json.dumps(ROWS), ["line 1", "row 1", "row 2"]),
        ("a.csv", "Title\n" + table(), ["line 3", "line 4", "line 6"]),
    ],
)
def test_rows_know_where_they_start(name, text, places):
    assert [str(row.origin) for row in open_source(write(name, text)).rows()] == [f"{name}, {at}" for at in places]


def test_a_dropped_title_is_said_once(caplog):
    source = open_source(write("a.csv", "My export\n" + table()))
    assert read(source) == read(source) == ROWS
    assert caplog.messages == [
        "a.csv: the header is on line 2; the text above it is left out.",
    ]


GOOD = json.dumps(ROW) + "\n"
HEADER = "prompt,chosen,rejected\n"
BROKEN = {
    "string.jsonl": (GOOD + '{"prompt": "cut\n' + GOOD, "line 2: not valid JSON. The line ends inside a string"),
    "brace.jsonl": (GOOD + GOOD[:-2] + "\n" + GOOD, "line 2: not valid JSON. .* on line 3"),
    "list.jsonl": (GOOD + '"text"\n', "line 2: the row is the text"),
    "twice.jsonl": ('{"chosen": "a", "chosen": "b"}', 'line 1: the key "chosen" appears twice'),
    "deep.jsonl": (GOOD + '{"a":' + "[" * 70 + "]" * 70 + "}", "line 2: .* limit of 64 levels"),
    "deeper.jsonl": ('{"a":' + "[" * 100_000, "line 1: .* limit of 64 levels"),
    "digits.jsonl": ('{"a":' + "9" * 5000 + "}", "line 1: a number has too many digits"),
    "cut.json": ("[\n" + GOOD, "line 3: the file ends before"),
    "comma.json": ("[\n" + GOOD + GOOD + "]", "line 3: .* comma is missing"),
    "splits.json": (json.dumps({"train": [ROW], "test": [ROW]}), "several lists of rows"),
    "cells.csv": (HEADER + "a,b,c\na,b,c,d\n", "line 3: the row has 4 cells"),
    "quote.csv": (HEADER + 'a,"b,c\na,b,c\n', "line 2: a quoted cell is not closed"),
    "names.csv": ("prompt,chosen,chosen,rejected\n", 'line 1: two columns are named "chosen"'),
    "mixed.jsonl": (LINES.encode() + LINES.encode("cp1252"), "line 4: this is not UTF-8"),
    "damaged.csv": (HEADER.encode() + "a,b,é".encode()[:-1], "line 2: this is not UTF-8"),
    "wide.csv": (HEADER[:-1] + "".join(f",c{n}" for n in range(50_000)) + "\na,b,c\n", "line 1: .* 1000 columns"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "Cannot read"),
    "cut.parquet": (b"PAR1 and no more", "Cannot read"),
    "book.xlsx": (b"PK\x03\x04", "Save the sheet as CSV"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "empty.jsonl": ("", "has no rows"),
    "header.csv": (HEADER, "has no rows"),
    "useless.csv": (HEADER + "a,b,b\n", r"no usable pair.* 1 identical replies \(useless.csv, line 2\)"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_place_and_cause(name):
    content, complaint = BROKEN[name]
    with pytest.raises(PrefPadError, match=complaint) as caught:
        read(write(name, content))
    assert name in str(caught.value)


@pytest.mark.parametrize("ending", ["", '"}\n'])
def test_a_row_past_the_size_limit_is_refused(ending, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARS", 1000)
    with pytest.raises(PrefPadError, match="line 2: the row is longer than the limit"):
        read(write("a.jsonl", GOOD + '{"prompt": "' + "x" * 2000 + ending))


def test_a_cell_may_be_longer_than_the_csv_module_allows_by_default():
    rows = [{**ROW, "prompt": "x" * 200_000}]
    assert read(write("a.csv", table(rows))) == rows


def test_a_wrong_byte_is_found_by_its_line_in_a_later_block(monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 256)
    with pytest.raises(PrefPadError, match="line 21: this is not UTF-8"):
        read(write("a.jsonl", (GOOD * 20 + LINES).encode("cp1252")))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("blocks")


TEXT = st.text('ab é𝄞\u2028\n\t,;"\\[]{}', max_size=8).map("x{}".format)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.fixed_dictionaries(dict.fromkeys(ROW, TEXT)), min_size=1, max_size=4), st.integers(8, 40))
def test_any_text_survives_any_block_boundary(folder, rows, block_bytes):
    spelled = {
        "a.json": json.dumps(rows, indent=1),
        "b.json": json.dumps(rows, ensure_ascii=False),
        "a.csv": table(rows),
    }
    with mock.patch.object(files, "BLOCK_BYTES", block_bytes):
        for name, text in spelled.items():
            assert [row.values for row in open_source(write(folder / name, text)).rows()] == rows


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_memory_does_not_grow_with_the_rows(name, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 4096)
    rows = [{**ROW, "prompt": "x" * 2000}] * 1500
    source = open_source(write(name, {"a.jsonl": rows, "a.json": json.dumps(rows), "a.csv": table(rows)}[name]))
    tracemalloc.start()
    count = sum(1 for _ in source.pairs_only().examples(RowCounts()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 1500
    assert peak < 1_000_000
