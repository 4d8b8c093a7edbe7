"""What users stored with format version 1 opens in every later release. Never write the files in `v1` again."""

import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from prefpad import PrefPadCollator
from prefpad.data import open_source
from prefpad.encode.prepared import open_prepared, prepare_into
from prefpad.encode.saved import RunSettings
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.store import load_reference

SETTINGS = EncodeSettings(max_length=16)
COLUMNS = {
    "prompt_ids": [
        [1, 283, 300, 288],
        [4, 305, 2, 5],
        [1, 294, 306, 300, 303, 301, 300, 288, 295, 293, 300, 302, 291, 297],
    ],
    "chosen_ids": [[295, 293, 300, 291, 2], [298, 2, 6, 302, 2, 5, 303, 2], [298, 2]],
    "rejected_ids": [[294, 2], [292, 2], [292, 2]],
    "chosen_scored": [None, [True, True, False, False, False, False, True, True], None],
    "margin": [0.5, None, None],
    "score_chosen": [2.0, None, None],
    "score_rejected": [1.5, None, None],
    "ref_chosen_logps": [None, -3.5, None],
    "ref_rejected_logps": [None, -1.25, None],
    "length": [9, 12, 16],
    "tokens": [11, 14, 18],
    "prompt_key": [8301275649864808164, 8881389408044395504, 689665393417910996],
    "origin_source": ["pairs.jsonl"] * 3,
    "origin_number": [1, 2, 4],
    "origin_unit": ["line"] * 3,
}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v1", tmp_path / "v1")


@pytest.fixture
def tokenizer(stored):
    return AutoTokenizer.from_pretrained(stored / "tokenizer")


def test_a_prepared_folder_opens_with_every_column_and_its_account(stored, tokenizer):
    prepared = open_prepared(stored / "prepared", tokenizer, SETTINGS)
    assert prepared.dataset.select_columns(list(COLUMNS)).to_dict() == COLUMNS
    counts = prepared.counts
    assert (counts.rows, counts.kept, counts.remarks.counts.total()) == (4, 3, 2)
    assert counts.skipped.describe() == "1 identical replies (pairs.jsonl, line 3)"
    assert counts.cut.describe() == "1 in the prompt, to fit 16 tokens (pairs.jsonl, line 4)"
    assert PrefPadCollator(tokenizer)([prepared.dataset[1]])["completion_mask"].sum(1).tolist() == [4, 2]


def test_a_prepared_folder_still_matches_its_source(stored, tokenizer):
    assert prepare_into(stored / "prepared", open_source(stored / "pairs.jsonl"), tokenizer, SETTINGS).reused


def test_reference_log_probs_open(stored, monkeypatch):
    monkeypatch.setenv("PREFPAD_CACHE", str(stored / "cache"))
    assert load_reference("sample").tolist() == [[-1.5, -2.25, -0.125], [-3, -4.5, -8]]


def test_a_runs_settings_open():
    encoding = EncodeSettings(40, 30, "drop", "Be brief.", as_chat=True, prompt_truncation="middle")
    found = RunSettings.read(Path(__file__).parent / "v1/settings/prefpad_settings.json")
    assert found == RunSettings(encoding, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})
