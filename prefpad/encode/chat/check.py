"""What a template made of a pair: one context for both replies, the text that is scored, and what went missing."""

import json
import re
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from prefpad.data.boundary import common_length
from prefpad.data.records import Message
from prefpad.encode.chat.forms import Chat, assistant_turns
from prefpad.encode.chat.template import Template, TemplateRefusedError, switches
from prefpad.encode.chat.trace import TextPiece, Traced, marked, pieces_of

TOOLS = "their `tools`"
CALLS = "tool calls"
RESULTS = "tool results"
REASONING = "a reply's reasoning"
REPLY_TEXT = "some of a reply's text"
PROMPT_TEXT = "some of the prompt's text"
SYSTEM = "their system message"
GENERATION_PROMPT = "the end of the generation prompt"

_OF_ROLES = {"tool": RESULTS, "system": SYSTEM, "developer": SYSTEM}
_SHAPES_KEPT = 100_000
_ANSWERS_KEPT = 3  # in a conversation that is shortened to find where its last turn ends


@dataclass(slots=True)
class Written:
    """A pair as text. Each side starts with the prompt, give or take the end of its generation prompt."""

    prompt: str
    sides: list[str]
    scored: list[np.ndarray | None]  # for each character of a side; None where all that follows the prompt is scored
    lost: list[str] = field(default_factory=list)
    emptied: str | None = None  # the loss that leaves one of the assistant's turns with nothing to say
    rewritten: bool = False  # whether the template wrote the prompt differently before a reply

    def is_sound(self) -> bool:
        return not self.lost and not self.rewritten and all(mask is None for mask in self.scored)


class Checker:
    """Tracing costs three more renderings. Once a pair has come through whole, a search will do for its like."""

    def __init__(self, template: Template, turn_markers: re.Pattern[str]) -> None:
        self.template = template
        self.turn_markers = turn_markers
        self._sound_shapes: set[int] = set()

    def prompt(self, chat: Chat) -> str:
        """What the model reads before it answers, unchecked."""
        chat = self.template.form(chat).moved(chat)
        return self.template.write(chat.prompt, chat, closed=False)

    def write(self, chat: Chat) -> Written:
        chat = self.template.form(chat).moved(chat)
        prompt = self.template.write(chat.prompt, chat, closed=False)
        sides = [self.template.write(chat.prompt + reply, chat, closed=True) for reply in chat.replies]
        pieces = [pieces_of(messages) for messages in (chat.prompt, *chat.replies)]
        shape = _shape(chat, pieces)
        written = Written(prompt, sides, [None] * len(sides))
        found = all(map(_is_one_voice, chat.replies)) and _all_found(written, pieces)
        if not found or shape not in self._sound_shapes:
            if traced := self._traced(chat, written):
                written = traced
                if traced.is_sound() and len(self._sound_shapes) < _SHAPES_KEPT:
                    self._sound_shapes.add(shape)
            elif not found:
                raise TemplateRefusedError("the chat template rewrites its text, so the assistant's is not found")
        answers = (side for side, reply in zip(written.sides, chat.replies, strict=True) if _speaks_first(reply))
        if not all(side.startswith(prompt) for side in answers):
            written.lost.append(GENERATION_PROMPT)
        return written

    def closes(self, chat: Chat, side: str) -> bool:
        """Whether `side` opens with the text of a chat that has one reply, but for an EOS that ends the document."""
        chat = self.template.form(chat).moved(chat)
        text = self.template.write(chat.prompt + chat.replies[0], chat, closed=True)
        if side.startswith(text):
            return True
        text = text.removesuffix(self.template.tokenizer.eos_token or "")
        ends_a_turn = any(marker.end() == len(text.rstrip()) for marker in self.turn_markers.finditer(text))
        return ends_a_turn and side.startswith(text)

    def _traced(self, chat: Chat, as_given: Written) -> Written | None:
        """None if the marks changed what the template does, so that they say nothing about the true text."""
        context: list[TextPiece] = []
        messages = marked(chat.prompt, context)
        prompt = Traced(self.template.write(messages, chat, closed=False))
        written = Written(prompt.text, [], [])
        sides = []
        for reply, text in zip(chat.replies, as_given.sides, strict=True):
            pieces = list(context)
            talk = messages + marked(reply, pieces, len(messages))
            side = Traced(self.template.write(talk, chat, closed=True))
            if side.text != text or prompt.text != as_given.prompt:
                return None
            # Both replies get the context that the model has when it starts to answer.
            mark = side.last_shared(prompt, len(context))
            if mark and not side.text.startswith(prompt.text[: prompt.places[mark]]):
                side = side.after(prompt, mark)
                written.rewritten = True
            _note_losses(written, side, pieces, len(messages))
            written.sides.append(side.text)
            sides.append((side, talk, pieces))
        shared = min(common_length(prompt.text, text) for text in written.sides)
        written.scored = [self._scored(*side, chat, shared) for side in sides]
        if chat.tools and self.template.write(chat.prompt, replace(chat, tools=None), closed=False) == prompt.text:
            written.lost.append(TOOLS)
        return written

    def _scored(
        self, side: Traced, talk: list[Message], pieces: list[TextPiece], chat: Chat, shared: int
    ) -> np.ndarray | None:
        """Mark the assistant's turns of the reply, which starts at `shared`, from after their headers to their ends."""
        first = len(chat.prompt)
        spans = [(pieces[number], span) for number, found in side.spans.items() for span in found]
        others = [span for piece, span in spans if not _is_answer(piece, first) and span[1] > shared]
        if not others and _is_one_voice(talk[first:]):
            return None
        scored = np.zeros(len(side.text), dtype=bool)
        edges = _Edges(self.template, self.turn_markers, side, talk, pieces, chat)
        for start, end in assistant_turns(talk[first:]):
            opening = edges.after(first + start, closed=False)
            closing = edges.after(first + end, closed=True) if first + end < len(talk) else None
            scored[opening:closing] = True
        # Some templates move a piece out of its turn, such as the words beside a call to after its result.
        for piece, (start, end) in spans:
            if _is_answer(piece, first) and piece.kind != "call":
                scored[start:end] = True
        for start, end in others:
            scored[start:end] = False
        return scored


@dataclass
class _Edges:
    """Where in `side` the turns of `talk` end.

    The conversation up to a turn is compared with it only from its last piece on, as a template may write earlier turns
    anew. To keep the time linear, its middle is left out, unless that changes how it ends, as where turns are numbered.
    """

    template: Template
    turn_markers: re.Pattern[str]
    side: Traced
    talk: list[Message]
    pieces: list[TextPiece]
    chat: Chat

    def __post_init__(self) -> None:
        self.answers = [start for start, _ in assistant_turns(self.talk)]
        self.confirmed: set[str] = set()  # endings that came out the same with the middle and without

    def after(self, turns: int, *, closed: bool) -> int:
        if (recent := bisect_left(self.answers, turns) - _ANSWERS_KEPT) <= 0:
            return self._edge(*self._ending(self.talk[:turns], turns, closed), closed)
        short = None
        with suppress(TemplateRefusedError):
            short = self._ending(self.talk[: self.answers[0]] + self.talk[self.answers[recent] : turns], turns, closed)
        if short and (short[1] in self.confirmed or self.side.text.startswith(short[1], short[0])):
            return self._edge(*short, closed)
        whole = self._ending(self.talk[:turns], turns, closed)
        if whole == short:
            self.confirmed.add(whole[1])
        return self._edge(*whole, closed)

    def _ending(self, messages: list[Message], turns: int, closed: bool) -> tuple[int, str]:
        """The place in `side` of the messages' last piece, and what the template writes after that piece."""
        shorter = Traced(self.template.write(messages, self.chat, closed=closed))
        mark = self.side.last_shared(shorter, bisect_left(self.pieces, turns, key=lambda piece: piece.turn))
        return (self.side.places[mark], shorter.text[shorter.places[mark] :]) if mark else (0, shorter.text)

    def _edge(self, start: int, tail: str, closed: bool) -> int:
        side = self.side
        edge = start + common_length(tail, side.text[start : start + len(tail)])
        if closed and edge < start + len(tail):  # a last turn may end with another token than the others do
            marker = self.turn_markers.search(side.text, start)
            if marker and marker.start() <= edge:
                return max(edge, marker.end())
        return edge


def _note_losses(written: Written, side: Traced, pieces: list[TextPiece], first: int) -> None:
    """Enter the pieces that `side` lacks. Its reply starts at turn `first`."""
    for _, group in groupby(enumerate(pieces), lambda numbered: numbered[1].turn):
        turn = list(group)
        for number, piece in turn:
            loss = _loss(piece, first)
            if loss and loss not in written.lost and not _is_whole(piece, side, number, first):
                written.lost.append(loss)
        said = [(number, piece) for number, piece in turn if piece.kind != "reasoning"] or turn
        if _is_answer(last := said[-1][1], first) and not any(number in side.spans for number, _ in said):
            written.emptied = written.emptied or _loss(last, first)


def _loss(piece: TextPiece, first: int) -> str | None:
    """What to call a missing piece. None for reasoning in the prompt, which many templates mean to leave out."""
    if piece.kind == "call":
        return CALLS
    if piece.kind == "reasoning":
        return REASONING if piece.turn >= first else None
    return _OF_ROLES.get(piece.role, REPLY_TEXT if piece.turn >= first else PROMPT_TEXT)


def _is_whole(piece: TextPiece, side: Traced, number: int, first: int) -> bool:
    """Escapes may lengthen a piece, and its white space may change."""
    if piece.role == "assistant" and piece.turn < first:  # it may have lost reasoning in the template's own tags
        return number in side.spans
    return any(
        end - start >= len(piece.text) or _ink(side.text[start:end]) >= _ink(piece.text)
        for start, end in side.spans.get(number, ())
    )


def _all_found(written: Written, pieces: list[list[TextPiece]]) -> bool:
    """Whether the prompt's pieces are in the text that the sides share with it, and each reply's are after that."""
    prompt = written.prompt
    start = 0
    shared = min(len(prompt) if side.startswith(prompt) else common_length(prompt, side) for side in written.sides)
    for piece in pieces[0]:
        if piece.kind != "reasoning":
            if (place := _find(piece, prompt, start, shared)) < 0:
                return False
            start = place if piece.role == "user" else start
    replies = zip(written.sides, pieces[1:], strict=True)
    return all(_find(piece, side, shared, len(side)) >= 0 for side, reply in replies for piece in reply)


def _find(piece: TextPiece, text: str, start: int, end: int) -> int:
    place = text.find(piece.text, start, end)
    return place if place >= 0 else text.find(json.dumps(piece.text, ensure_ascii=False)[1:-1], start, end)


def _shape(chat: Chat, pieces: list[list[TextPiece]]) -> int:
    """Equal for pairs that differ only in their words."""
    turns = tuple(
        tuple((message["role"], *message) for message in messages) for messages in (chat.prompt, *chat.replies)
    )
    kinds = tuple(tuple((piece.turn, piece.kind) for piece in part) for part in pieces)
    return hash((turns, kinds, bool(chat.tools), switches(chat)))


def _is_answer(piece: TextPiece, first: int) -> bool:
    return piece.role == "assistant" and piece.turn >= first


def _is_one_voice(reply: list[Message]) -> bool:
    return all(message["role"] == "assistant" for message in reply)


def _speaks_first(reply: list[Message]) -> bool:
    return bool(reply) and reply[0]["role"] == "assistant"


def _ink(text: str) -> int:
    return sum(map(len, text.split()))
