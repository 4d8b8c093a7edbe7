"""Examples to imitate. The oracle is TRL's `SFTTrainer`, and for images the model's processor."""

import pytest
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from prefpad import PrefPadCollator, PrefPadError
from prefpad.collate.images import IMAGES
from prefpad.data import open_source
from prefpad.data.records import DataKind, Reading
from prefpad.encode.encoder import Encoder
from prefpad.encode.images import ImageEncoder
from prefpad.encode.prepared import prepare_cached
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.stream import EncodedStream
from prefpad.encode.table import sample_count
from tests.encode.agents import tokenizer_for
from tests.encode.samples import CALL, TOOLS, turns
from tests.encode.test_images import own_ids
from tests.tiny import tiny_model, tiny_tokenizer
from tests.tiny_vision import picture, tiny_processor
from tests.trainers.twins import QUIET

TALK = turns("system:no", "why", "the cat", "how", "a dog", "yes")
IDS = [9, 10, 11, 12, 13, 14]


def source_of(rows):
    return open_source(Dataset.from_list(rows, on_mixed_types="use_json")).read_as(Reading(DataKind.SUPERVISED))


def batch_of(rows, tokenizer, **settings):
    stored = prepare_cached(source_of(rows), tokenizer, EncodeSettings(**settings)).dataset
    batch = PrefPadCollator(tokenizer)(list(stored))
    streamed = EncodedStream(source_of(rows), Encoder(tokenizer, EncodeSettings(**settings)))
    assert PrefPadCollator(tokenizer)(list(streamed))["labels"].equal(batch["labels"])
    return batch


def trained(batch, tokenizer):
    return tokenizer.decode(batch["labels"][batch["labels"] >= 0])


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([{"messages": TALK}, {"messages": TALK[1:3]}], {"assistant_only_loss": True}),
        (
            [{"messages": [*TALK[:2], CALL, *turns("tool:red", "assistant:blue")], "tools": TOOLS}],
            {"assistant_only_loss": True},
        ),
        ([{"prompt": TALK[:4], "completion": TALK[4:5]}], {}),
        ([{"prompt": "the cat", "completion": " sat on"}], {}),
        ([{"text": "the cat sat on the mat"}, {"text": "a dog</s>"}], {}),
        ([{"text": "the cat sat on the mat"}], {"max_length": 4}),
        ([{"input_ids": IDS}], {"max_length": 4}),
        ([{"input_ids": IDS, "labels": [-100, -100, 11, -100, 13, 14]}], {}),
        (
            [{"input_ids": IDS, "completion_mask": [0, 0, 1, 1, 1, 1], "assistant_masks": [0, 1, 1, 0, 1, 0]}],
            {"completion_only_loss": True},
        ),
    ],
)
def test_ids_and_labels_are_trls(rows, settings, tmp_path):
    tokenizer = tokenizer_for("qwen2_5") if "text" not in rows[0] or settings else tiny_tokenizer("<s> $A")
    ours = batch_of(rows, tokenizer, max_length=settings.get("max_length", 1024))
    args = SFTConfig(str(tmp_path), **QUIET, **settings)
    dataset = Dataset.from_list(rows, on_mixed_types="use_json")
    trl = SFTTrainer(tiny_model(vocab_size=400), args, train_dataset=dataset, processing_class=tokenizer)
    theirs = trl.data_collator(list(trl.train_dataset))
    assert ours.keys() == {"input_ids", "attention_mask", "labels"}
    assert ours["input_ids"].equal(theirs["input_ids"]) and ours["labels"][:, 1:].equal(theirs["labels"][:, 1:])
    in_trl = PrefPadCollator.from_config(tokenizer, args)(list(trl.train_dataset))
    assert in_trl["labels"].equal(ours["labels"])


def test_a_template_that_marks_nothing_scores_the_assistant_less_the_turns_that_opt_out(tokenizer):
    assert trained(batch_of([{"messages": TALK}], tokenizer), tokenizer) == "the cat</s>a dog</s>"
    talk = [*TALK[:2], {**TALK[2], "weight": 0}, *TALK[3:5]]
    batch = batch_of([{"messages": talk}], tokenizer)
    assert trained(batch, tokenizer) == "a dog</s>"
    assert batch["input_ids"][0].tolist() == tokenizer.apply_chat_template(TALK[:5], return_dict=False)


def test_turns_that_the_template_rewrites_get_a_row_each():
    tokenizer = tokenizer_for("qwen3")
    batch = batch_of([{"messages": TALK}], tokenizer)
    for number, end in enumerate((3, 5)):
        ids = batch["input_ids"][number][batch["attention_mask"][number] == 1]
        assert ids.tolist() == tokenizer.apply_chat_template(TALK[:end], return_dict=False)
    assert trained(batch, tokenizer).count("</think>") == 2 and "sample_index" not in batch
    assert sample_count(prepare_cached(source_of([{"messages": TALK}]), tokenizer, EncodeSettings()).dataset[0]) == 2


def test_plain_text_gets_no_template_and_each_text_is_a_prompt_of_its_own():
    tokenizer = tiny_tokenizer("<s> $A")
    source = source_of([{"text": "why?"}, {"text": "how?"}])
    prepared = prepare_cached(source, tokenizer, EncodeSettings(as_chat=True, system_prompt="no"))
    assert tokenizer.decode(prepared.dataset[0]["response_ids"]) == "why?</s>"
    assert len(set(prepared.dataset["prompt_key"])) == 2 and "without `system_prompt`" in prepared.counts.describe("")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"labels": [*IDS[1:], -100]}, "Do not shift"),
        ({"seq_lengths": [3, 3]}, "packed"),
        ({"completion_mask": [1]}, "a 0 or a 1"),
    ],
)
def test_a_row_of_ids_that_would_be_misread_is_refused(tokenizer, more, words):
    with pytest.raises(PrefPadError, match=f"row 0: .*{words}"):
        batch_of([{"input_ids": IDS, **more}], tokenizer)


def test_an_image_in_a_later_turn_is_seen_from_there_on_and_goes_with_it():
    processor = tiny_processor()
    talk = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in TALK[1:5]]
    for message in talk[::2]:
        message["content"].insert(0, {"type": "image"})
    images = [picture(0), picture(1)]
    whole, first = own_ids(processor, talk, images), own_ids(processor, talk[:2], images[:1])
    collate = PrefPadCollator(processor)
    for limit, ids in ((None, whole), (len(first) + 3, first)):
        source = source_of([{"messages": talk, "images": images}])
        rows = list(prepare_cached(source, processor.tokenizer, EncodeSettings(limit), processor=processor).dataset)
        batch = collate(rows)
        assert batch["input_ids"][0].tolist() == ids and len(batch["pixel_values"]) == (1 if limit else 2)
        shown = collate.sharing_images(ImageEncoder(processor))(rows)[IMAGES]
        assert len(shown.of_sample(0, batch["input_ids"][0, : len(first)].numpy()).rows[0]) == 1
