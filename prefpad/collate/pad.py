"""Examples as padded arrays. Masks and positions come from lengths, never from comparing ids with the pad id."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from prefpad.data.records import T
from prefpad.encode.tokens import TokenExample
from prefpad.errors import PrefPadError

REFERENCE_COLUMNS = ("ref_logps", "ref_KL_logps")


def round_up(length: int, multiple: int | None) -> int:
    """
    >>> round_up(130, 64), round_up(130, None)
    (192, 130)
    """
    return -(-length // multiple) * multiple if multiple else length


def batch_rows(examples: Sequence[TokenExample]) -> list[tuple[TokenExample, int]]:
    """The example of each of a batch's rows, and which of its replies that holds. The chosen replies come first."""
    return [(example, reply) for reply in range(len(examples[0].replies)) for example in examples]


def pad_examples(
    examples: Sequence[TokenExample], pad_id: int, *, left: bool = False, multiple: int | None = None, limit: int = 0
) -> dict[str, np.ndarray]:
    """The width is the longest sequence, rounded up to `multiple` but not past `limit`.

    >>> pair = TokenExample(np.array([5, 6]), (np.array([7, 8]), np.array([9])), None)
    >>> padded = pad_examples([pair], pad_id=0, left=True)
    >>> padded["input_ids"].tolist(), padded["completion_mask"].tolist()
    ([[5, 6, 7, 8], [0, 5, 6, 9]], [[0, 0, 1, 1], [0, 0, 0, 1]])
    """
    rows = batch_rows(examples)
    longest = max(example.length for example in examples)
    width = round_up(longest, multiple)
    width = max(longest, min(width, limit or width))
    ids = np.full((len(rows), width), pad_id, dtype=np.int64)
    real = np.zeros_like(ids)
    scored = np.zeros_like(ids)
    for row, (example, index) in enumerate(rows):
        reply = example.replies[index]
        mask = example.masks[index]
        start = width - len(example.prompt) - len(reply) if left else 0
        boundary = start + len(example.prompt)
        end = boundary + len(reply)
        ids[row, start:boundary] = example.prompt
        ids[row, boundary:end] = reply
        real[row, start:end] = 1
        scored[row, boundary:end] = 1 if mask is None else mask
        if start == boundary < end:  # Nothing precedes this token but, on the left, padding.
            scored[row, start] = 0
    return {"input_ids": ids, "attention_mask": real, "completion_mask": scored}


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
    (mask,) = other.masks
    return replace(own, replies=(other.replies[0][:room],), masks=(None if mask is None else mask[:room],))
