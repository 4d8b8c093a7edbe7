"""A reply of several turns as several samples, each in the context that the served model sees, and these as one tree.

Most templates for reasoning models drop a turn's reasoning once the user speaks again. One rendering of a whole
conversation would lose that reasoning, or train later turns on a history that is never served.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from prefpad.data.records import DataKind, Message, TextExample
from prefpad.encode.chat.forms import IMAGE_MARK, assistant_turns, without_reasoning
from prefpad.encode.chat.writer import as_messages
from prefpad.encode.tokens import TokenExample, shared_length


def has_other_turns(example: TextExample) -> bool:
    """Whether the user or a tool speaks inside a reply."""
    return any(message["role"] != "assistant" for message in _in_replies(example))


def has_past_reasoning(example: TextExample) -> bool:
    return not isinstance(example.prompt, str) and any(without_reasoning(each) != each for each in example.prompt)


def needs_parts(example: TextExample) -> bool:
    """Whether one rendering of the prompt with each reply will not do, whatever the template."""
    messages = _in_replies(example)
    if example.kind is DataKind.SUPERVISED and any(
        _opts_out(each) or IMAGE_MARK in each["content"] for each in messages
    ):
        return True
    # Many templates refuse a prompt in which the user has not spoken yet, as where an agent's trials open differently.
    return has_other_turns(example) and all(message["role"] != "user" for message in as_messages(example.prompt))


def parts_of(example: TextExample, reply: int, *, by_turn: bool) -> Iterator[TextExample]:
    """Each scored turn of a reply, after all that precedes it. Unless `by_turn`, the first part holds the rest too."""
    messages = as_messages(example.replies[reply])
    shown = example.shown[reply]
    supervised = example.kind is DataKind.SUPERVISED
    turns = assistant_turns([{"role": ""} if supervised and _opts_out(each) else each for each in messages])
    for start, end in turns if by_turn else [(start, len(messages)) for start, _ in turns[:1]]:
        later_images = sum(message["content"].count(IMAGE_MARK) for message in messages[end:])
        yield replace(
            example,
            prompt=[*as_messages(example.prompt), *messages[:start]],
            replies=(messages[start:end],),
            images=shown[: len(shown) - later_images],
            rejected_images=None,
            comparisons=(),
        )


def joined_parts(
    example: TextExample, parts: Sequence[Sequence[TokenExample]], prompt: np.ndarray | None
) -> TokenExample:
    """The example from the `parts` of each reply. Its prompt is what they all share with `prompt`, if that is known."""
    trees = [_tree([part.samples(0)[0] for part in reply]) for reply in parts]
    firsts = [reply[0].prompt for reply in parts if reply]
    if prompt is None:
        prompt = firsts[0] if firsts else np.empty(0, dtype=np.int64)
    at = min((shared_length(prompt, first) for first in firsts), default=0)
    images = tuple(reply[-1].images[0] if reply and reply[-1].images else () for reply in parts)
    return TokenExample(
        prompt[:at],
        tuple(ids[at:] for ids, _, _ in trees),
        example.origin,
        example.label,
        example.numbers,
        masks=tuple(None if mask[at:].all() else mask[at:] for _, mask, _ in trees),
        images=images if any(images) else (),
        rewinds=tuple(rewinds[at:] if rewinds.any() else None for _, _, rewinds in trees),
        comparisons=example.comparisons,
    )


def _tree(samples: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids that each sample adds to what it shares with the one before, their mask, and their rewinds.

    >>> _tree([(np.array([5, 6, 7]), np.array([1, 2])), (np.array([5, 7, 8, 9]), np.array([3]))])
    (array([5, 6, 7, 7, 8, 9]), array([False,  True,  True, False, False,  True]), array([0, 0, 0, 2, 0, 0]))
    """
    previous = np.empty(0, dtype=np.int64)
    columns = [np.empty((3, 0), dtype=np.int64)]
    for ids, scored in samples:
        if not len(scored):
            continue
        kept = min(shared_length(previous, ids), int(scored[0]))
        added = np.zeros((3, len(ids) - kept), dtype=np.int64)
        added[0] = ids[kept:]
        added[1, scored - kept] = 1
        added[2, 0] = len(previous) - kept
        columns.append(added)
        previous = ids
    ids, mask, rewinds = np.concatenate(columns, axis=1)
    return ids, mask.astype(bool), rewinds


def _in_replies(example: TextExample) -> list[Message]:
    return [message for reply in example.replies if not isinstance(reply, str) for message in reply]


def _opts_out(message: Message) -> bool:
    return message.get("weight") == 0
