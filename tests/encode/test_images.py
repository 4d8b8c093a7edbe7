"""Prompts with images, from text to ids and into a prepared folder. The oracle is the model's own processor."""

import shutil

import pytest
from datasets import Dataset
from transformers import AutoProcessor

from prefpad import PrefPadCollator, PrefPadError
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.encode.encoder import Encoder
from prefpad.encode.prepared import open_prepared, prepare_cached, prepare_into
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.tokens import images_of
from tests.encode.samples import write_rows
from tests.tiny import TEMPLATE, tiny_tokenizer
from tests.tiny_vision import image_pairs, picture, tiny_processor

REPLIES = {"chosen": "a red cat", "rejected": "a blue dog sat"}


def encoded(rows, processor, **settings):
    encoder, counts = Encoder(processor.tokenizer, EncodeSettings(**settings), processor), RowCounts()
    return [
        each.fitted for each in encoder.encode(open_source(Dataset.from_list(rows)).examples(counts), counts)
    ], counts


def own_ids(processor, messages, images):
    text = processor.apply_chat_template(messages)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False)["input_ids"][0]


def test_ids_equal_those_of_smolvlms_processor_wherever_the_images_stand():
    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", size={"longest_edge": 1024})
    rows = image_pairs()[2:]
    rows[0]["prompt"][0]["content"].reverse()
    for row, example in zip(rows, encoded(rows, processor)[0], strict=True):
        assert [*example.prompt, *example.replies[1]] == own_ids(
            processor, row["prompt"] + row["rejected"], row["images"]
        )


def test_a_plain_question_becomes_a_chat_with_the_system_prompt():
    processor, row = tiny_processor("gemma3"), {"image": picture(0), "prompt": "why", **REPLIES}
    said = [
        ("system", [{"type": "text", "text": "no"}]),
        ("user", [{"type": "image"}, {"type": "text", "text": "why"}]),
    ]
    said.append(("assistant", [{"type": "text", "text": REPLIES["chosen"]}]))
    (example,), _ = encoded([row], processor, system_prompt="no")
    messages = [{"role": role, "content": content} for role, content in said]
    assert [*example.prompt, *example.replies[0]] == own_ids(processor, messages, [picture(0)])


def test_a_written_out_prompt_and_a_template_of_plain_text_get_the_images_tokens_too():
    processor = tiny_processor()
    (example,), _ = encoded([{"image": picture(0), "prompt": "Q: <image>?", **REPLIES}], processor)
    assert processor.decode(example.prompt) == f"Q: {'<image>' * 4}?"
    processor.chat_template = processor.tokenizer.chat_template = TEMPLATE
    (example,), _ = encoded([{"image": picture(0), "prompt": "why", **REPLIES}], processor)
    assert processor.decode(example.prompt) == f"<|user|>{'<image>' * 4}why</s><|assistant|>"


def test_only_the_assistants_turns_are_scored_after_an_image():
    turns = [("assistant", "yes"), ("user", "why"), ("assistant", "red")]
    reply = [{"role": role, "content": text} for role, text in turns]
    row = {
        "image": picture(0),
        "prompt": [{"role": "user", "content": "a cat"}],
        "chosen": reply,
        "rejected": reply[:1],
    }
    (example,), _ = encoded([row], processor := tiny_processor("qwen3_vl"))
    assert processor.decode(example.replies[0][example.masks[0]]) == "yes</s>red</s>"


def test_an_images_tokens_are_never_cut():
    processor, row = tiny_processor("qwen3_vl"), {"image": picture(0), "prompt": "why", **REPLIES}
    (whole,), _ = encoded([row], processor)
    (cut,), counts = encoded([row], processor, max_length=len(whole.prompt) + 3, max_prompt_length=2)
    assert cut.prompt.tolist() == whole.prompt.tolist() and list(map(len, cut.replies)) == [3, 3]
    assert list(counts.cut.counts) == [f"in the reply, to fit {cut.length} tokens"]
    for limit in (8, len(whole.prompt)):
        kept, counts = encoded([row], processor, max_length=limit)
        assert not kept and counts.skipped.counts == {f"the prompt with its images fills all {limit} tokens": 1}
        with pytest.raises(PrefPadError, match=f"row 0: .* fills `max_length` .* to {whole.length}"):
            PrefPadCollator(processor, max_length=limit)([row])


def test_an_image_token_with_no_image_and_an_image_that_the_processor_refuses_are_skipped():
    rows = [
        {"images": images, "prompt": prompt, **REPLIES}
        for images, prompt in (
            ([], "<|image_pad|>"),
            ([picture(0)], "<|image_pad|>" * 2),
            ([picture(0, (900, 4))], "a"),
        )
    ]
    kept, counts = encoded(rows, tiny_processor("qwen3_vl"))
    assert not kept
    for words, reason in zip(
        ["no image for it", "one place for each", "aspect ratio"], counts.skipped.counts, strict=True
    ):
        assert words in reason


def test_an_image_needs_a_processor_whose_prompts_can_be_built():
    row = {"image": picture(0), "prompt": "why", **REPLIES}
    with pytest.raises(PrefPadError, match="row 0: the row has an image, which needs"):
        PrefPadCollator(tiny_tokenizer())([row])

    stock = tiny_processor()

    class Prefixing(type(stock)):
        def __call__(self, text, **options):
            return super().__call__(text=[f"look {each}" for each in text], **options)

    with pytest.raises(PrefPadError, match="Prefixing does more to a prompt"):
        PrefPadCollator(Prefixing(stock.image_processor, stock.tokenizer, 4, "default"))([row])


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    picture(0).save(tmp_path / "data/a.png")
    return write_rows(
        tmp_path / "data/pairs.jsonl", [{"image": f"{name}.png", "prompt": "why", **REPLIES} for name in "ab"]
    )


def test_the_cache_follows_image_files_that_change_appear_or_move(data, tmp_path):
    def cached(path=data):
        processor = tiny_processor()
        found = prepare_cached(open_source(path), processor.tokenizer, EncodeSettings(), processor=processor)
        return found.reused, [images_of(row, 1)[0][0].file.open().tobytes() for row in found.dataset]

    first, second, third = (picture(seed).tobytes() for seed in range(3))
    assert [cached(), cached()] == [(False, [first]), (True, [first])]
    picture(1).save(tmp_path / "data/b.png")
    assert cached() == (False, [first, second])
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    picture(2).save(tmp_path / "copy/a.png")
    assert cached(tmp_path / "copy/pairs.jsonl") == (False, [third, second])


def test_a_prepared_folder_needs_its_processor_only_with_images_and_notices_what_changed(data, tmp_path):
    processor, settings = tiny_processor(), EncodeSettings()
    text = write_rows(tmp_path / "text.jsonl", [{"prompt": "why", **REPLIES}])
    for source, name in ((text, "words"), (data, "pictures")):
        folder = tmp_path / name
        prepare_into(folder, open_source(source), processor.tokenizer, settings, processor=processor)
    assert len(open_prepared(tmp_path / "words", processor.tokenizer, settings).dataset) == 1
    picture(5).save(tmp_path / "data/a.png")
    with pytest.raises(PrefPadError, match=r"a\.png, which has changed or gone"):
        open_prepared(folder, processor.tokenizer, settings, processor=processor)
    processor.image_processor.image_mean = [0.0] * 3
    with pytest.raises(PrefPadError, match="the image processor, or its settings, differ"):
        open_prepared(folder, processor.tokenizer, settings, processor=processor)


def test_token_ids_beside_an_image_are_refused(data, tokenizer):
    ids = {"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [7]}
    with pytest.raises(PrefPadError, match="line 1: the row has token ids and an image"):
        prepare_cached(open_source(write_rows(data, [{**ids, "image": "a.png"}])), tokenizer, EncodeSettings())
