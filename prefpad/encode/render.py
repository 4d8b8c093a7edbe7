"""Messages and text as the tokenizer should see them: templates, the plain form, and one BOS and EOS each."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateSyntaxError

from prefpad.data.records import Message, Pair, Text
from prefpad.encode.backend import text_ids, unchanged
from prefpad.encode.settings import Frame, is_unicode
from prefpad.encode.stems import splits_at_words, stem_length
from prefpad.errors import PrefPadError


class TemplateRefusedError(PrefPadError):
    """One pair cannot be rendered, for example because the chat template wants its roles to alternate."""


@dataclass(frozen=True, slots=True)
class Rendered:
    """Text to tokenize, or ids where the tokenizer must template and tokenize in one go."""

    content: str | list[int]
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    stem: int = 0  # the characters that other texts share, and that may be tokenized apart from the rest

    def parts(self) -> list[str]:
        if not isinstance(self.content, str):
            return []
        return [self.content[: self.stem], self.content[self.stem :]] if self.stem else [self.content]


class Renderer:
    def __init__(self, tokenizer: Any, frame: Frame, *, seq2seq: bool) -> None:
        self.tokenizer = tokenizer
        self.frame = frame
        # A template describes one stream of turns, which an encoder-decoder model does not read.
        self.templated = bool(tokenizer.chat_template) and not seq2seq
        self.eos: str | None = None if frame.encoder or seq2seq else tokenizer.eos_token
        template = str(tokenizer.chat_template or "")
        self.splits_at_words = splits_at_words(tokenizer)
        self.shows_tools = not self.templated or "tools" in template
        specials = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        # Some templates build their `<|role|>` markers from pieces, and so never spell them out.
        markers = (token for token in specials if token in template or token.startswith("<|"))
        self._markers = tuple(filter(None, (tokenizer.bos_token, *markers)))

    def is_rendered(self, text: str) -> bool:
        """Whether a text has been through a chat template already: it opens with BOS or a turn's marker."""
        return text.lstrip().startswith(self._markers)

    def render(self, text: Text, pair: Pair, *, closed: bool) -> Rendered:
        """A `closed` text ends with a finished reply; an open one waits for the assistant."""
        if not isinstance(text, str):
            if self.templated:
                return Rendered(self._apply_template(text, pair, closed))
            text = plain_form(text, pair.tools, closed=closed)
        if closed and self.eos and not text.rstrip().endswith(self.eos):
            text += self.eos
        return Rendered(_valid(text), self.frame.prefix, self.frame.suffix if closed and not self.eos else ())

    def with_stem(self, texts: list[Rendered]) -> list[Rendered]:
        """Mark what a prompt, given first, shares with the texts that continue it."""
        contents = [text.content for text in texts if isinstance(text.content, str)]
        if not self.splits_at_words or len(contents) < len(texts):
            return texts
        stem = stem_length(*contents)
        return [replace(text, stem=stem) for text in texts]

    def tokenize(self, texts: Sequence[Rendered]) -> list[np.ndarray]:
        """Tokenize in one call, each distinct text once, and add the special tokens that a text lacks."""
        distinct = list(dict.fromkeys(part for text in texts for part in text.parts()))
        known = dict(zip(distinct, text_ids(self.tokenizer, distinct), strict=True))
        result = []
        for text in texts:
            parts = [known[part] for part in text.parts()]
            ids = np.concatenate(parts) if parts else np.array(text.content, dtype=np.int64)
            if text.prefix and tuple(ids[: len(text.prefix)]) != text.prefix:
                ids = np.concatenate([text.prefix, ids])
            if text.suffix and tuple(ids[-len(text.suffix) :]) != text.suffix:
                ids = np.concatenate([ids, text.suffix])
            result.append(ids)
        return result

    def ids(self, text: Text, pair: Pair, *, closed: bool) -> np.ndarray:
        return self.tokenize([self.render(text, pair, closed=closed)])[0]

    def _apply_template(self, messages: list[Message], pair: Pair, closed: bool) -> str | list[int]:
        try:
            with unchanged(self.tokenizer):
                content = self.tokenizer.apply_chat_template(
                    messages,
                    tokenize=bool(getattr(self.tokenizer, "sanitize_control_tokens", False)),
                    return_dict=False,
                    add_generation_prompt=not closed,
                    **{"tools": pair.tools or None, **(pair.chat_template_kwargs or {})},
                )
        except TemplateSyntaxError as error:
            raise PrefPadError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {str(error).rstrip('.')}. Mend it, "
                "or give another as `chat_template`."
            ) from None
        except Exception as error:  # a template is a program, and fails with whatever its operations raise
            raise TemplateRefusedError(f"the chat template refuses it: {str(error)[:120].rstrip('.')}") from None
        return _valid(content) if isinstance(content, str) else content


def _valid(text: str) -> str:
    if not is_unicode(text):
        raise TemplateRefusedError("broken Unicode character")
    return text


def plain_form(messages: list[Message], tools: list[dict[str, Any]] | None = None, *, closed: bool) -> str:
    r"""A conversation for a tokenizer with no chat template.

    >>> plain_form([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}], closed=False)
    'System: Be brief.\n\nUser: Hi\n\nAssistant:'
    """
    turns = [f"Tools: {json.dumps(tools, ensure_ascii=False)}"] if tools else []
    turns += [f"{message['role'].capitalize()}: {message_text(message)}" for message in messages]
    return "\n\n".join(turns if closed else [*turns, "Assistant:"])


def message_text(message: Message) -> str:
    """A message's words, followed by its tool calls as JSON."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(part.get("text") or "" for part in content)
    calls = message.get("tool_calls")
    return f"{content} {json.dumps(calls, ensure_ascii=False)}".lstrip() if calls else content


def use_chat_template(tokenizer: Any, template: str | None) -> None:
    """Set the tokenizer's template from Jinja text or a file of it, so that it is also saved with the model."""
    if template is None:
        return
    template = os.fspath(template)
    if not _is_jinja(template):
        try:
            name, template = template, Path(template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise PrefPadError(
                f"`chat_template` is neither Jinja text nor a UTF-8 file that can be read: {str(error)[:200]}."
            ) from None
        if not _is_jinja(template):
            raise PrefPadError(f"{name} holds no Jinja. Give `chat_template` a file such as chat_template.jinja.")
    tokenizer.chat_template = template


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
