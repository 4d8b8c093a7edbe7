"""An example of conversations as text, with what the user must be told about it.

A cure for what a template leaves out is tried on the example before it is applied or advised.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prefpad.data.parts import END_THINK, THINK
from prefpad.data.records import Message, Text, TextExample
from prefpad.encode.chat.check import CALLS, GENERATION_PROMPT, REASONING, RESULTS, SYSTEM, TOOLS, Checker, Written
from prefpad.encode.chat.forms import Chat, assistant_turns, message_text, with_inline_reasoning, without_reasoning
from prefpad.encode.chat.markers import Markers
from prefpad.encode.chat.template import Switches, Template, TemplateRefusedError, shipped_templates, switches
from prefpad.encode.render import Renderer
from prefpad.encode.settings import EARLIER_REVISION, EncodeSettings

TYPED_MARKER = "with a turn marker or EOS inside a message, which stays text"
REWRITTEN = "with the prompt as the model reads it before it answers, though the chat template rewrites it afterwards"
# A variable such as enable_thinking, where the template tests it or gives it a default.
_SWITCH = re.compile(r"\b(?:(?:if|and|or|not) (\w*thinking)\b(?![.(])|(?<![.\w])(\w*thinking) ?(?:is |\| ?default))")
_EMPTY_THOUGHT = re.compile(r"(<think>|<\|channel>thought)\s*(</think>|<channel\|>)\s*\Z")
LEAVES_OUT = " leaves out: "  # in a reason for skipping, this stands between the template and the cure
_FOR_TOOLS = "set `chat_template` to one that supports tools"
_OTHERWISE = {
    TOOLS: _FOR_TOOLS,
    CALLS: "set `chat_template` to one that writes every call",
    RESULTS: _FOR_TOOLS,
    REASONING: "set `chat_template` to one that keeps reasoning, or remove it from the data",
    SYSTEM: "move it into the first user message",
    GENERATION_PROMPT: "set `chat_template` to one that starts a reply as it prompts for one",
}


@dataclass(slots=True)
class Draft:
    """An example as text. `dropped_content` names what the earlier revision trains without, and `notes` the rest."""

    prompt: str
    sides: list[str]
    scored: list[np.ndarray | None] = field(default_factory=list)  # masks of the sides' characters, if any
    escaped: bool = False
    dropped_content: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rewrites_history: bool = False  # whether a turn reads otherwise here than when it is served, if that was asked
    follows_empty_thought: bool = False  # whether the served prompt ends in one that the template then leaves out


class ChatWriter:
    def __init__(self, renderer: Renderer, settings: EncodeSettings, source: str | None = None) -> None:
        """`source` is a template to use in place of the tokenizer's."""
        self._mends = settings.revision != EARLIER_REVISION
        self._as_served = settings.splits_turns
        tokenizer = renderer.tokenizer
        self._template = Template(tokenizer, (source or tokenizer.chat_template) if renderer.templated else None)
        self._markers = Markers(self._template)
        self._checker = Checker(self._template, self._markers.pattern)
        self._adviser = Adviser(self._checker, forgets=settings.splits_turns)

    def write(self, example: TextExample, *, apart: bool = False, by_turn: bool = False) -> Draft:
        """Each side is the prompt and a reply. For an encoder-decoder, which reads them `apart`, it is only a reply.

        With `by_turn`, each turn is compared with what the template makes of it when it is the last.
        """
        replies = tuple(map(as_messages, example.replies))
        chat = Chat(as_messages(example.prompt), replies, example.tools, example.chat_template_kwargs or {})
        if self._mends:
            chat = self._template.form(chat).with_whole_thoughts(chat)
        chat = self._markers.escape(chat)
        notes = [TYPED_MARKER] if chat.escaped else []
        if apart or not replies:
            if any(message["role"] != "assistant" for reply in replies for message in reply):
                raise TemplateRefusedError("a reply has user or tool turns, which an encoder-decoder cannot be given")
            sides = ["\n\n".join(map(message_text, reply)) for reply in chat.replies]
            return Draft(self._checker.prompt(chat), sides, escaped=chat.escaped, notes=notes)
        written = self._checker.write(chat)
        checker = self._checker
        used = chat
        if self._mends and set(written.lost) - {GENERATION_PROMPT} and (cured := self._adviser.cure(chat, written)):
            written, cure = cured
            checker = cure.checker
            used = cure.chat
            notes.append(cure.note)
        served = _after_empty_thought(written)
        if served and self._as_served:
            written = served
        reasons = {loss: f"without {self._adviser.explain(loss, chat, written.lost)}" for loss in written.lost}
        if written.emptied:
            raise TemplateRefusedError(f"a reply would be empty {reasons[written.emptied]}")
        if written.rewritten:
            notes.append(REWRITTEN)
        if GENERATION_PROMPT in reasons:  # the template's own words, and none of the row's
            notes.append(reasons.pop(GENERATION_PROMPT))
        if reasons and self._mends:
            raise TemplateRefusedError(f"would be trained {'; and '.join(reasons.values())}")
        draft = Draft(written.prompt, written.sides, written.scored, chat.escaped, list(reasons.values()), notes)
        draft.follows_empty_thought = served is not None
        draft.rewrites_history = by_turn and not self._keeps_history(chat, used, checker, written.sides)
        return draft

    def _keeps_history(self, chat: Chat, cured: Chat, checker: Checker, sides: list[str]) -> bool:
        """Whether each turn stands in its side after the prompt that is served for it, and as `checker` ends it."""
        for reply, side in zip(cured.replies, sides, strict=True):
            for start, end in assistant_turns(reply):
                turn = replace(cured, prompt=cured.prompt + reply[:start], replies=(reply[start:end],))
                served = self._checker.prompt(replace(turn, options=chat.options))
                if not side.startswith(served) or not checker.closes(turn, side):
                    return False
        return True


def _after_empty_thought(written: Written) -> Written | None:
    """The sides with the empty thought that ends their prompt, as in Gemma 4. None unless each lacks only that."""
    if GENERATION_PROMPT not in written.lost or not (thought := _EMPTY_THOUGHT.search(written.prompt)):
        return None
    at = thought.start()
    rests = [side[at:] for side in written.sides if side.startswith(written.prompt[:at])]
    if len(rests) < len(written.sides) or any(rest.lstrip().startswith(thought.groups()) for rest in rests):
        return None
    return replace(
        written,
        sides=[written.prompt + rest for rest in rests],
        scored=[None if mask is None else np.insert(mask, at, [False] * len(thought[0])) for mask in written.scored],
        lost=[loss for loss in written.lost if loss != GENERATION_PROMPT],
    )


def as_messages(text: Text) -> list[Message]:
    assert not isinstance(text, str)
    return text


class _Candidate(NamedTuple):
    advice: str  # for a user who would apply it
    note: str  # for one who is told that it was applied
    checker: Checker
    chat: Chat


class Adviser:
    def __init__(self, checker: Checker, *, forgets: bool) -> None:
        """If it `forgets`, a cure may also take out the prompt's reasoning, which the served prompt lacks."""
        self._forgets = forgets
        self.checker = checker
        source = checker.template.source
        self._text = (source.get("default", "") if isinstance(source, dict) else source or "").strip()
        self._cures: dict[tuple[str, Switches, frozenset[str]], str] = {}

    def cure(self, chat: Chat, written: Written) -> tuple[Written, _Candidate] | None:
        """The pair written so that it loses nothing, and how. Its prompt must stay the one that is served."""
        if REASONING in written.lost and written.prompt.rstrip().endswith(END_THINK):
            return None  # that prompt turns thinking off
        for candidate in self._candidates(written.lost, chat):
            with suppress(TemplateRefusedError):
                if self._forgets and candidate.checker.prompt(candidate.chat) != written.prompt:
                    prompt = list(map(without_reasoning, chat.prompt))
                    candidate = candidate._replace(chat=replace(candidate.chat, prompt=prompt))
                if candidate.checker.prompt(candidate.chat) != written.prompt:
                    continue
                cured = candidate.checker.write(candidate.chat)
                if set(cured.lost) <= set(written.lost) & {GENERATION_PROMPT}:
                    lost = " and ".join(loss for loss in written.lost if loss != GENERATION_PROMPT)
                    note = f"{candidate.note}, to keep {lost}, which {self._name()} would leave out"
                    return cured, candidate._replace(note=note)
        return None

    def explain(self, loss: str, chat: Chat, lost: list[str]) -> str:
        """For example `tool calls, which the chat template "gemma3" leaves out: set ...`."""
        # Which cure works depends on what else the replies hold, such as a later question.
        messages = (message for reply in chat.replies for message in reply)
        key = loss, switches(chat), frozenset(word for message in messages for word in (message["role"], *message))
        if key not in self._cures:
            self._cures[key] = self._advice(loss, chat, lost)
        return f"{loss}, which {self._name()}{LEAVES_OUT}{self._cures[key]}"

    def _name(self) -> str:
        if path := shipped_templates().get(self._text):
            return f'the chat template "{path.stem}"'
        model = self.checker.template.tokenizer.name_or_path
        return f"the chat template in use for {model}" if model else "the chat template"

    def _advice(self, loss: str, chat: Chat, lost: list[str]) -> str:
        for candidate in self._candidates([loss], chat):
            with suppress(TemplateRefusedError):
                if set(candidate.checker.write(candidate.chat).lost) <= set(lost) - {loss}:
                    return candidate.advice
        return _OTHERWISE.get(loss, "set `chat_template` to one that keeps it")

    def _candidates(self, lost: list[str], chat: Chat) -> Iterator[_Candidate]:
        if self._variant:
            path, checker = self._variant
            advice = f"set `chat_template` to TRL's training variant, {path}"
            yield _Candidate(advice, f'written by TRL\'s template "{path.stem}"', checker, chat)
        if REASONING not in lost and GENERATION_PROMPT not in lost:
            return
        has_own_form = False
        for name in dict.fromkeys(map("".join, _SWITCH.findall(self._text))):
            for value in (True, False):
                switch = f'"{name}" to {str(value).lower()}'
                switched = replace(chat, options={**chat.options, name: value})
                advice = f"set {switch} in the rows' `chat_template_kwargs`"
                yield _Candidate(advice, f"written after setting {switch}", self.checker, switched)
                has_own_form |= self.checker.template.form(switched).own_reasoning_tags
        if has_own_form:  # the model must not learn a second way to write its reasoning
            return
        inline = replace(chat, replies=tuple(list(map(with_inline_reasoning, reply)) for reply in chat.replies))
        advice = f"to train on it anyway, put it into the reply's text between {THINK} tags"
        yield _Candidate(advice, f"written with {THINK} tags", self.checker, inline)
        if self._variant:
            path, checker = self._variant
            advice += f", and set `chat_template` to TRL's training variant, {path}"
            yield _Candidate(advice, f'written with {THINK} tags by TRL\'s template "{path.stem}"', checker, inline)

    @cached_property
    def _variant(self) -> tuple[Path, Checker] | None:
        """The variant of the template that TRL has for training."""
        path = shipped_templates().get(self._text)
        if not path or not (variant := path.with_stem(f"{path.stem}_training")).is_file():
            return None
        template = Template(self.checker.template.tokenizer, variant.read_text(encoding="utf-8"))
        return variant, Checker(template, self.checker.turn_markers)
