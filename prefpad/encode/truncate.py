"""Truncation that treats an example as a unit, so that its replies answer the same prompt."""

from dataclasses import replace

import numpy as np

from prefpad.data.records import DataKind
from prefpad.encode.settings import EncodeSettings, Frame
from prefpad.encode.tokens import TokenExample, shared_length
from prefpad.errors import PrefPadError


def fits(example: TokenExample, settings: EncodeSettings, *, start: bool = True) -> bool:
    """With `start`, an empty prompt counts as one token, because DPO puts a start token in its place."""
    return not overlong_replies(example, settings, start=start)


def overlong_replies(example: TokenExample, settings: EncodeSettings, *, start: bool = True) -> list[int]:
    if settings.max_length is None:
        return []
    room = settings.max_length - _start_tokens(example, start)
    return [reply for reply, length in enumerate(example.lengths) if length > room]


def _start_tokens(example: TokenExample, start: bool) -> int:
    return int(start and not len(example.prompt) and example.kind is not DataKind.SUPERVISED)


def overlong_error(example: TokenExample, settings: EncodeSettings) -> PrefPadError:
    extra = " after its start token" if _start_tokens(example, True) else ""
    return PrefPadError(
        f"{example.origin}: the {example.kind.noun} has {example.length} tokens{extra}, and `max_length` is "
        f'{settings.max_length}. Raise `max_length`, or set `overlong` to "truncate" or "drop".'
    )


def no_room_error(example: TokenExample, settings: EncodeSettings) -> PrefPadError:
    return PrefPadError(
        f"{example.origin}: its prompt with its images fills `max_length` ({settings.max_length}), and is never cut. "
        f"Raise `max_length` to {example.length}, or have the processor make smaller images."
    )


def prompt_room(example: TokenExample, settings: EncodeSettings) -> int:
    """The prompt tokens that an overlong example keeps: what its replies leave, and at least `max_prompt_length`."""
    assert settings.max_length is not None and settings.max_prompt_length is not None
    if example.images:  # such a prompt is never cut
        return len(example.prompt)
    needed = max(map(len, example.replies))
    if settings.splits_turns:  # a conversation loses its last turns, and its prompt yields only to the first
        needed = max(int(example.turn_ends(reply)[:1].sum()) for reply in range(len(example.replies)))
    return max(settings.max_prompt_length, settings.max_length - needed)


def truncate(
    example: TokenExample, settings: EncodeSettings, frame: Frame, head: int = 0, tail: int = 0, *, start: bool = True
) -> TokenExample:
    """Cut the prompt where `prompt_truncation` says, then the replies' ends.

    BOS stays, and so do the prompt's first `head` and last `tail` tokens, as far as there is room. `start` leaves
    room for a start token in place of an empty prompt.

    >>> ids = np.array
    >>> pair = TokenExample(ids([1, 10, 11, 12, 13]), (ids([20, 21, 22, 2]), ids([30, 2])), None)
    >>> cut = truncate(pair, EncodeSettings(max_length=6), Frame(bos=1))
    >>> cut.prompt, *cut.replies
    (array([ 1, 12, 13]), array([20, 21, 22]), array([30,  2]))
    """
    if settings.max_length is None or fits(example, settings, start=start):
        return example
    prompt = example.prompt
    room = prompt_room(example, settings)
    if len(prompt) > room:
        tail = max(tail, len(frame.suffix if settings.seq2seq else frame.between))
        prompt = _cut_prompt(prompt, room, settings.prompt_truncation, frame, head, tail)
    room = max(settings.max_length - len(prompt) - _start_tokens(example, start), 0)
    ending = frame.suffix if frame.encoder else ()
    if room < len(ending):
        raise PrefPadError(f"`max_length` ({settings.max_length}) leaves no room for a reply. Raise it.")
    cut = replace(example, prompt=prompt).cut(room, intact=shared_length(prompt[::-1], example.prompt[::-1]))
    return replace(cut, replies=tuple(_cut_end(reply, room, ending) for reply in example.replies)) if ending else cut


def what_was_cut(whole: TokenExample, fitted: TokenExample) -> str:
    parts = ["prompt"] if len(fitted.prompt) < len(whole.prompt) else []
    replies = range(len(whole.replies))
    if any(0 < len(fitted.turn_ends(reply)) < len(whole.turn_ends(reply)) for reply in replies):
        parts.append("last turns")
    elif fitted.size - len(fitted.prompt) < whole.size - len(whole.prompt):
        parts.append("reply")
    return " and ".join(parts) or "reply"


def _cut_prompt(prompt: np.ndarray, room: int, part: str, frame: Frame, head: int, tail: int) -> np.ndarray:
    """
    >>> [_cut_prompt(np.arange(1, 10), 5, part, Frame(bos=1), 0, 1).tolist() for part in ("start", "middle", "end")]
    [[1, 6, 7, 8, 9], [1, 2, 3, 8, 9], [1, 2, 3, 4, 9]]
    """
    opening = len(frame.prefix) if tuple(prompt[: len(frame.prefix)]) == frame.prefix else 0
    kept = min(max(min(head, room // 2), opening, int(prompt[0] == frame.bos)), room)
    left = room - kept
    body = prompt[min(max(head, kept), len(prompt) - left) :]
    back = {"start": left, "middle": max(left - left // 2, min(tail, left)), "end": min(tail, left)}[part]
    return np.concatenate([prompt[:kept], body[: left - back], body[len(body) - back :]])


def _cut_end(reply: np.ndarray, room: int, ending: tuple[int, ...]) -> np.ndarray:
    if len(reply) > room and ending and tuple(reply[-len(ending) :]) == ending:
        return np.concatenate([reply[: room - len(ending)], ending])
    return reply[:room]
