"""An example of conversations as text, with what the user must be told about it."""

from dataclasses import dataclass, field

import numpy as np

from prefpad.data.records import Message, Text, TextExample
from prefpad.encode.backend import Tokenizer
from prefpad.encode.chat.advice import Adviser
from prefpad.encode.chat.check import GENERATION_PROMPT, Checker
from prefpad.encode.chat.forms import Chat, message_text
from prefpad.encode.chat.markers import Markers
from prefpad.encode.chat.template import Template, TemplateRefusedError
from prefpad.encode.settings import EARLIER_REVISION

TYPED_MARKER = "with a turn marker or EOS inside a message, which stays text"
REWRITTEN = "with the prompt as the model reads it before it answers, though the chat template rewrites it afterwards"


@dataclass(slots=True)
class Draft:
    """An example as text. `losses` name content that the earlier revision trains without, and `notes` the rest."""

    prompt: str
    sides: list[str]
    scored: list[np.ndarray | None] = field(default_factory=list)  # masks of the sides' characters, if any
    escaped: bool = False
    losses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class ChatWriter:
    def __init__(self, tokenizer: Tokenizer, *, templated: bool, revision: int, source: str | None = None) -> None:
        """`source` is a template to use in place of the tokenizer's."""
        self._mends = revision != EARLIER_REVISION
        self._template = Template(tokenizer, (source or tokenizer.chat_template) if templated else None)
        self._markers = Markers(self._template)
        self._checker = Checker(self._template, self._markers.pattern)
        self._adviser = Adviser(self._checker)

    def joined(self, example: TextExample) -> Draft:
        """For a decoder: each side is the prompt and a reply."""
        chat = self._chat(example, *example.replies)
        written = self._checker.write(chat)
        notes = [TYPED_MARKER] * chat.escaped
        if self._mends and set(written.lost) - {GENERATION_PROMPT} and (cured := self._adviser.cure(chat, written)):
            written, note = cured
            notes.append(note)
        reasons = {loss: f"without {self._adviser.explain(loss, chat, written.lost)}" for loss in written.lost}
        if written.emptied:
            raise TemplateRefusedError(f"a reply would be empty {reasons[written.emptied]}")
        if written.rewritten:
            notes.append(REWRITTEN)
        if GENERATION_PROMPT in reasons:  # the template's own words, and none of the row's
            notes.append(reasons.pop(GENERATION_PROMPT))
        if reasons and self._mends:
            raise TemplateRefusedError(f"would be trained {'; and '.join(reasons.values())}")
        return Draft(written.prompt, written.sides, written.scored, chat.escaped, list(reasons.values()), notes)

    def apart(self, example: TextExample) -> Draft:
        """For an encoder-decoder: each side is only a reply."""
        chat = self._chat(example, *example.replies)
        if any(message["role"] != "assistant" for reply in chat.replies for message in reply):
            raise TemplateRefusedError("a reply has user or tool turns, which an encoder-decoder cannot be given")
        sides = ["\n\n".join(map(message_text, reply)) for reply in chat.replies]
        prompt = self._template.write(chat.prompt, chat, closed=False)
        return Draft(prompt, sides, escaped=chat.escaped, notes=[TYPED_MARKER] * chat.escaped)

    def prompt(self, example: TextExample) -> Draft:
        """Only the prompt, unchecked."""
        chat = self._chat(example)
        return Draft(self._checker.prompt(chat), [], escaped=chat.escaped)

    def _chat(self, example: TextExample, *replies: Text) -> Chat:
        sides = tuple(map(as_messages, replies))
        chat = Chat(as_messages(example.prompt), sides, example.tools, example.chat_template_kwargs or {})
        if self._mends:
            chat = self._template.form(chat).with_whole_thoughts(chat)
        return self._markers.escape(chat)


def as_messages(text: Text) -> list[Message]:
    assert not isinstance(text, str)
    return text
