"""Random sequences for checking and measuring a model."""

import numpy as np
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from prefpad.core.groups import Sample
from prefpad.encode.settings import Frame, position_limit, vocabulary_size
from prefpad.engine.check.support import rope_threshold
from prefpad.engine.scorer import Scorer

# Linear attention works in chunks of 64 tokens, and attention kernels in tiles of 128. A probe is longer than both, and
# than a model's own chunk or window up to `_MOST_SPAN`. A longer window is checked by the attention calls' arguments.
_LEAST_SPAN = 128
_MOST_SPAN = 256


class Probes:
    """Makes random sequences that a model can read, framed as its tokenizer would frame them."""

    def __init__(self, scorer: Scorer, tokenizer: PreTrainedTokenizerBase) -> None:
        seq2seq = scorer.head.generates and scorer.base.config.is_encoder_decoder
        frame = Frame.of(tokenizer, seq2seq=seq2seq)
        self.random = np.random.default_rng(0)
        size = min(len(tokenizer), vocabulary_size(scorer.base), 2000)
        self.vocabulary = vocabulary_size(scorer.base)
        self.frame_ids = [tokenizer.eos_token_id, scorer.pad_id]
        media = [getattr(scorer.base.config, f"{kind}_token_id", None) or -1 for kind in ("image", "video", "audio")]
        self.plain = np.setdiff1d(np.arange(size), [*tokenizer.all_special_ids, *media])
        self.tower = scorer.tower
        self.frame_ids += media
        limit = position_limit(scorer.base.config) or rope_threshold(scorer.config)
        limit = getattr(scorer.base, "max_seq_length", limit)  # Unsloth cuts every input to this
        virtual = scorer.model.active_peft_config.num_virtual_tokens if scorer.virtual_tokens else 0
        self.limit = limit and max(limit - virtual, 1)
        self.span = _span(scorer.config)
        self.start, end = (np.array(ids, dtype=np.int64) for ids in (frame.prefix, frame.suffix))
        self.prompt_end = end if seq2seq else end[:0]
        self.reply_end = end if seq2seq or frame.encoder else end[:0]

    def draw(self, count: int) -> np.ndarray:
        return self.random.choice(self.plain, count)

    def of(self, texts: list[tuple[list[np.ndarray], list[np.ndarray]]]) -> list[Sample]:
        """Each text is the pieces of a prompt, and those of the reply that is scored."""
        rows = []
        for prompt, reply in texts:
            context = np.concatenate([self.start, *prompt, self.prompt_end])
            ids = np.concatenate([context, *reply, self.reply_end])
            rows.append(Sample(ids, np.arange(len(context), len(ids))))
        return rows

    def uneven(self, examples: list[list[np.ndarray]]) -> list[Sample]:
        """Two short pairs of very unequal lengths. Each is cut from an example's ids, which start with its prompt's."""

        def cut(ids: np.ndarray, length: int) -> np.ndarray:
            usable = ids[(ids >= 0) & (ids < self.vocabulary) & ~np.isin(ids, [i for i in self.frame_ids if i])]
            return np.concatenate([usable, self.draw(length)])[: max(min(length, (self.limit or 99) // 4), 1)]

        texts = []
        filled = [*examples, *[[self.draw(0)]] * 2]
        for (prompt, *replies), lengths in zip(filled, [(24, 14, 2), (2, 1, 5)], strict=False):
            start = cut(prompt[-lengths[0] :], lengths[0])
            texts += [
                ([start], [cut(reply, n)]) for reply, n in zip([*replies, prompt, prompt], lengths[1:], strict=False)
            ]
        return self.of(texts)

    def branching(self) -> list[Sample]:
        """Sequences that branch in every way: in the prompt, at the reply, inside it, and not at all.

        The last two share a long prompt, so their replies lie beyond a chunk, a window and a kernel's first tile. With
        a vision tower, three more follow: two that share an image, and one with the same text and another image.
        """
        unit = max(min((self.limit or 64) // 12, 4), 1)
        a, b, c, d, e, f = (self.draw(unit * size) for size in (2, 3, 1, 2, 3, 1))
        long = self.draw(max(min(self.span + 1, (self.limit or 1 << 30) - 7 * unit - 4), 1))
        prompts = [[a, b], [a, b], [a, c], [f], [a, b], [f], [long], [long]]
        replies = [[d, c], [f], [e, f], [c], [d, e], [e, a, d], [b, a, d], [e, d, f]]
        texts = list(zip(prompts, replies, strict=True))
        if self.tower is None:
            return self.of(texts)
        (ids, first), (_, second) = self.tower.probes
        texts += [([a, ids, c], reply) for reply in ([d, e], [f, b], [d, e])]
        shown = self.tower.batch_of([[]] * len(prompts) + [[first], [first], [second]])
        return [sample.showing(shown, row) for row, sample in enumerate(self.of(texts))]


def _span(config: PretrainedConfig) -> int:
    named = (value for name, value in vars(config).items() if "chunk" in name or "window" in name)
    return max([_LEAST_SPAN, *(value for value in named if isinstance(value, int) and value <= _MOST_SPAN)])
