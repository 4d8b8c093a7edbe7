"""Following the pieces of a conversation through a template: each text, each reasoning, each call's name and values.

A search for a piece can find the template's own words, or another turn's. So every piece is put between two numbered
marks, the conversation is rendered, and the marks that come out show what was kept and where it stands.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from prefpad.data.messages import STRUCTURE_KEYS
from prefpad.data.parts import END_THINK, REASONING, ToolCall
from prefpad.data.records import Message
from prefpad.encode.chat.forms import IMAGE_MARK, with_strings

Kind = Literal["text", "reasoning", "call"]

_CALLS_AS_TEXT = "function_calls"  # a field of OLMo's, which holds calls as that model writes them
# Letters and digits pass through trimming and JSON unchanged.
_MARK = re.compile(r"zq7(\d+)([ab])7qz")
_OPENING_TAG = re.compile(r"<[^<>]{1,40}>\s*")
_CLOSING_TAG = re.compile(r"<[^<>]{1,40}>$")


class TextPiece(NamedTuple):
    turn: int  # the message's place in the conversation
    role: str
    kind: Kind
    text: str


class PieceMark(NamedTuple):
    piece: int
    closes: bool
    repeat: int  # a template may write a piece again, as with a call's name above its result


class Traced:
    """A rendering of marked messages: its `text` without the marks, and the `places` of these in it, in order.

    >>> traced = Traced("User: zq70a7qzHizq70b7qz.")
    >>> traced.text, traced.spans
    ('User: Hi.', {0: [(6, 8)]})
    """

    def __init__(self, marked: str) -> None:
        self.marked = marked
        self.text = _MARK.sub("", marked)
        self.places: dict[PieceMark, int] = {}
        self.spans: dict[int, list[tuple[int, int]]] = {}  # has a piece if either of its marks came through
        self._ends: dict[PieceMark, int] = {}
        seen: Counter[tuple[int, bool]] = Counter()
        opened: dict[int, int] = {}
        removed = 0
        for match in _MARK.finditer(marked):
            piece = int(match[1])
            closes = match[2] == "b"
            mark = PieceMark(piece, closes, seen[piece, closes])
            place = match.start() - removed
            seen[piece, closes] += 1
            removed += len(match[0])
            self.places[mark] = place
            self._ends[mark] = match.end()
            spans = self.spans.setdefault(piece, [])
            if not closes:
                opened[piece] = place
            elif piece in opened:
                spans.append((opened.pop(piece), place))

    def last_shared(self, shorter: "Traced", before: int) -> PieceMark | None:
        """The last mark that a shorter conversation has too, of those that precede any piece from `before` on."""
        order, highest = self._order
        end = bisect_left(highest, before)
        return max((mark for mark in shorter.places if order.get(mark, end) < end), key=order.__getitem__, default=None)

    @cached_property
    def _order(self) -> tuple[dict[PieceMark, int], list[int]]:
        """Each mark's number in the order of the text, and the highest piece up to each."""
        order = {mark: number for number, mark in enumerate(self.places)}
        return order, list(accumulate((mark.piece for mark in self.places), max))

    def after(self, context: "Traced", mark: PieceMark) -> "Traced":
        """This text from `mark` on, after `context` up to it."""
        return Traced(context.marked[: context._ends[mark]] + self.marked[self._ends[mark] :])


def pieces_of(messages: list[Message]) -> list[TextPiece]:
    pieces: list[TextPiece] = []
    marked(messages, pieces)
    return pieces


def marked(messages: list[Message], pieces: list[TextPiece], first_turn: int = 0) -> list[Message]:
    """The messages with marks around their pieces, which are added to `pieces` and numbered by their place there."""

    def mark(kind: Kind, text: str) -> str:
        start, end = _core(text)
        if start == end:
            return text
        number = len(pieces)
        pieces.append(TextPiece(first_turn + len(result), message["role"], kind, text[start:end]))
        return f"{text[:start]}zq7{number}a7qz{text[start:end]}zq7{number}b7qz{text[end:]}"

    result: list[Message] = []
    for message in messages:
        if message["role"] == "assistant":
            result.append(_marked_answer(message, mark))
        else:
            texts = [mark("text", text) for text in message["content"].split(IMAGE_MARK)]
            result.append({**message, "content": IMAGE_MARK.join(texts)})
    return result


def _marked_answer(message: Message, mark: Callable[[Kind, str], str]) -> Message:
    def values(kind: Kind, value: Any) -> Any:
        return with_strings(partial(mark, kind), value)

    def marked_call(call: ToolCall) -> ToolCall:
        function = call["function"]
        return {**call, "function": function | {key: values("call", function[key]) for key in ("name", "arguments")}}

    message = dict(message)
    if not message["content"] and message.keys().isdisjoint((REASONING, "tool_calls", _CALLS_AS_TEXT)):
        # All that it says is in fields that we do not know, and that the template may not know either.
        return {key: value if key in STRUCTURE_KEYS else values("text", value) for key, value in message.items()}
    if REASONING in message:
        message[REASONING] = mark("reasoning", message[REASONING])
    thought, tag, answer = message["content"].rpartition(END_THINK)  # where templates cut
    message["content"] = (mark("reasoning", thought + tag) if tag else "") + mark("text", answer)
    if "tool_calls" in message:
        message["tool_calls"] = list(map(marked_call, message["tool_calls"]))
    if _CALLS_AS_TEXT in message:
        message[_CALLS_AS_TEXT] = values("call", message[_CALLS_AS_TEXT])
    return message


def _core(text: str) -> tuple[int, int]:
    r"""Where a piece starts and ends, within the white space that templates trim and the tags that they look for.

    >>> _core(" Hi\n"), _core("<think>\nHm\n</think>"), _core("<think></think>"), _core("<b>")
    ((1, 3), (8, 10), (7, 7), (0, 3))
    """
    end = len(text.rstrip())
    start = min(len(text) - len(text.lstrip()), end)
    if (tag := _OPENING_TAG.match(text, start, end)) and tag.end() < end:
        start = tag.end()
    if text[start:end] == END_THINK:  # an empty block of reasoning
        return start, start
    if text.endswith(">", start, end) and (tag := _CLOSING_TAG.search(text, max(start + 1, end - 42), end)):
        end = start + len(text[start : tag.start()].rstrip())
    return start, end
