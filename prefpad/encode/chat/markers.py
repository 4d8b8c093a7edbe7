"""Turn markers that someone typed into a message. They stay text, or else a user's words could end their own turn.

They are put between private-use characters, which pass through a chat template unchanged.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from prefpad.data.records import Message
from prefpad.encode.backend import Tokenizer, unchanged
from prefpad.encode.chat.forms import Chat, with_strings
from prefpad.encode.chat.template import Template

# Tags of reasoning and of tools belong in a message, though a template writes some of them in every turn.
_TAG = re.compile(r"think|thought|reason|channel|tool.?(call|res|out)|function", re.IGNORECASE)
_PUNCTUATED = re.compile(r"\w.*[^\w\s]|[^\w\s].*\w")
_OPEN = "\U000f0000"
_CLOSE = "\U000f0001"
_NO_MARKS = dict.fromkeys(map(ord, _OPEN + _CLOSE))
_MARK = re.compile(f"([{_OPEN}{_CLOSE}])")

Encode = Callable[[str], list[int]]


class Markers:
    def __init__(self, template: Template) -> None:
        self.tokenizer = tokenizer = template.tokenizer
        frames = template.turn_frames()
        added = tokenizer.added_tokens_decoder.values()
        framing = [token.content for token in added if token.content in frames and _PUNCTUATED.search(token.content)]
        markers = [tokenizer.bos_token, tokenizer.eos_token, *(token for token in framing if not _TAG.search(token))]
        self.pattern = re.compile(_any_of(map(re.escape, _longest_first(markers))))
        # A tokenizer can ask for all of its control tokens to be kept as text, wherever they stand.
        self._thorough = bool(getattr(tokenizer, "sanitize_control_tokens", False))
        if self._thorough:
            listed = tokenizer.chat_control_tokens
            own = str(template.source) if listed is None else listed
            markers = [token.content for token in added if token.special or token.content in own]
        self._typed = re.compile(_any_of(map(self._spelling, _longest_first(markers))))

    def escape(self, chat: Chat) -> Chat:
        """Mark the typed markers for `escaped_ids`. One that ends the assistant's message is left to end its turn."""
        if not self._holds_any([chat.prompt, *chat.replies, chat.tools, chat.options if self._thorough else None]):
            return chat
        prompt, *replies = ([self._message(message) for message in part] for part in (chat.prompt, *chat.replies))
        options = self._marked(chat.options) if self._thorough else chat.options
        escaped = Chat(prompt, tuple(replies), self._marked(chat.tools), options)
        return chat if escaped == chat else replace(escaped, escaped=True)

    def _message(self, message: Message) -> Message:
        text = message["content"]
        ending = ""
        if message["role"] == "assistant" and not self._thorough:
            end = len(text.rstrip())
            for marker in reversed(list(self.pattern.finditer(text))):
                end = len(text[: marker.start()].rstrip()) if marker.end() == end else end
            ending = text[end:]
            text = text[:end]
        return {**self._marked(message), "content": self._marked(text) + ending}

    def _marked(self, value: Any) -> Any:
        """Marks that its strings already hold are taken out."""
        return with_strings(lambda text: self._typed.sub(rf"{_OPEN}\g<0>{_CLOSE}", text.translate(_NO_MARKS)), value)

    def _holds_any(self, values: list[Any]) -> bool:
        while values:
            value = values.pop()
            if isinstance(value, str):
                if self._typed.search(value):
                    return True
            elif isinstance(value, list | dict):
                values += value.values() if isinstance(value, dict) else value
        return False

    def _spelling(self, token: str) -> str:
        """A pattern for the token. A Unigram model would make the token from its text, so gets that in two parts."""
        if self.tokenizer.convert_tokens_to_ids(token) in without_added_tokens(self.tokenizer)(token):
            return f"{re.escape(token[0])}(?={re.escape(token[1:])})"
        return re.escape(token)


def _longest_first(tokens: Iterable[str | None]) -> list[str]:
    return sorted({token for token in tokens if token and not token.isspace()}, key=len, reverse=True)


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(patterns) or "(?!)"


def escaped_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of a marked text. Each mark ends a token, also where a template has parted it from its twin."""

    def usual(piece: str) -> list[int]:
        return tokenizer.encode(piece, add_special_tokens=False)

    parts = _MARK.split(text)
    added = tokenizer.added_tokens_encoder
    with unchanged(tokenizer):
        ids = usual(parts[0])
        for before, piece, after in zip(parts[1::2], parts[2::2], [*parts[3::2], ""], strict=False):
            typed = before + after == _OPEN + _CLOSE and piece in added
            ids += _in_mid_text(without_added_tokens(tokenizer) if typed else usual, piece)
    return ids


def without_added_tokens(tokenizer: Tokenizer) -> Encode:
    """The tokenizer's own vocabulary alone. `split_special_tokens` would miss the added tokens that are not special."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return lambda text: tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    bare = type(backend)(backend.model)
    for stage in ("normalizer", "pre_tokenizer"):
        if getattr(backend, stage) is not None:
            setattr(bare, stage, getattr(backend, stage))
    return lambda text: bare.encode(text).ids


def _in_mid_text(encode: Encode, piece: str) -> list[int]:
    """SentencePiece puts a space before the start of a text. A line end in front takes that space, and is cut off."""
    lead = encode("\n")
    joined = encode(f"\n{piece}")
    return joined[len(lead) :] if joined[: len(lead)] == lead else encode(piece)
