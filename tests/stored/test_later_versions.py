"""Data that was prepared with format versions 3 to 5 opens in every later release. Never write these folders again."""

import json
from pathlib import Path

import pytest
from PIL import Image
from transformers import AutoTokenizer

from prefpad import PrefPadCollator
from prefpad.data.records import DataKind, Reading
from prefpad.encode.images import ImageEncoder
from prefpad.encode.prepared import open_prepared
from prefpad.encode.settings import EncodeSettings
from tests.tiny_vision import tiny_processor

HERE = Path(__file__).parent
FIRST = "<|user|>why</s><|assistant|> ano</s>"
SECOND = "<|user|>why</s><|assistant|>no</s><|user|>how</s><|assistant|> ared</s>"


def opened(folder, reading, template=None, **settings):
    tokenizer = AutoTokenizer.from_pretrained(HERE / "v1" / "tokenizer")
    tokenizer.chat_template = template or tokenizer.chat_template
    rows = open_prepared(HERE / folder, tokenizer, EncodeSettings(max_length=16, **settings), reading=reading).dataset
    batch = PrefPadCollator(tokenizer)(list(rows))
    texts = [
        tokenizer.decode(ids[real == 1]) for ids, real in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    return batch, texts


def test_version_3_holds_an_image(mocker):
    # A processor's fingerprint follows the release of transformers.
    stored = json.loads((HERE / "v3" / "prepared" / "prefpad.json").read_bytes())
    mocker.patch.object(ImageEncoder, "fingerprint", stored["processor"])
    processor = tiny_processor()
    tokenizer = AutoTokenizer.from_pretrained(HERE / "v3" / "tokenizer")
    rows = open_prepared(HERE / "v3" / "prepared", tokenizer, EncodeSettings(), processor=processor).dataset
    batch = PrefPadCollator(processor)(list(rows))
    red = processor.image_processor(Image.new("RGB", (8, 8), (255, 0, 0)), return_tensors="pt")["pixel_values"]
    assert batch["pixel_values"][:1].equal(red) and tokenizer.decode(rows[0]["rejected_ids"]) == "blue</s>"


@pytest.mark.parametrize("by_turn", [True, False])
def test_version_4_keeps_its_one_rendering(by_turn, notices):
    batch, texts = opened("v4/prepared", Reading(DataKind.PAIRS), by_turn=by_turn)
    assert texts[0].endswith(SECOND.replace(" a", "")) and batch["completion_mask"].sum(1).tolist() == [5, 2]
    assert "keeps the ids of the earlier release" in notices()


def test_version_5_holds_turns_groups_targets_and_examples_to_imitate():
    template = (HERE / "v5" / "template.jinja").read_text(encoding="utf-8")
    batch, texts = opened("v5/groups", Reading(DataKind.GROUPS, weight_column="w"), template)
    assert texts[0] == FIRST + SECOND and (batch["comparisons"].tolist(), batch["weight"].item()) == ([[0, 0, 1]], 2)
    batch, texts = opened("v5/pairs", Reading(DataKind.PAIRS, soft_labels=True, weight_column="w"), template)
    assert texts[0] == FIRST + SECOND and (batch["target"].item(), batch["weight"].item()) == (0.75, 2)
    assert opened("v5/supervised", Reading(DataKind.SUPERVISED), template)[1] == [FIRST, SECOND]
