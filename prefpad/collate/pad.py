"""Examples as padded arrays. Masks and positions come from lengths, never from comparing ids with the pad id."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from prefpad.encode.tokens import TokenExample, from_reply_row, has_ids, numbers_of
from prefpad.errors import PrefPadError

T = TypeVar("T")

REFERENCE_COLUMNS = ("ref_logps", "ref_KL_logps")


@dataclass(frozen=True)
class Padded:
    """`[sequences, width]` arrays. Of pairs, the chosen rows come first."""

    input_ids: np.ndarray
    attention_mask: np.ndarray
    completion_mask: np.ndarray


def round_up(length: int, multiple: int | None) -> int:
    """
    >>> round_up(130, 64), round_up(130, None)
    (192, 130)
    """
    return -(-length // multiple) * multiple if multiple else length


def pad_examples(
    examples: Sequence[TokenExample],
    pad_id: int,
    *,
    left: bool = False,
    multiple: int | None = None,
    limit: int | None = None,
) -> Padded:
    """The width is the longest sequence, rounded up to `multiple` but not past `limit`.

    >>> pair = TokenExample(np.array([5, 6]), (np.array([7, 8]), np.array([9])), None)
    >>> padded = pad_examples([pair], pad_id=0, left=True)
    >>> padded.input_ids
    array([[5, 6, 7, 8],
           [0, 5, 6, 9]])
    >>> padded.completion_mask
    array([[0, 0, 1, 1],
           [0, 0, 0, 1]])
    """
    longest = max(example.length for example in examples)
    width = round_up(longest, multiple)
    shape = (len(examples[0].replies) * len(examples), width if limit is None else max(longest, min(width, limit)))
    ids, real, scored = np.full(shape, pad_id, dtype=np.int64), np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    for index, example in enumerate(examples):
        for row, reply, mask in zip(range(index, shape[0], len(examples)), example.replies, example.masks, strict=True):
            start = shape[1] - len(example.prompt) - len(reply) if left else 0
            boundary = start + len(example.prompt)
            end = boundary + len(reply)
            ids[row, start:boundary] = example.prompt
            ids[row, boundary:end] = reply
            real[row, start:end] = 1
            scored[row, boundary:end] = 1 if mask is None else mask
            if start == boundary < end:  # Nothing precedes this token but, on the left, padding.
                scored[row, start] = 0
    return Padded(ids, real, scored)


def positions(attention_mask: np.ndarray) -> np.ndarray:
    """Count real tokens from 0.

    >>> positions(np.array([[0, 0, 1, 1, 1]]))
    array([[0, 0, 0, 1, 2]])
    """
    return np.maximum(attention_mask.cumsum(axis=1) - 1, 0)


def number_column(examples: Sequence[TokenExample], key: str) -> np.ndarray:
    for example in examples:
        if key not in example.numbers:
            raise PrefPadError(f'{example.origin}: "{key}" is missing. Give it to every row, or to none.')
    return np.array([example.numbers[key] for example in examples], dtype=np.float32)


def has_kl_term(loss_type: str) -> bool:
    """As in TRL, a subclass's own loss gets one."""
    return loss_type != "apo_zero_unpaired"


def rotated(items: Sequence[T]) -> list[T]:
    """Each place gets the item before it.

    >>> rotated("abc")
    ['c', 'a', 'b']
    """
    return [items[-1], *items[:-1]]


def mismatched(own: TokenExample, other: TokenExample, max_length: int | None) -> TokenExample:
    """`own`'s prompt, and as much of `other`'s reply as fits after it.

    >>> own = TokenExample(np.array([5, 6]), (np.array([7]),), None, label=True)
    >>> other = TokenExample(np.array([8]), (np.array([9, 10, 11]),), None, label=False)
    >>> row = mismatched(own, other, max_length=4)
    >>> row.prompt, *row.replies
    (array([5, 6]), array([ 9, 10]))
    """
    room = None if max_length is None else max_length - len(own.prompt)
    (reply,), (mask,) = other.replies, other.masks
    return replace(own, replies=(reply[:room],), masks=(None if mask is None else mask[:room],))


def given_kl_replies(
    rows: Sequence[Mapping[str, object]], examples: Sequence[TokenExample]
) -> list[TokenExample] | None:
    if not any(has_ids(row, "KL_completion") for row in rows):
        return None
    return [from_reply_row(row, own.origin, "KL_completion") for row, own in zip(rows, examples, strict=True)]


def unpaired_batch(
    rows: Sequence[Mapping[str, object]],
    examples: Sequence[TokenExample],
    kl_rows: Sequence[TokenExample],
    pad: Callable[[Sequence[TokenExample]], Padded],
) -> dict[str, np.ndarray]:
    batch = dict(vars(pad(examples)))
    if kl_rows:
        batch |= {f"KL_{key}": array for key, array in vars(pad(kl_rows)).items()}
    for row, own in zip(rows, examples, strict=True):
        own.numbers = numbers_of(row, REFERENCE_COLUMNS, own.origin)
    given = [key for key in REFERENCE_COLUMNS if any(key in own.numbers for own in examples)]
    batch |= {key: number_column(examples, key) for key in given}
    return {**batch, "label": np.array([own.label for own in examples])}
