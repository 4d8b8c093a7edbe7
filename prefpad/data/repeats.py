"""Finding the examples that repeat or contradict an earlier one.

Examples are compared by 64-bit hashes: among a million, the odds of one false match are under 1 in 10 million.
"""

import json
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from prefpad.data.records import Origin, TextExample, two_sides


class Identity(NamedTuple):
    """The hashes of a pair's parts. A labelled reply counts as a pair whose other side is empty."""

    prompt: int
    chosen: int
    rejected: int

    @classmethod
    def of(cls, parts: Sequence[bytes], label: bool | None = None) -> "Identity":
        """From a prompt and its replies. Unless they are a pair, they all stand on one side."""
        prompt, *replies = parts
        if len(replies) != 2:
            replies = list(two_sides([b"\0".join(replies)], label is not False, b""))
        return cls(*map(xxh3_64_intdigest, (prompt, *replies)))

    @classmethod
    def of_text(cls, example: TextExample) -> "Identity":
        parts: list[object] = [[example.prompt, example.tools, example.chat_template_kwargs], *example.replies]
        if example.images:  # a side's own images go with its reply, so that swapping the sides swaps them too
            keys = example.image_keys
            parts = [[parts[0], sorted(keys)], *zip(example.replies, keys, strict=True)]
        texts = [json.dumps(part, sort_keys=True, default=str).encode() for part in parts]
        return cls.of(texts, example.label)

    def swapped(self) -> "Identity":
        return Identity(self.prompt, self.rejected, self.chosen)

    def whole(self) -> int:
        return xxh3_64_intdigest(b"".join(part.to_bytes(8, "little") for part in self))


class Repeats:
    """Examples are numbered from 0, in the order in which they were added."""

    def __init__(self) -> None:
        self._forwards = array("Q")
        self._backwards = array("Q")
        self._numbers = array("Q")
        self._files = array("I")
        self._file_names: dict[tuple[str, str], int] = {}

    def __len__(self) -> int:
        return len(self._forwards)

    def add(self, identity: Identity, origin: Origin) -> None:
        self._forwards.append(identity.whole())
        self._backwards.append(identity.swapped().whole())
        self._numbers.append(origin.number)
        self._files.append(self._file_names.setdefault((origin.source, origin.unit), len(self._file_names)))

    def duplicates(self) -> tuple[np.ndarray, np.ndarray]:
        """The examples that equal an earlier one, and for each the first of those."""
        return self._echoes(self._forwards)

    def contradictions(self) -> tuple[np.ndarray, np.ndarray]:
        """The examples that are an earlier one with its sides swapped, and for each the first of those."""
        return self._echoes(self._backwards)

    def disputed(self) -> np.ndarray:
        """The examples that also occur with their sides swapped, earlier or later."""
        return np.flatnonzero(np.isin(self._backwards, self._forwards))

    def origins(self, examples: Iterable[int]) -> list[Origin]:
        names = list(self._file_names)
        places = ((names[self._files[example]], self._numbers[example]) for example in examples)
        return [Origin(source, number, unit) for (source, unit), number in places]

    def _echoes(self, keys: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        known, first = np.unique(self._forwards, return_index=True)
        at = np.searchsorted(known, keys).clip(max=len(known) - 1)
        found = np.flatnonzero((known[at] == keys) & (first[at] < np.arange(len(at))))
        return found, first[at[found]]
