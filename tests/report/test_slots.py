from pathlib import Path

import numpy as np
import pytest
from transformers import AutoConfig, T5Config

from prefpad.encode.tokens import TokenExample
from prefpad.report import slots
from tests.report.rows import row
from tests.tiny import text_pairs


def ids(prompt, chosen, rejected):
    return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}


def test_one_batch_is_counted_exactly(report, model):
    rows = [ids([10, 11, 12], [20, 21], [20, 22]), ids([10, 13], [23], [24])]
    assert report(rows, "--model", model)["slots"] == {
        "batch_size": 8,
        "sampled_pairs": 2,
        "tokens": 16,
        "padded": 20,
        "packed": 9,
        "grouped": None,
        "as_groups": None,
        "as_pairs": None,
    }


def test_grouping_holds_each_prompt_once(report, model):
    rows = [ids([10 + prompt] * 10, [100 + reply], [200 + reply]) for reply in range(4) for prompt in range(20)]
    found = report(rows, "--model", model, "--batch-size", 4)["slots"]
    assert found["grouped"] == 20 * (10 + 8) < found["packed"] < found["padded"] == 160 * 11


def test_the_same_data_gives_the_same_report(run, model):
    assert run(text_pairs(40), "--model", model, "--json") == run(text_pairs(40), "--model", model, "--json")


def test_a_sample_comes_close_to_planning_every_batch(monkeypatch):
    def estimate(size):
        monkeypatch.setattr(slots, "SAMPLE_PAIRS", size)
        sample, draw = slots.SlotSample(batch_size=8), np.random.default_rng(0)
        for prompt in range(1000):  # in order of length, which a sample of the first pairs would get wrong
            key, tokens = int(draw.integers(2**62)), draw.integers(0, 1000, 5 + prompt // 10)
            for _ in range(4):
                replies = (draw.integers(0, 1000, draw.integers(1, 30)) for _ in range(2))
                sample.add(TokenExample(tokens, tuple(replies), None), key)
        return sample.slots(prompts_repeat=True)

    sampled, full = estimate(1024), estimate(4000)
    assert (sampled.sampled_pairs, sampled.tokens) == (1024, full.tokens)
    for kind in ("padded", "packed", "grouped"):
        assert getattr(sampled, kind) == pytest.approx(getattr(full, kind), rel=0.06)


@pytest.mark.parametrize(
    ("family", "packs", "said"),
    [
        ("qwen3_5", True, "packed. Its recurrent or convolution layers"),
        ("bloom", False, "padded on the right: its attention does not go through"),
        ("doge", False, "padded on the right: its attention uses a mask of its own"),
    ],
)
def test_the_packed_saving_is_shown_only_for_a_model_that_training_packs(report, tokenizer, family, packs, said):
    tokenizer.save_pretrained(family)
    AutoConfig.for_model(family).save_pretrained(family)
    found = report([row()], "--model", family, "--html", "a.html")
    assert f"Training will be {said}" in found["training"]
    assert (found["slots"] is not None) == ("fewer slots, packed" in Path("a.html").read_text()) == packs


def test_an_encoder_decoder_is_promised_no_packing(run, report, tokenizer):
    tokenizer.save_pretrained("t5")
    T5Config().save_pretrained("t5")
    assert report([row()], "--model", "t5", "--html", "a.html")["slots"] is None
    assert "not packed" in run([row()], "--model", "t5")
