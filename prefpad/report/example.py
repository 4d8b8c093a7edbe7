"""One example as text, divided into spans by what training does with their tokens."""

import re
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np

from prefpad.data.images import ImageFile
from prefpad.data.records import Text, TextExample, two_sides
from prefpad.encode.backend import Tokenizer
from prefpad.encode.chat.forms import message_text
from prefpad.encode.encoder import EncodedExample
from prefpad.encode.images import ImageEncoder
from prefpad.encode.tokens import TokenExample, shared_length
from prefpad.report.records import Mark, ShownExample, ShownImage, Span

Marked = list[tuple[int, Mark]]

_CHARACTER_BYTES = 4  # in UTF-8 at most, and so the most tokens that one character is spread over


def text_example(example: TextExample) -> ShownExample:
    def spans(text: Text, mark: Mark) -> list[Span]:
        if isinstance(text, str):
            return [Span(mark, len(text), text)]
        turns = ((message["role"], message_text(message)) for message in text)
        return [Span(mark, len(words), f"{role}: {words}") for role, words in turns]

    chosen, rejected = two_sides([spans(reply, "reply") for reply in example.replies], example.label, [])
    return ShownExample(example.origin, spans(example.prompt, "prompt"), chosen, rejected, shown_images(example))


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

    def reply(before: np.ndarray, after: np.ndarray, scored: np.ndarray | None) -> list[Span]:
        marks: list[Mark] = ["reply" if task == "reward" else "scored"] * len(after)  # a reward is for the whole
        if task != "reward" and scored is not None:
            marks = ["scored" if counts else "unscored" for counts in scored]
        return spans(prompt, _with_cuts(before, after, marks))

    chosen, rejected = two_sides(list(map(reply, whole.replies, fitted.replies, fitted.masks)), whole.label, [])
    return ShownExample(whole.origin, spans([], prompt), chosen, rejected, shown_images(whole))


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
