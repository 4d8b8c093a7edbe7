"""Plain text: a question gets the chat template, and text that the replies continue does not."""

import pytest
from datasets import Dataset
from trl import DatasetMixtureConfig

from prefpad import PrefPadCollator, PrefPadError, load_pairs
from prefpad.data import open_source
from prefpad.data.records import DataKind, Reading
from prefpad.encode.prepared import open_prepared, prepare_cached, prepare_into
from prefpad.encode.settings import EARLIER_REVISION, EncodeSettings
from prefpad.trainers.mixture import converted
from tests.data import samples
from tests.encode.samples import GPT2, SMOL, encode, plain, real_tokenizer, spelled, turns, write_rows
from tests.trainers.twins import build, parts_of

QUESTION = plain("Why is the sky blue?", "Air scatters blue light.", "It mirrors the sea.")
CONTINUED = plain("The sky is", " blue.", " green.")
EARLIER = EncodeSettings(as_chat=False, revision=EARLIER_REVISION)


def templated(row, tokenizer):
    talk = turns(row["prompt"].strip(), f"assistant:{row['chosen'].strip()}")
    return tokenizer.apply_chat_template(talk, return_dict=False)


def joined(row, tokenizer):
    return tokenizer(row.get("prompt", "") + row["chosen"] + tokenizer.eos_token)["input_ids"]


def chosen_ids(pair):
    return [*pair.prompt.tolist(), *pair.replies[0].tolist()]


def stored_ids(row):
    return [*row["prompt_ids"], *row["chosen_ids"]]


@pytest.mark.parametrize(
    ("row", "oracle"),
    [
        (QUESTION, templated),
        (plain("Why is the sky blue? ", "Air.", "The sea."), templated),
        (plain("Name a colour.\r\n", "Red.", "Ten."), templated),
        (plain("Translate this:", "Bonjour.", "Salut."), templated),
        (plain("write a poem", "Roses are red.", " Sure! No."), templated),
        (plain("天空为什么是蓝色的？", "因为散射。", "因为海。"), templated),
        (plain("Which framework?", ".NET", ".Net Core"), templated),
        (plain("Why is the sky blue?", " Air.", "\n\nThe sea."), templated),
        (plain("Write a poem. ", "Rain falls.", "No."), templated),
        (plain("Mend this:\n```\nx =\n```\n", "Set it to 1.", "No."), templated),
        (CONTINUED, joined),
        (plain("Why?", " he asked.", " she said."), joined),
        (plain("### Instruction:\nName a fruit.\n\n### Response:", "A lime.", "A rock."), joined),
        (plain("USER: Why? ASSISTANT:", "Air.", "The sea."), joined),
        (plain("The sky is ", "blue.", "green."), joined),
        (plain("It was late", ", and dark.", ". We left."), joined),
        (plain("def one():\n", "return 1", "return 2"), joined),
        (plain("### Question:\nWhy?\n\n### Answer:\n", "Air.", "The sea."), joined),
        (plain("\n\nHuman: Why?\n\nAssistant:", " Air.", " The sea."), joined),
        (plain("[INST] Why? [/INST]", "Air.", "The sea."), joined),
        (plain("<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n", "Air.", "The sea."), joined),
        ({"chosen": "天空是蓝色的。", "rejected": "天空是绿色的。"}, joined),
    ],
)
def test_a_question_gets_the_template_and_a_continued_text_does_not(row, oracle):
    tokenizer = real_tokenizer(SMOL)
    (pair,), _ = encode([row], tokenizer)
    assert chosen_ids(pair) == oracle(row, tokenizer)
    batch = PrefPadCollator(tokenizer)([row])
    assert batch["input_ids"][0][batch["attention_mask"][0] == 1].tolist() == oracle(row, tokenizer)


@pytest.mark.parametrize(
    ("usual", "odd", "oracle", "said"),
    [(QUESTION, CONTINUED, templated, "so with the chat template"), (CONTINUED, QUESTION, joined, "replies continue")],
)
def test_a_source_decides_once_and_says_so(usual, odd, oracle, said, tokenizer):
    rows = [odd] * 300 + [usual] * 301
    pairs, counts = encode(rows, tokenizer)
    assert list(map(chosen_ids, pairs)) == [oracle(row, tokenizer) for row in rows]
    ((remark, count),) = counts.remarks.counts.items()
    assert said in remark and count == 601


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": "天空是蓝色的。", "rejected": "天空是绿色的。"},
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"chosen": "Was it late? It was.", "rejected": "Was it late? No."},
    ],
)
def test_whole_texts_stay_whole_once_their_prompt_has_a_column(row, tmp_path):
    tokenizer = real_tokenizer(SMOL)
    source, copy = write_rows(tmp_path / "a.jsonl", [row]), tmp_path / "b.jsonl"
    samples.converted(str(source), "-o", str(copy))
    for data in (source, copy, load_pairs(source)):
        assert chosen_ids(encode(data, tokenizer)[0][0]) == joined(row, tokenizer)


def test_the_setting_overrules_the_data(tokenizer):
    assert chosen_ids(encode([QUESTION], tokenizer, as_chat=False)[0][0]) == joined(QUESTION, tokenizer)
    assert chosen_ids(encode([CONTINUED], tokenizer, as_chat=True)[0][0]) == templated(CONTINUED, tokenizer)
    with pytest.raises(PrefPadError, match="`as_chat` is 'no'"):
        EncodeSettings(as_chat="no")


def test_a_tokenizer_with_no_template_keeps_plain_text():
    tokenizer = real_tokenizer(GPT2)
    (pair,), counts = encode([QUESTION], tokenizer)
    assert chosen_ids(pair) == joined(QUESTION, tokenizer) and not counts.remarks.counts


def test_each_entry_of_a_mixture_decides_for_itself(tmp_path, tokenizer, notices):
    files = [write_rows(tmp_path / "a.jsonl", [CONTINUED] * 3), write_rows(tmp_path / "b.jsonl", [QUESTION])]
    mixture = DatasetMixtureConfig([{"path": str(file)} for file in files])
    source, _ = converted(mixture, None, 0, reading=Reading(DataKind.PAIRS), strict=False)
    expected = [joined(CONTINUED, tokenizer)] * 3 + [templated(QUESTION, tokenizer)]
    assert list(map(chosen_ids, encode(source, tokenizer)[0])) == expected
    assert "mixture_entry" not in notices()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "as_chat"),
    [("hh-helpful.jsonl", False), ("qa-feedback-pairs.jsonl.gz", False), ("ultrafeedback-flat.jsonl", True)],
)
def test_real_data_decides_as_a_reader_would(name, as_chat, shared_data):
    tokenizer = real_tokenizer(SMOL)
    decided, told = (encode(shared_data / name, tokenizer, as_chat=setting)[0] for setting in (None, as_chat))
    assert [spelled(pair, tokenizer) for pair in decided] == [spelled(pair, tokenizer) for pair in told]


@pytest.mark.parametrize(
    ("train", "evaluation", "recorded"),
    [(QUESTION, QUESTION, True), (CONTINUED, CONTINUED, False), (QUESTION, CONTINUED, None)],
)
def test_a_trainer_keeps_the_decision_on_which_its_data_agrees(train, evaluation, recorded, tmp_path, tokenizer):
    for _ in ("built", "cached"):
        trainer = build(tmp_path, rows=[train], with_={"eval_dataset": Dataset.from_list([evaluation])})
        assert parts_of(trainer).data.recorded.as_chat is recorded
    oracle = templated if train is QUESTION else joined
    assert stored_ids(trainer.train_dataset[0]) == oracle(train, tokenizer)


def test_ids_of_the_earlier_encoding_are_not_taken_for_todays(tmp_path, tokenizer, notices):
    source = open_source(write_rows(tmp_path / "pairs.jsonl", [QUESTION]))
    prepare_cached(source, tokenizer, EARLIER)
    assert stored_ids(prepare_cached(source, tokenizer, EncodeSettings()).dataset[0]) == templated(QUESTION, tokenizer)

    prepare_into(tmp_path / "old", source, tokenizer, EARLIER)
    with pytest.raises(PrefPadError, match=r"holds other ids than this command gives.*--overwrite"):
        prepare_into(tmp_path / "old", source, tokenizer, EncodeSettings())
    opened = open_prepared(tmp_path / "old", tokenizer, EncodeSettings())
    assert stored_ids(opened.dataset[0]) == joined(QUESTION, tokenizer) and opened.settings.as_chat is False
    assert "keeps the ids of the earlier release" in notices()


def test_an_earlier_folder_whose_ids_still_hold_is_reused(tmp_path, tokenizer):
    source = open_source(write_rows(tmp_path / "pairs.jsonl", [CONTINUED]))
    prepare_into(tmp_path / "old", source, tokenizer, EARLIER)
    assert prepare_into(tmp_path / "old", source, tokenizer, EncodeSettings()).reused


def test_a_prepared_folder_holds_its_decision(tmp_path, tokenizer):
    source, folder = open_source(write_rows(tmp_path / "pairs.jsonl", [QUESTION])), tmp_path / "prepared"
    prepare_into(folder, source, tokenizer, EncodeSettings())
    assert open_prepared(folder, tokenizer, EncodeSettings(as_chat=True)).settings.as_chat is True
    with pytest.raises(PrefPadError, match="`as_chat` is True there and False here"):
        open_prepared(folder, tokenizer, EncodeSettings(as_chat=False))
