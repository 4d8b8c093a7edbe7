"""The short cut that tokenizes a prompt once gives the ids of tokenizing each text whole."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers, pre_tokenizers
from transformers import Qwen2Tokenizer

from prefpad.data.records import Origin, TextExample
from prefpad.encode.backend import splits_at_words
from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import EncodeSettings
from tests.encode.samples import GPT2, ROBERTA, SMOL, T5, ids_of, real_tokenizer
from tests.tiny import tiny_tokenizer

PIECES = [
    "the",
    " cat",
    "a b",
    " ",
    "  ",
    "\n",
    "'s",
    "'",
    "12345",
    "é",
    "\u0301",
    "猫",
    "!",
    "<|endoftext|>",
    "<mask>",
]
texts = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)


@functools.cache
def encoders(name):
    tokenizer = real_tokenizer(GPT2, own=True) if name == "qwen" else real_tokenizer(name)
    if name == "qwen":  # Qwen's way of splitting, over GPT-2's vocabulary
        pipeline, backend = Qwen2Tokenizer().backend_tokenizer, tokenizer.backend_tokenizer
        backend.normalizer, backend.pre_tokenizer = pipeline.normalizer, pipeline.pre_tokenizer
    quick, whole = (Encoder(tokenizer, EncodeSettings()) for _ in range(2))
    assert quick.renderer.splits_at_words
    whole.renderer.splits_at_words = False
    return quick, whole


@pytest.mark.parametrize("name", [GPT2, SMOL, ROBERTA, "qwen"])
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(texts, texts, texts)
def test_the_ids_equal_those_of_whole_texts(name, prompt, chosen, rejected):
    pair = TextExample(prompt, (chosen, rejected), Origin("", 0))
    quick, whole = (encoder.encode_one(pair).whole for encoder in encoders(name))
    for part in ("prompt", "chosen", "rejected"):
        assert ids_of(quick, part).tolist() == ids_of(whole, part).tolist()


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.add_tokens(["cat dog"]),
        lambda t: t.add_tokens([AddedToken("cats", rstrip=True)]),
        lambda t: setattr(t.backend_tokenizer, "normalizer", normalizers.Strip()),
        lambda t: setattr(t.backend_tokenizer, "pre_tokenizer", pre_tokenizers.ByteLevel(use_regex=False)),
        lambda t: setattr(t.backend_tokenizer, "pre_tokenizer", None),
    ],
)
def test_a_tokenizer_that_might_join_words_gets_whole_texts(change):
    tokenizer = tiny_tokenizer()
    assert splits_at_words(tokenizer)
    change(tokenizer)
    assert not splits_at_words(tokenizer)


def test_sentencepiece_gets_whole_texts():
    assert not splits_at_words(real_tokenizer(T5))
