"""One example as text, divided into spans by what training does with their tokens."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np

from prefpad.data.images import ImageFile
from prefpad.data.records import Comparison, DataKind, Text, TextExample, two_sides
from prefpad.encode.backend import Tokenizer
from prefpad.encode.chat.forms import message_text
from prefpad.encode.encoder import EncodedExample
from prefpad.encode.images import ImageEncoder
from prefpad.encode.tokens import TokenExample, shared_length
from prefpad.report.records import Mark, ShownExample, ShownImage, ShownPart, Span

Marked = list[tuple[int, Mark]]

_SHARED_CHARS = 60
_CHARACTER_BYTES = 4  # in UTF-8 at most, and so the most tokens that one character is spread over


def text_example(example: TextExample) -> ShownExample:
    def spans(text: Text, mark: Mark) -> list[Span]:
        if isinstance(text, str):
            return [Span(mark, len(text), text)]
        turns = ((message["role"], message_text(message)) for message in text)
        return [Span(mark, len(words), f"{role}: {words}") for role, words in turns]

    return _shown(example, spans(example.prompt, "prompt"), [[spans(reply, "reply")] for reply in example.replies])


def token_example(
    encoded: EncodedExample, tokenizer: Tokenizer, task: str, images: ImageEncoder | None = None
) -> ShownExample:
    """The spans that are not cut hold exactly the tokens that the model reads."""
    whole = encoded.whole
    fitted = encoded.fitted
    prompt = _with_cuts(whole.prompt, fitted.prompt, ["prompt"] * len(fitted.prompt))

    def spans(context: Marked, marked: Marked) -> list[Span]:
        found = _spans(context, marked, tokenizer)
        token = tokenizer.decode([images.token_id]) if images and whole.images else ""
        return [replace(span, text=_with_counts(span.text, token)) for span in found] if token else found

    def reply(index: int) -> list[list[Span]]:
        if whole.rewinds[index] is not None:
            cut: Marked = [(token, "cut") for token in whole.replies[index][len(fitted.replies[index]) :].tolist()]
            sequences = _turns(fitted, index)
            sequences[-1] += cut
            found = [spans(prompt, sequences[0][len(fitted.prompt) :]), *(spans([], each) for each in sequences[1:])]
            return [[_with_end_only(span) if span.mark == "shared" else span for span in each] for each in found]
        after = fitted.replies[index]
        scored = fitted.masks[index]
        marks: list[Mark] = ["reply" if task == "reward" else "scored"] * len(after)  # a reward is for the whole
        if task != "reward" and scored is not None:
            marks = ["scored" if counts else "unscored" for counts in scored]
        return [spans(prompt, _with_cuts(whole.replies[index], after, marks))]

    return _shown(fitted, spans([], prompt), list(map(reply, range(len(fitted.replies)))))


def comparisons_of(example: TextExample | TokenExample) -> Sequence[Comparison]:
    """Those of a group, or the one of a pair."""
    if example.kind is DataKind.PAIRS:
        return [Comparison(0, 1, example.numbers.get("target", 1.0))]
    return example.comparisons


def _shown(example: TextExample | TokenExample, prompt: list[Span], replies: list[list[list[Span]]]) -> ShownExample:
    """Each reply is one sequence of spans, or several. A group's replies are shown from the best down."""
    order = list(range(len(replies)))
    names = ["Chosen", "Rejected"]
    if example.kind is DataKind.GROUPS:
        won = np.zeros(len(replies))
        for each in example.comparisons:
            won[each.better] += each.target
            won[each.worse] += 1 - each.target
        met = np.bincount(
            [index for each in example.comparisons for index in (each.better, each.worse)], minlength=len(won)
        )
        order.sort(key=lambda index: -float(won[index]) / (met[index] or 1))
        names = [f"Reply {index + 1}, wins {won[index]:.3g} of {met[index]}" for index in range(len(replies))]
    elif len(replies) == 1:
        names = [{None: "Reply", True: "Desirable", False: "Undesirable"}[example.label]]
    parts = [
        ShownPart(f"{names[index]}, sequence {number}" if replies[index][1:] else names[index], spans)
        for index in order
        for number, spans in enumerate(replies[index], 1)
    ]
    best, *others = ([span for spans in replies[index] for span in spans] for index in order)
    chosen, rejected = (best, others[-1]) if others else two_sides([best], example.label is not False, [])
    return ShownExample(example.origin, prompt, chosen, rejected, parts, shown_images(example))


def _turns(example: TokenExample, reply: int) -> list[Marked]:
    """Each of a reply's sequences, in which the start that the one before has too is marked as shared."""
    found = []
    before = example.prompt
    for ids, scored in example.samples(reply):
        marks: list[Mark] = ["unscored"] * len(ids)
        shared = shared_length(before, ids)
        marks[:shared] = ["shared"] * shared
        for position in scored.tolist():
            marks[position] = "scored"
        found.append(list(zip(ids.tolist(), marks, strict=True)))
        before = ids
    return found


def _with_end_only(span: Span) -> Span:
    return replace(span, text=f"…{span.text[-_SHARED_CHARS:]}") if len(span.text) > _SHARED_CHARS else span


def _with_counts(text: str, token: str) -> str:
    """
    >>> _with_counts("[IMG][IMG][IMG]Why?", "[IMG]")
    '⟨3 of [IMG]⟩Why?'
    """
    return re.sub("{0}( ?{0})+".format(re.escape(token)), lambda run: f"⟨{run[0].count(token)} of {token}⟩", text)


def _with_cuts(before: np.ndarray, after: np.ndarray, marks: list[Mark]) -> Marked:
    """The kept tokens with their marks, and the cut ones where they stood.

    Cuts leave a start and an end. A chat that loses turns and then words also leaves an island between them.

    >>> [mark for _, mark in _with_cuts(np.array([1, 2, 3, 4, 5]), np.array([1, 3, 5]), ["prompt"] * 3)]
    ['prompt', 'cut', 'prompt', 'cut', 'prompt']
    """
    start = shared_length(before, after)
    end = shared_length(before[start:][::-1], after[start:][::-1])
    gap = before[start : len(before) - end].tolist()
    island = after[start : len(after) - end].tolist()
    places = (at for at in reversed(range(len(gap))) if gap[at : at + len(island)] == island)
    at = next(places, len(gap))  # an island that was tokenized anew is not found, and follows the gap
    kept: Marked = list(zip(after.tolist(), marks, strict=True))
    cut: Marked = [(token, "cut") for token in gap]
    split = start + len(island)
    return kept[:start] + cut[:at] + kept[start:split] + cut[at + len(island) :] + kept[split:]


def _spans(context: Marked, marked: Marked, tokenizer: Tokenizer) -> list[Span]:
    """Decode all in one and divide the text, since a span decoded alone loses spaces and parts of characters.

    A character that lies across two spans goes to the one that completes it.
    """
    ids = [token for token, _ in context + marked]

    def decoded(count: int) -> str:
        return tokenizer.decode(ids[:count], skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def characters(count: int) -> int:
        tries = range(max(count - _CHARACTER_BYTES + 1, 0), count + 1)
        return max(shared_length(_code_points(text), _code_points(decoded(fewer))) for fewer in tries)

    text = decoded(len(ids))
    runs = [(mark, len(list(run))) for mark, run in groupby(mark for _, mark in marked)]
    edges = map(characters, np.cumsum([len(context), *(length for _, length in runs)]).tolist())
    return [Span(mark, length, text[a:b]) for (mark, length), (a, b) in zip(runs, pairwise(edges), strict=True)]


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)


def shown_images(example: TextExample | TokenExample) -> list[ShownImage]:
    """The prompt's images, and then those that the rejected reply sees in their place."""
    sides: list[list[tuple[ImageFile, int | None]]]
    if isinstance(example, TokenExample):
        sides = [list(side) for side in dict.fromkeys(example.images)]
    else:
        sides = [[(file, None) for file in side or ()] for side in (example.images, example.rejected_images)]
    return [
        ShownImage(example.origin, file.path, *file.size, tokens, rejected=bool(number), file=file)
        for number, side in enumerate(sides)
        for file, tokens in side
    ]
