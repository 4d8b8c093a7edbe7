"""A cache is reused while tokenizer, source and settings match in content, and only then."""

import json
import os
import shutil

import numpy as np
import pytest
from datasets import ClassLabel, Dataset
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from prefpad import PrefPadError
from prefpad.data import open_source
from prefpad.encode import prepared as prepared_module
from prefpad.encode.manifest import tokenizer_fingerprints
from prefpad.encode.prepared import is_prepared, open_prepared, prepare_cached, prepare_into
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.store import load_reference, save_reference
from prefpad.encode.table import check_vocabulary, ids_fingerprint
from prefpad.models.tokenizers import separate_pad_from_eos
from tests.encode import samples
from tests.encode.samples import chat, plain, real_tokenizer, turns, write_rows
from tests.tiny import TEMPLATE, VOCAB, text_pairs, tiny_tokenizer

SETTINGS = EncodeSettings(max_length=16)
ROWS = [*text_pairs(8), plain("why", " a", " a")]


@pytest.fixture
def file(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", ROWS)


@pytest.fixture
def folder(file, tmp_path, tokenizer):
    return prepare_into(tmp_path / "out", open_source(file), tokenizer, SETTINGS, reopen={"source": str(file)}).folder


def edited(change):
    spec = json.loads(tiny_tokenizer().backend_tokenizer.to_str())
    change(spec["model"])
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(spec)), **roles)


def swap_two_ids(model):
    model["vocab"]["x"], model["vocab"]["z"] = model["vocab"]["z"], model["vocab"]["x"]


def lowercasing():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def with_added_token():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["cat dog"])
    return tokenizer


@pytest.mark.parametrize(
    ("part", "build"),
    [
        ("vocabulary", lambda: edited(swap_two_ids)),
        ("merges", lambda: edited(lambda model: model["merges"].pop())),
        ("normalizer", lowercasing),
        ("special tokens", with_added_token),
        ("special tokens", lambda: tiny_tokenizer("<s> $A")),
        ("special tokens", lambda: tiny_tokenizer(eos_token="<|tool|>")),
        ("special tokens", lambda: tiny_tokenizer(split_special_tokens=True)),
        ("chat template", lambda: tiny_tokenizer(chat_template=TEMPLATE + " ")),
    ],
)
def test_another_tokenizer_rebuilds_the_cache_and_is_refused_by_a_named_folder(part, build, file, folder, tokenizer):
    prepare_cached(open_source(file), tokenizer, SETTINGS)
    assert not prepare_cached(open_source(file), build(), SETTINGS).reused
    with pytest.raises(PrefPadError, match=rf"the tokenizer differs in its {part}\. "):
        open_prepared(folder, build(), SETTINGS)


@pytest.mark.parametrize(
    "change",
    [{"max_length": 17}, {"max_prompt_length": 3}, {"overlong": "drop"}, {"system_prompt": "a"}, {"as_chat": True}],
)
def test_another_setting_rebuilds_the_cache_and_is_refused_by_a_named_folder(change, file, folder, tokenizer):
    other, ((name, value),) = EncodeSettings(**{"max_length": 16, **change}), change.items()
    prepare_cached(open_source(file), tokenizer, SETTINGS)
    assert not prepare_cached(open_source(file), tokenizer, other).reused
    stored = False if name == "as_chat" else getattr(SETTINGS, name)  # as the data decided
    with pytest.raises(PrefPadError, match=f"`{name}` is {stored!r} there and {value!r} here"):
        open_prepared(folder, tokenizer, other)


def test_an_edit_that_keeps_the_sources_size_and_time_is_noticed(file, folder, tokenizer):
    prepare_cached(open_source(file), tokenizer, SETTINGS)
    before = file.stat()
    file.write_text(file.read_text().replace("cat", "dog"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not prepare_cached(open_source(file), tokenizer, SETTINGS).reused
    with pytest.raises(PrefPadError, match="the content of its source"):
        open_prepared(folder, tokenizer, SETTINGS)


def test_a_dataset_is_known_by_its_rows_and_columns(tokenizer):
    def reused(dataset, **options):
        return prepare_cached(open_source(dataset, **options), tokenizer, SETTINGS).reused

    rows = Dataset.from_list(ROWS)
    assert [reused(rows), reused(Dataset.from_list(ROWS)), reused(rows.shuffle(seed=0))] == [False, True, False]
    assert not reused(rows, columns="chosen=rejected,rejected=chosen")


def test_a_reused_cache_gives_the_same_rows_and_account(file, tokenizer):
    first, again = (prepare_cached(open_source(file), tokenizer, EncodeSettings(np.int64(16))) for _ in range(2))
    assert (first.reused, again.reused) == (False, True)
    assert again.dataset.to_list() == first.dataset.to_list() and again.counts == first.counts
    assert again.counts.cut.counts and again.counts.skipped.counts == {"identical replies": 1}


def test_classes_with_other_names_rebuild_the_cache(tokenizer):
    data = Dataset.from_list([{"prompt": "A", "completion": " cat", "label": 0}])
    for names in (["good", "bad"], ["bad", "good"]):
        source = open_source(data.cast_column("label", ClassLabel(names=names)))
        assert prepare_cached(source, tokenizer, SETTINGS).dataset[0]["label"] == (names[0] == "good")


def test_a_moved_file_reuses_the_cache_and_is_named_as_it_is_now(file, tokenizer):
    prepare_cached(open_source(file), tokenizer, SETTINGS)
    moved = file.rename(file.with_name("moved.jsonl"))
    again = prepare_cached(open_source(moved), tokenizer, SETTINGS)
    assert again.reused and f"{moved}, line 9" in again.counts.describe("")
    with pytest.raises(PrefPadError, match=r"Token id \d+ in .*moved\.jsonl, line 1 is outside .* of 20"):
        check_vocabulary(again.dataset, 20)


def test_the_readers_warnings_are_given_again_when_the_cache_is_reused(tmp_path, tokenizer, notices):
    file = write_rows(
        tmp_path / "a.jsonl", [{"prompt": "Q", "user_prompt_text": "Why is it so?", "chosen": "a", "rejected": "b"}]
    )
    prepare_cached(open_source(file), tokenizer, SETTINGS)
    first = notices()
    assert "user_prompt_text" in first
    assert prepare_cached(open_source(file), tokenizer, SETTINGS).reused
    assert notices() == f"{first}\n{first}"


def test_strict_holds_for_a_reused_cache_but_lets_asked_for_drops_pass(file, tmp_path, tokenizer):
    dropping, clean = EncodeSettings(16, overlong="drop"), write_rows(tmp_path / "clean.jsonl", ROWS[:-1])
    for path in (file, clean):
        assert prepare_cached(open_source(path), tokenizer, dropping).counts.asked_for
    assert prepare_cached(open_source(clean), tokenizer, dropping, strict=True).reused
    with pytest.raises(PrefPadError, match="line 9: identical replies"):
        prepare_cached(open_source(file), tokenizer, dropping, strict=True)


@pytest.mark.parametrize("name", [None, samples.SMOL, samples.GPT2, samples.T5, samples.DISTILBERT, samples.ROBERTA])
@pytest.mark.sweep(2)
def test_a_tokenizer_matches_after_use_a_new_pad_token_and_saving_elsewhere(name, tmp_path):
    tokenizer = real_tokenizer(name, own=True) if name else tiny_tokenizer("<s> $A")
    before = tokenizer_fingerprints(tokenizer)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token or tokenizer.unk_token, "left"
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=8)
    tokenizer.save_pretrained(tmp_path)
    assert tokenizer_fingerprints(tokenizer) == before
    assert tokenizer_fingerprints(AutoTokenizer.from_pretrained(tmp_path)) == before


@pytest.mark.parametrize("name", [samples.SMOL, samples.GPT2])
@pytest.mark.sweep(2)
def test_a_tokenizer_matches_after_a_reward_trainer_parted_its_pad_from_eos(name):
    tokenizer = real_tokenizer(name, own=True)
    separate_pad_from_eos(tokenizer, len(tokenizer))
    assert tokenizer_fingerprints(tokenizer) == tokenizer_fingerprints(real_tokenizer(name))


def test_a_named_folder_opens_elsewhere_without_its_source_and_says_so(file, folder, tokenizer, notices):
    copy = shutil.copytree(folder, folder.with_name("copy"))
    file.unlink()
    assert len(open_prepared(copy, tokenizer, SETTINGS).dataset) == 8
    assert "is not compared with its source" in notices()


def test_a_named_folder_is_replaced_only_on_request(file, folder, tokenizer):
    source, other = open_source(file), EncodeSettings(32)
    with pytest.raises(PrefPadError, match=r"`max_length` is 16 there and 32 here.*--overwrite"):
        prepare_into(folder, source, tokenizer, other)
    open_prepared(folder, tokenizer, SETTINGS).dataset.shuffle(seed=0)  # leaves a file of indices in the folder
    assert list(folder.glob("cache-*"))
    prepare_into(folder, source, tokenizer, other, overwrite=True)
    assert not open_prepared(folder, tokenizer, other).counts.cut.counts and not list(folder.glob("cache-*"))


@pytest.mark.parametrize("name", ["notes.txt", "data.arrow"])
def test_a_folder_of_other_files_is_never_overwritten(name, file, tmp_path, tokenizer):
    theirs = write_rows(tmp_path / "theirs" / name, ROWS)
    assert not is_prepared(theirs.parent)
    for target in (theirs.parent, theirs):
        with pytest.raises(PrefPadError, match="not prepared data"):
            prepare_into(target, open_source(file), tokenizer, SETTINGS, overwrite=True)
    assert list(theirs.parent.iterdir()) == [theirs]


def test_a_source_that_changes_while_it_is_read_is_not_stored(file, tokenizer, mocker):
    write = prepared_module.write_rows
    mocker.patch.object(prepared_module, "write_rows", lambda *args: (write_rows(file, ROWS[:2]), write(*args)))
    with pytest.raises(PrefPadError, match="changed while it was being read"):
        prepare_cached(open_source(file), tokenizer, SETTINGS)
    mocker.stopall()
    assert len(prepare_cached(open_source(write_rows(file, ROWS)), tokenizer, SETTINGS).dataset) == 8


def test_a_folder_replaced_between_checking_and_opening_is_refused(file, folder, tokenizer, mocker):
    def replace_it(*_):
        prepare_into(folder, open_source(file), tokenizer, EncodeSettings(32), overwrite=True)

    mocker.patch.object(prepared_module, "_source_of", replace_it)
    with pytest.raises(PrefPadError, match="prepared anew"):
        open_prepared(folder, tokenizer, SETTINGS)


def test_optional_columns_are_kept_where_a_row_has_them(tmp_path, tokenizer):
    rows = [chat("a", margin=0.5), {**chat("a"), "chosen": turns("assistant:a", "tool:b", "assistant:c")}]
    dataset = prepare_cached(open_source(write_rows(tmp_path / "a.jsonl", rows)), tokenizer, SETTINGS).dataset
    assert list(dataset["margin"]) == [0.5, None] and dataset[0]["prompt_key"] == dataset[1]["prompt_key"]
    assert list(dataset["chosen_scored"]) == [None, [True, True, False, False, False, False, True, True]]
    assert not {"rejected_scored", "score_chosen", "ref_chosen_logps"} & set(dataset.column_names)
    check_vocabulary(dataset, VOCAB)


def test_the_ids_fingerprint_follows_the_final_ids_alone(file, tokenizer):
    wide, wider, cut = (prepare_cached(open_source(file), tokenizer, EncodeSettings(n)).dataset for n in (64, 99, 16))
    assert ids_fingerprint(wide) == ids_fingerprint(wider) == ids_fingerprint(wide.select([*range(7), 7]))
    others = [cut, wide.shuffle(seed=0), wide.take(7)]
    assert len({ids_fingerprint(dataset) for dataset in (wide, *others)}) == 4


def test_reference_log_probs_come_back_under_their_key_only():
    save_reference("one", logps := np.array([[-1.5, -2.25], [-3.0, -1e-8]], dtype=np.float32))
    assert np.array_equal(load_reference("one"), logps) and load_reference("one").dtype == np.float32
    assert load_reference("two") is None
