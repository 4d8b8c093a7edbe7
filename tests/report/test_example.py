import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from prefpad import PrefPadError
from prefpad.data.records import Origin, TextExample
from prefpad.encode.encoder import EncodedExample, Encoder
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.tokens import TokenExample
from prefpad.report.example import token_example
from tests.encode.samples import ids_of
from tests.report.rows import row, turn

HERE = Origin("a.jsonl", 1)


def marked(spans):
    return [(span["mark"], span["text"]) for span in spans]


def test_the_first_cut_pair_is_shown_with_its_cuts(report, model):
    rows = [row(), row(" the red cat sat", " yes on a mat", " no"), row(" cat" * 20)]
    example = report(rows, "--model", model, "--max-length", 6)["example"]
    assert example["origin"]["number"] == 2
    assert marked(example["prompt"]) == [("cut", " the"), ("prompt", " red cat sat")]
    assert marked(example["chosen"]) == [("scored", " yes on a"), ("cut", " mat</s>")]
    assert marked(example["rejected"]) == [("scored", " no</s>")]


def test_a_tools_turn_in_a_reply_is_unscored(report, model):
    reply = [turn("assistant", "a"), turn("tool", "b"), turn("assistant", "c")]
    example = report([row([turn("user", "Q")], reply, [turn("assistant", "d")])], "--model", model)["example"]
    assert marked(example["chosen"]) == [
        ("scored", "a</s>"),
        ("unscored", "<|tool|>b</s><|assistant|>"),
        ("scored", "c</s>"),
    ]


def test_a_reward_models_reply_is_not_scored_by_token(report, model):
    assert marked(report([row()], "--model", model, "--task", "reward")["example"]["chosen"]) == [("reply", " yes")]


@pytest.mark.parametrize("max_length", range(8, 60, 3))
def test_what_is_not_cut_is_what_the_model_reads(tokenizer, max_length):
    prompt = [turn("system", " red"), turn("user", " a cat"), turn("assistant", " no"), turn("user", " why dog" * 12)]
    pair = TextExample(prompt, ([turn("assistant", " yes" * 20)], [turn("assistant", " no")]), HERE)
    encoded = Encoder(tokenizer, EncodeSettings(max_length)).encode_one(pair)
    example = token_example(encoded, tokenizer, "dpo")
    for part in ("prompt", "chosen", "rejected"):
        spans, whole, fitted = getattr(example, part), ids_of(encoded.whole, part), ids_of(encoded.fitted, part)
        assert "".join(span.text for span in spans if span.mark != "cut") == tokenizer.decode(fitted)
        assert "".join(span.text for span in spans) == tokenizer.decode(whole)
        assert sum(span.length for span in spans) == len(whole)


def byte_fallback_tokenizer():
    """As Llama 2's, which spoils a whole run of bytes when its last character is incomplete."""
    backend = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_a_character_that_a_cut_divides_is_shown_whole(tokenizer, byte_fallback):
    tokenizer, text = byte_fallback_tokenizer() if byte_fallback else tokenizer, "你好🙂世界"
    prompt, reply = (np.array(tokenizer.encode(part)) for part in ("问", text))
    for kept in range(1, len(reply)):  # each token is one byte
        whole, fitted = (TokenExample(prompt, (chosen, reply), HERE) for chosen in (reply, reply[:kept]))
        scored, cut = token_example(EncodedExample(whole, fitted), tokenizer, "dpo").chosen
        assert (scored.text, scored.text + cut.text) == (text.encode()[:kept].decode(errors="ignore"), text)


@pytest.mark.parametrize("tokens", [False, True])
def test_the_example_can_be_chosen_by_line(report, model, tokens):
    rows, options = [row("A:"), row(chosen=" no"), row("C:")], ["--model", model] * tokens
    assert marked(report(rows, "--example", 3, *options)["example"]["prompt"]) == [("prompt", "C:")]
    with pytest.raises(PrefPadError, match="no kept pair that starts at line or row 2"):
        report(rows, "--example", 2, *options)
