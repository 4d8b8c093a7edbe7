"""Unpaired data that was stored with format version 2 opens in every later release. Never write `v2` again."""

import shutil
from pathlib import Path

from transformers import AutoTokenizer

from prefpad.encode.prepared import open_prepared
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.store import load_reference

HERE = Path(__file__).parent
COLUMNS = {
    "prompt_ids": [[1, 90, 272, 288, 295], [4, 283, 2, 5]],
    "completion_ids": [[293, 300, 291, 2], [276, 2, 4, 273, 93, 2, 5, 284, 2]],
    "completion_scored": [None, [True, True, False, False, False, False, False, True, True]],
    "label": [True, False],
    "length": [9, 13],
    "tokens": [9, 13],
    "prompt_key": [7258221381912010881, 3558679388107572544],
    "origin_source": ["unpaired.jsonl", "unpaired.jsonl"],
    "origin_number": [1, 2],
    "origin_unit": ["line", "line"],
}


def test_a_prepared_folder_opens_with_every_column_and_its_account():
    tokenizer = AutoTokenizer.from_pretrained(HERE / "v1" / "tokenizer")
    prepared = open_prepared(HERE / "v2" / "prepared", tokenizer, EncodeSettings(max_length=16))
    assert prepared.dataset.to_dict() == COLUMNS
    assert "gave 2 examples. Skipped: 1 no label given (unpaired.jsonl, line 3)" in prepared.counts.describe("a")


def test_reference_log_probs_open(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFPAD_CACHE", str(shutil.copytree(HERE / "v2" / "cache", tmp_path / "cache")))
    assert load_reference("sample").tolist() == [[-1.5, -2.25], [-3, -4.5]]
