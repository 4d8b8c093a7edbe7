"""Examples as padded arrays. Masks and positions come from lengths, never from comparing ids with the pad id."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prefpad.data.records import Comparison, T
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
    """The example of each of a batch's rows, and which of its replies that holds.

    Groups follow each other. Of pairs, all the chosen replies come first.
    """
    if examples[0].comparisons:
        return [(example, reply) for example in examples for reply in range(len(example.replies))]
    return [(example, reply) for reply in range(len(examples[0].replies)) for example in examples]


def pad_examples(
    examples: Sequence[TokenExample], pad_id: int, *, left: bool = False, multiple: int | None = None, limit: int = 0
) -> dict[str, np.ndarray]:
    """The width is the longest sequence, rounded up to `multiple` but not past `limit`.

    A reply of several samples has them end to end in its row, and `sample_index` then tells them apart.

    >>> pair = TokenExample(np.array([5, 6]), (np.array([7, 8]), np.array([9])), None)
    >>> padded = pad_examples([pair], pad_id=0, left=True)
    >>> padded["input_ids"].tolist(), padded["completion_mask"].tolist()
    ([[5, 6, 7, 8], [0, 5, 6, 9]], [[0, 0, 1, 1], [0, 0, 0, 1]])
    """
    rows = batch_rows(examples)
    trees = {row: each.samples(index) for row, (each, index) in enumerate(rows) if each.rewinds[index] is not None}
    lengths = [len(example.prompt) + len(example.replies[index]) for example, index in rows]
    for row, samples in trees.items():
        lengths[row] = sum(len(sample) for sample, _ in samples)
    width = round_up(max(lengths), multiple)
    width = max(*lengths, min(width, limit or width))
    ids = np.full((len(rows), width), pad_id, dtype=np.int64)
    real = np.zeros_like(ids)
    scored = np.zeros_like(ids)
    batch = {"input_ids": ids, "attention_mask": real, "completion_mask": scored}
    if trees:
        batch["sample_index"] = np.zeros_like(ids)
    for row, (example, index) in enumerate(rows):
        start = width - lengths[row] if left else 0
        end = start + lengths[row]
        real[row, start:end] = 1
        if row in trees:
            for number, (sample, targets) in enumerate(trees[row]):
                ids[row, start : start + len(sample)] = sample
                batch["sample_index"][row, start : start + len(sample)] = number
                scored[row, start + targets] = 1
                start += len(sample)
            continue
        mask = example.masks[index]
        boundary = start + len(example.prompt)
        ids[row, start:boundary] = example.prompt
        ids[row, boundary:end] = example.replies[index]
        scored[row, boundary:end] = 1 if mask is None else mask
        if start == boundary < end:  # Nothing precedes this token but, on the left, padding.
            scored[row, start] = 0
    return batch


def each_sample(example: TokenExample) -> list[TokenExample]:
    """An example of one reply as one for each of its samples."""
    if example.rewinds[0] is None:
        return [example]
    return [
        replace(example, prompt=ids[:0], replies=(ids,), masks=(np.isin(np.arange(len(ids)), scored),), rewinds=())
        for ids, scored in example.samples(0)
    ]


def group_arrays(groups: Sequence[TokenExample], rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """What a loss over groups reads beside their scores. `rows` may list reference log-probs."""
    table = np.array([(index, *each) for index, group in enumerate(groups) for each in group.comparisons])
    batch = {
        "reply_counts": np.array([len(group.replies) for group in groups]),
        "comparisons": table[:, :3].astype(np.int64),
        **{name: table[:, column].astype(np.float32) for column, name in enumerate(Comparison._fields[2:], 3)},
    }
    listed = [row.get("ref_logps") for row in rows]
    if any(values is not None for values in listed):
        for group, values in zip(groups, listed, strict=True):
            if np.shape(values) != (len(group.replies),):  # type: ignore[arg-type]
                raise PrefPadError(f'{group.origin}: "ref_logps" must list a number for each of the replies.')
        batch["ref_logps"] = np.concatenate(listed, dtype=np.float32)  # type: ignore[arg-type]
    return batch


def positions(attention_mask: np.ndarray) -> np.ndarray:
    """Count real tokens from 0.

    >>> positions(np.array([[0, 0, 1, 1, 1]]))
    array([[0, 0, 0, 1, 2]])
    """
    return np.maximum(attention_mask.cumsum(axis=1) - 1, 0)


def number_columns(examples: Sequence[TokenExample], *together: Sequence[str]) -> dict[str, np.ndarray]:
    """If any example has one of the numbers that go `together`, all must have all of those."""
    given = {key for example in examples for key in example.numbers}
    keys = [key for keys in together if given.intersection(keys) for key in keys]
    for key in keys:
        for example in examples:
            if key not in example.numbers:
                raise PrefPadError(f'{example.origin}: "{key}" is missing. Give it to every row, or to none.')
    return {key: np.array([example.numbers[key] for example in examples], dtype=np.float32) for key in keys}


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
    return replace(own, replies=other.replies, masks=other.masks, rewinds=other.rewinds).cut(room)
