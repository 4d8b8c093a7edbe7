"""Text as the tokenizer should see it, with one BOS and one EOS, and its ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from prefpad.data.values import is_unicode
from prefpad.encode.backend import Tokenizer, splits_at_words, stem_length, text_ids
from prefpad.encode.chat.markers import escaped_ids
from prefpad.encode.chat.template import TemplateRefusedError, own_template
from prefpad.encode.settings import Frame
from prefpad.encode.tokens import shared_length

_NEIGHBOURS = 3


@dataclass(frozen=True, slots=True)
class Rendered:
    """Text to tokenize, and the special tokens to put around it."""

    content: str
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    escaped: bool = False  # whether it has turn markers that are marked to stay text
    stem: int = 0  # the characters that other texts share, and that may be tokenized apart from the rest

    def parts(self) -> list[str]:
        if self.escaped:
            return []
        return [self.content[: self.stem], self.content[self.stem :]] if self.stem else [self.content]


class Renderer:
    def __init__(self, tokenizer: Tokenizer, frame: Frame, *, seq2seq: bool) -> None:
        self.tokenizer = tokenizer
        self.frame = frame
        # A template describes one stream of turns, which an encoder-decoder model does not read.
        self.templated = bool(own_template(tokenizer)) and not seq2seq and not frame.between
        self.eos: str | None = None if frame.encoder or seq2seq else tokenizer.eos_token
        template = str(own_template(tokenizer) or "")
        self.splits_at_words = splits_at_words(tokenizer)
        specials = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        # Some templates build their `<|role|>` markers from pieces, and so never spell them out.
        markers = (token for token in specials if token in template or token.startswith("<|"))
        self._markers = tuple(filter(None, (tokenizer.bos_token, *markers)))

    def is_rendered(self, text: str) -> bool:
        """Whether a text has been through a chat template already: it opens with BOS or a turn's marker."""
        return text.lstrip().startswith(self._markers)

    def render(self, text: str, *, closed: bool, chat: bool, escaped: bool = False) -> Rendered:
        """A `closed` text ends with a finished reply. The text of a `chat` has its special tokens from the template."""
        if not is_unicode(text):
            raise TemplateRefusedError("broken Unicode character")
        if chat and self.templated:
            return Rendered(text, escaped=escaped)
        if self.frame.bare and not chat:
            return Rendered(text, escaped=escaped)
        if closed and self.eos and not text.rstrip().endswith(self.eos):
            text += self.eos
        return Rendered(text, self.frame.prefix, self.frame.suffix if closed and not self.eos else (), escaped)

    def as_segments(self, prompt: Rendered, replies: list[Rendered]) -> list[Rendered]:
        """The prompt as the first of the tokenizer's pair of texts, and each reply as the second."""
        return [replace(prompt, suffix=self.frame.between), *(replace(reply, prefix=()) for reply in replies)]

    def with_stem(self, texts: list[Rendered]) -> list[Rendered]:
        """Mark what a prompt, given first, shares with the texts that continue it."""
        if not self.splits_at_words:
            return texts
        stem = stem_length(*(text.content for text in texts))
        return [Rendered(text.content, text.prefix, text.suffix, text.escaped, stem) for text in texts]

    def tokenize(self, texts: Sequence[Rendered]) -> list[np.ndarray]:
        """Tokenize in one call, each distinct text once, and add the special tokens that a text lacks."""
        distinct = list(dict.fromkeys(part for text in texts for part in text.parts()))
        known = dict(zip(distinct, text_ids(self.tokenizer, distinct), strict=True))
        result = []
        for text in texts:
            if text.escaped:
                ids = np.array(escaped_ids(self.tokenizer, text.content), dtype=np.int64)
            else:
                ids = np.concatenate([known[part] for part in text.parts()])
            if text.prefix and tuple(ids[: len(text.prefix)]) != text.prefix:
                ids = np.concatenate([text.prefix, ids])
            if text.suffix and tuple(ids[-len(text.suffix) :]) != text.suffix:
                ids = np.concatenate([ids, text.suffix])
            result.append(ids)
        return result

    def token_mask(self, text: Rendered, ids: np.ndarray, characters: np.ndarray) -> np.ndarray:
        """A mask of a text's characters as one of its ids. A token that lies across an edge goes with what follows.

        So that the time is linear, each stretch between edges is tokenized with only its neighbours. Where that does
        not give the text's own ids, it is tokenized with all that precedes it.
        """

        def tokenized(start: int, *ends: int) -> list[np.ndarray]:
            return self.tokenize([replace(text, content=text.content[start:end], suffix=(), stem=0) for end in ends])

        edges = [0, *(np.flatnonzero(characters[1:] != characters[:-1]) + 1).tolist(), len(characters)]
        mask = np.full(len(ids), characters[-1:].any())
        at = 0
        for index in range(1, len(edges) - 1):
            end = None
            if index > _NEIGHBOURS:
                *parts, around = tokenized(edges[index - _NEIGHBOURS], *edges[index - 1 : index + 2])
                stretch = around[slice(*(shared_length(part, around) for part in parts))]
                end = at + len(stretch) if np.array_equal(stretch, ids[at : at + len(stretch)]) else None
            end = shared_length(tokenized(0, edges[index])[0], ids) if end is None else end
            mask[at:end] = characters[edges[index - 1]]
            at = end
        return mask
