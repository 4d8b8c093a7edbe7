"""Pairs of random words with the lengths of real ones, and a tokenizer for which each word is one token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen2VLImageProcessorPil, Qwen3VLProcessor

Row = dict[str, Any]

# The tokens of the prompt, the chosen reply and the rejected reply, with each reply's EOS. They come from 1,794 pairs
# of the helpful part of Anthropic's HH-RLHF, under SmolLM2's tokenizer. As in `harness.sample`, two neighbours are
# taken at each of 16 even quantiles of a pair's length. The means are 126, 71 and 46, and the file's 137, 60 and 46.
HH_LENGTHS = (
    (17, 9, 25), (26, 11, 16), (20, 41, 8), (16, 27, 46), (20, 11, 57), (49, 28, 18), (17, 79, 34), (18, 78, 10),
    (74, 37, 15), (23, 27, 88), (29, 100, 31), (52, 77, 8), (61, 88, 6), (66, 36, 83), (99, 48, 69), (142, 10, 26),
    (182, 5, 7), (136, 42, 54), (98, 112, 50), (200, 4, 10), (213, 26, 23), (195, 44, 14), (125, 138, 47),
    (172, 57, 92), (222, 53, 77), (224, 75, 74), (238, 109, 6), (315, 33, 33), (93, 318, 47), (59, 352, 252),
    (368, 174, 40), (451, 37, 94),
)  # fmt: skip

_WORDS = [f"w{number}" for number in range(500)]
_TEMPLATE = (
    "{% for m in messages %}w0 {% for part in m.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %} </s> {% endfor %}"
    "{% if add_generation_prompt %}w0{% endif %}"
)


@dataclass(frozen=True)
class Sample:
    """The same pairs in three orders."""

    shuffled: list[Row]
    by_length: list[Row]
    by_prompt: list[Row]


def typical_shuffle(picked: np.ndarray, lengths: np.ndarray, size: int) -> np.ndarray:
    """In a small sample, luck would decide how much a shuffle pads. Of many shuffles, this is the median one."""
    shuffles = [np.random.default_rng(seed).permutation(picked) for seed in range(101)]
    shuffles.sort(key=lambda order: lengths[order].reshape(-1, size).max(axis=1).sum())
    return shuffles[50]


def save_tokenizer(folder: str) -> None:
    vocabulary = {token: index for index, token in enumerate(["<pad>", "</s>", "<unk>", *_WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


class _ProcessorWithoutVideo(Qwen3VLProcessor):
    """Qwen3-VL's own insists on a processor for video, which needs torchvision."""

    def __init__(self, image_processor: Qwen2VLImageProcessorPil, tokenizer: PreTrainedTokenizerFast) -> None:
        super().__init__(image_processor, tokenizer, chat_template=_TEMPLATE)

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["image_processor", "tokenizer"]


def processor(folder: str) -> Qwen3VLProcessor:
    """Around the tokenizer that `save_tokenizer` has put into `folder`."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"], special_tokens=True)
    return _ProcessorWithoutVideo(Qwen2VLImageProcessorPil(patch_size=16), tokenizer)


def image_rows(count: int, words: Sequence[str] = _WORDS, size: tuple[int, int] = (640, 480)) -> list[Row]:
    """Questions of 12 words, and replies of 20 to 60. `side.py` puts noise of that `size` in place of each image."""
    random = np.random.default_rng(0)

    def said(role: str, length: int) -> list[Row]:
        return [{"role": role, "content": " ".join(random.choice(words, length))}]

    return [
        {"images": [size], "prompt": said("user", 12)}
        | {side: said("assistant", int(random.integers(20, 61))) for side in ("chosen", "rejected")}
        for _ in range(count)
    ]


def sample(lengths: Sequence[tuple[int, int, int]], batch_size: int) -> Sample:
    """A pair for each entry of `lengths`. The trainers add each reply's last token, which is the EOS."""
    random = np.random.default_rng(0)

    def words(count: int) -> str:
        return "".join(f" {word}" for word in random.choice(_WORDS, count))

    rows: list[Row] = [
        {"prompt": words(prompt), "chosen": words(chosen - 1), "rejected": words(rejected - 1)}
        for prompt, chosen, rejected in lengths
    ]
    widths = np.array([prompt + max(replies) for prompt, *replies in lengths])
    shuffled = [rows[index] for index in typical_shuffle(np.arange(len(rows)), widths, batch_size)]
    return Sample(shuffled, [rows[index] for index in np.argsort(widths, kind="stable")], shuffled)
