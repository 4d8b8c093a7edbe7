"""Calls to a tokenizer that leave it as it was, and go straight to its Rust back end where that gives the same ids."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from prefpad.compat import TOKENIZER_ENTRY_POINTS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"  # in quotes, because importing transformers takes seconds

_CHARS_A_CALL = 1_000_000  # the back end needs about a hundred bytes for each token of a call
_STOCK_CLASSES = ("PreTrainedTokenizerBase.", "TokenizersBackend.")
_UP_TO_LAST_GAP = re.compile(r".*[A-Za-z](?= [A-Za-z])", re.DOTALL)
_LETTER_THEN_SPACE = re.compile("[A-Za-z] ")
_WORD_PATTERNS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
]


def text_ids(tokenizer: Tokenizer, texts: Sequence[str]) -> list[np.ndarray]:
    """Each text's ids, with no special tokens added."""
    arrays: list[np.ndarray] = []
    with unchanged(tokenizer):
        for group in _groups(texts):
            if is_stock(tokenizer):  # The wrapper would also work out offsets and masks.
                encodings = tokenizer.backend_tokenizer.encode_batch_fast(group, add_special_tokens=False)
                lists = [encoding.ids for encoding in encodings]
            else:
                lists = tokenizer(group, add_special_tokens=False, verbose=False)["input_ids"]
            arrays += [np.array(ids, dtype=np.int64) for ids in lists]
    return arrays


def id_limit(tokenizer: Tokenizer) -> int:
    """One more than the tokenizer's highest id. Added tokens can leave gaps, so this may exceed its length."""
    return max(len(tokenizer), max(tokenizer.added_tokens_decoder, default=0) + 1)


@contextmanager
def unchanged(tokenizer: Tokenizer) -> Iterator[None]:
    """Turn off the truncation and padding that a back end remembers from its last call, and put them back after."""
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    truncation = getattr(backend, "truncation", None)
    padding = getattr(backend, "padding", None)
    if truncation:
        backend.no_truncation()
    if padding:
        backend.no_padding()
    try:
        yield
    finally:
        if truncation:
            backend.enable_truncation(**truncation)
        if padding:
            backend.enable_padding(**padding)


def is_stock(tokenizer: Tokenizer) -> bool:
    """Whether calling the tokenizer only calls its back end. Some classes rewrite the text first."""
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    return (
        hasattr(backend, "encode_batch_fast")
        and backend.encode_special_tokens == tokenizer.split_special_tokens
        and all(
            getattr(type(tokenizer), name).__qualname__.startswith(_STOCK_CLASSES) for name in TOKENIZER_ENTRY_POINTS
        )
    )


def _groups(texts: Sequence[str]) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for text in texts:
        if group and size + len(text) > _CHARS_A_CALL:
            yield group
            group = []
            size = 0
        group.append(text)
        size += len(text)
    if group:
        yield group


def splits_at_words(tokenizer: Tokenizer) -> bool:
    """Whether a prompt can be tokenized once for all its replies, with no id changed.

    The byte-level tokenizers of GPT-2, Llama 3, Qwen and their kin split text into words before anything else, and
    never join a letter to the space after it. So a text cut there gives the same ids in two parts as in one.
    """
    if not is_stock(tokenizer):
        return False
    backend = tokenizer.backend_tokenizer
    added = tokenizer.added_tokens_decoder.values()
    if any(token.rstrip or token.single_word or _LETTER_THEN_SPACE.search(token.content) for token in added):
        return False
    if any(step["type"] != "NFC" for step in _steps(backend.normalizer, "normalizers")):
        return False
    steps = [step for step in _steps(backend.pre_tokenizer, "pretokenizers") if step["type"] != "Digits"]
    match steps:
        case [{"type": "ByteLevel", "use_regex": True}]:
            return True
        case [{"type": "Split", "behavior": "Isolated", "invert": False} as split, {"type": "ByteLevel"}]:
            return split["pattern"].get("Regex") in _WORD_PATTERNS
    return False


def stem_length(prompt: str, *sides: str) -> int:
    """Where the prompt and the sides that continue it can all be cut, or 0.

    >>> stem_length("Is it so?", "Is it so? Yes.", "Is it so? No.")
    5
    """
    found = _UP_TO_LAST_GAP.match(prompt)
    if found and all(side.startswith(prompt[: found.end() + 2]) for side in sides):
        return found.end()
    return 0


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    try:
        spec = {key: []} if component is None else json.loads(component.__getstate__())
    except Exception:  # `tokenizers` raises a bare one for a component that is written in Python
        return [{"type": "custom"}]
    return spec.get(key, [spec])
