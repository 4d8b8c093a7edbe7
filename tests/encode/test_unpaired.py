"""Unpaired data as token ids, and in prepared folders."""

import pytest

from prefpad import PrefPadError
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.data.records import DataKind, Reading
from prefpad.encode.encoder import Encoder
from prefpad.encode.prepared import open_prepared, prepare_cached, prepare_into
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.source import encode_source
from prefpad.encode.table import ids_fingerprint
from tests.encode.samples import encode, write_rows
from tests.tiny import unpaired_rows

SETTINGS = EncodeSettings()


def turn(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def encoded(tmp_path, tokenizer):
    def run(rows, **settings):
        source, counts = open_source(write_rows(tmp_path / "a.jsonl", rows)), RowCounts()
        found = encode_source(source, Encoder(tokenizer, EncodeSettings(**settings)), counts)
        return [each.fitted for each in found], counts

    return run


@pytest.mark.parametrize("settings", [{}, {"as_chat": True, "system_prompt": "red"}, {"seq2seq": True}])
def test_a_reply_has_the_ids_that_it_has_in_a_pair(encoded, tokenizer, settings):
    (pair,), _ = encode([{"prompt": "why the cat", "chosen": " yes a", "rejected": " no"}], tokenizer, **settings)
    (reply,), _ = encoded([{"prompt": "why the cat", "completion": " yes a", "label": False}], **settings)
    assert (reply.prompt.tolist(), reply.replies[0].tolist()) == (pair.prompt.tolist(), pair.replies[0].tolist())
    assert reply.label is False


def test_only_the_assistants_turns_are_scored(encoded, tokenizer):
    turns = [turn("assistant", "one"), turn("user", "why"), turn("assistant", "two")]
    (reply,), _ = encoded([{"prompt": [turn("user", "how")], "completion": turns, "label": True}])
    assert tokenizer.decode(reply.replies[0][reply.masks[0]]) == "one</s>two</s>"


def test_a_long_example_is_cut_and_counted(encoded):
    row = {"prompt_ids": list(range(10, 20)), "completion_ids": list(range(30, 40)), "label": 1}
    (reply,), counts = encoded([row], max_length=8)
    assert (reply.prompt.tolist(), reply.replies[0].tolist()) == ([16, 17, 18, 19], [30, 31, 32, 33])
    assert "gave 1 examples. Cut: 1 in the prompt and reply" in counts.describe("a")
    with pytest.raises(PrefPadError, match="line 1: the example has 20 tokens"):
        encoded([row], max_length=8, overlong="error")
    with pytest.raises(PrefPadError, match='line 2: "label" is missing'):
        encoded([row, {**row, "label": None}])


def test_a_folder_does_not_hand_unpaired_data_to_a_method_for_pairs(tmp_path, tokenizer):
    source = open_source(write_rows(tmp_path / "a.jsonl", unpaired_rows(2)))
    prepare_into(tmp_path / "unpaired", source, tokenizer, SETTINGS)
    with pytest.raises(PrefPadError, match=r"unpaired is unpaired.*PrefPadKTOTrainer"):
        open_prepared(tmp_path / "unpaired", tokenizer, SETTINGS, reading=Reading(DataKind.PAIRS))


def test_a_cache_does_not_hand_unpaired_data_to_a_method_for_pairs(tmp_path, tokenizer):
    source = open_source(write_rows(tmp_path / "a.jsonl", unpaired_rows(4)))
    assert [prepare_cached(source, tokenizer, SETTINGS).reused for _ in range(2)] == [False, True]
    with pytest.raises(PrefPadError, match=r"a\.jsonl is unpaired"):
        prepare_cached(source.pairs_only(), tokenizer, SETTINGS)


def test_the_fingerprint_follows_labels_and_replies(tmp_path, tokenizer):
    def fingerprint(**changes):
        source = open_source(write_rows(tmp_path / "a.jsonl", [{**unpaired_rows(1)[0], **changes}]))
        return ids_fingerprint(prepare_cached(source, tokenizer, SETTINGS).dataset)

    assert len({fingerprint(), fingerprint(id=3), fingerprint(label=False), fingerprint(completion=" a")}) == 3
