"""An example as token ids, and how one is read from a row that is already tokenized."""

import json
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from prefpad.data.images import ImageFile
from prefpad.data.records import DataKind, MalformedError, Origin, T
from prefpad.data.repeats import Identity
from prefpad.data.values import Cell, label_of
from prefpad.errors import PrefPadError

NUMBER_COLUMNS = ("margin", "score_chosen", "score_rejected", "ref_chosen_logps", "ref_rejected_logps")
SIDES = {kind: kind.sides for kind in DataKind}  # the names of the replies in a row of ids
IMAGE_COLUMNS = ("prompt_images", "rejected_prompt_images")  # the second is filled only where it differs

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_ID_KEYS = {
    side: (f"{side}_ids", f"{side}_input_ids", f"input_ids_{side}")
    for side in ("prompt", "chosen", "rejected", "completion", "KL_completion")
}
_MASK_KEYS = {side: (f"{side}_attention_mask", f"attention_mask_{side}") for side in _ID_KEYS}


class PromptImage(NamedTuple):
    file: ImageFile
    tokens: int  # the places in the prompt that the vision tower fills


SideImages = tuple[tuple[PromptImage, ...], ...]  # for each of an example's replies, the images that it is given


def images_of(row: Mapping[str, Any], replies: int) -> SideImages:
    """Those of an encoded row. Empty if it has none."""
    own, others = (tuple(map(stored_image, row.get(name) or ())) for name in IMAGE_COLUMNS)
    return (own, *[others or own] * (replies - 1)) if own else ()


def stored_image(stored: Mapping[str, Any]) -> PromptImage:
    file = ImageFile(stored["key"], tuple(stored["size"]), stored["path"], stored["data"])
    return PromptImage(file, stored["tokens"])


@dataclass(slots=True)
class TokenExample:
    """A `TextExample` as token ids. The model reads the prompt with each of the replies.

    Each reply has one of the `masks`, which marks the tokens that are scored. None means all of them. If the
    replies see `images` of different sizes, `prompt` ends where they part, and the replies hold its rest.
    """

    prompt: np.ndarray
    replies: tuple[np.ndarray, ...]
    origin: Origin
    label: bool | None = None
    numbers: dict[str, float] = field(default_factory=dict)
    masks: tuple[np.ndarray | None, ...] = ()
    images: SideImages = ()

    def __post_init__(self) -> None:
        self.masks = self.masks or (None,) * len(self.replies)

    @property
    def kind(self) -> DataKind:
        return DataKind.PAIRS if self.label is None else DataKind.UNPAIRED

    @property
    def length(self) -> int:
        """The tokens of the longest sequence."""
        return len(self.prompt) + max(map(len, self.replies))

    @property
    def size(self) -> int:
        """The tokens of the prompt and of every reply."""
        return len(self.prompt) + sum(map(len, self.replies))

    @property
    def sides_equal(self) -> bool:
        first, *others = self.replies
        return bool(others) and all(np.array_equal(first, other) for other in others) and len(set(self.image_keys)) < 2

    @property
    def all_scored(self) -> bool:
        """Whether each reply has a token that is scored."""
        sides = zip(self.replies, self.masks, strict=True)
        return all(len(reply) if scored is None else scored.any() for reply, scored in sides)

    @property
    def image_keys(self) -> list[bytes]:
        """What each reply sees. Empty for an example with no image."""
        return ["".join(image.file.key for image in side).encode() for side in self.images]

    def identity(self) -> Identity:
        prompt, *replies = (part.tobytes() for part in (self.prompt, *self.replies))
        return Identity.of([prompt + b"".join(self.image_keys), *replies], self.label)


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    """The length of the common prefix.

    >>> shared_length(np.array([5, 6, 7]), np.array([5, 6, 9, 9]))
    2
    """
    n = min(len(a), len(b))
    differs = a[:n] != b[:n]
    first = int(differs.argmax()) if n else 0
    return first if n and differs[first] else n


def origin_of(row: Mapping[str, Any], default: Origin) -> Origin:
    if row.get("origin_number") is None or "origin_source" not in row or "origin_unit" not in row:
        return default
    return Origin(row["origin_source"], int(row["origin_number"]), row["origin_unit"])


def has_ids(row: Mapping[str, Any], side: str = "chosen") -> bool:
    """Whether the row holds token ids for this side, under any of the names in use."""
    return any(row.get(key) is not None for key in _ID_KEYS[side])


def kind_of_ids(row: Mapping[str, Any]) -> DataKind | None:
    """The kind of a row that is already tokenized, or None if it holds no ids of a reply."""
    return DataKind.PAIRS if has_ids(row) else DataKind.UNPAIRED if has_ids(row, "completion") else None


def from_token_row(row: Mapping[str, Any], origin: Origin, kind: DataKind, sides: Sequence[str] = ()) -> TokenExample:
    """Read ids, and strip padding by its mask. `sides` names the replies, if they are not the kind's own."""
    sides = sides or SIDES[kind]
    prompt = _side(row, "prompt", origin)
    replies = [_required(_side(row, side, origin), f"{side}_ids", row, origin) for side in sides]
    label = None
    if kind is DataKind.UNPAIRED:
        prompt = _required(prompt, "prompt_ids", row, origin)
        label = _required(_label(row.get("label"), origin), "label", row, origin)
    elif prompt is None:  # then it is what both sequences start with
        shared = min(shared_length(*replies), max(min(map(len, replies)) - 1, 0))
        prompt = replies[0][:shared]
        replies = [reply[shared:] for reply in replies]
    elif row.get("chosen_labels") is not None and all(shared_length(prompt, side) == len(prompt) for side in replies):
        replies = [reply[len(prompt) :] for reply in replies]  # early TRL repeated the prompt in each side
    masks = tuple(_mask(row, f"{side}_scored", len(ids), origin) for side, ids in zip(sides, replies, strict=True))
    numbers = numbers_of(row, NUMBER_COLUMNS if label is None else (), origin)
    return TokenExample(prompt, tuple(replies), origin, label, numbers, masks, images_of(row, len(replies)))


def _required(value: T | None, key: str, row: Mapping[str, Any], origin: Origin) -> T:
    if value is None:
        raise PrefPadError(f'{origin}: "{key}" is missing; the row has {list(row)}. Give it to every row.')
    return value


def _label(value: Any, origin: Origin) -> bool | None:
    try:
        return label_of(Cell("label", value.tolist() if hasattr(value, "tolist") else value))
    except MalformedError as error:
        raise PrefPadError(f"{origin}: {error}") from None


def numbers_of(row: Mapping[str, Any], keys: Sequence[str], origin: Origin) -> dict[str, float]:
    numbers = {}
    for key in keys:
        if (value := row.get(key)) is not None:
            try:
                number = float(value)
            except (TypeError, ValueError, OverflowError, RuntimeError):
                raise PrefPadError(f'{origin}: "{key}" is {value!r:.60}; expected a number.') from None
            if abs(number) <= _FLOAT32_MAX:
                numbers[key] = number
            elif not (key.startswith("score_") and np.isnan(number)):  # pandas writes NaN for a missing score
                raise PrefPadError(f'{origin}: "{key}" is {number}; expected a finite number. Mend or remove the row.')
    return numbers


def check_ids(ids: np.ndarray, vocab_size: int | None, where: object) -> None:
    """Refuse ids that no embedding row stands for."""
    if len(ids) and ids.min() < 0:
        raise PrefPadError(
            f"Token id {ids.min()} in {where} is negative. Give plain token ids, not labels masked with -100."
        )
    if len(ids) and vocab_size is not None and ids.max() >= vocab_size:
        raise PrefPadError(
            f"Token id {ids.max()} in {where} is outside the model's vocabulary of {vocab_size}. The data was "
            "tokenized with another tokenizer, or the tokenizer has tokens that the model lacks: tokenize it again "
            "(`prefpad prepare`), or resize the model's embeddings."
        )


def _side(row: Mapping[str, Any], side: str, origin: Origin) -> np.ndarray | None:
    for key in _ID_KEYS[side]:
        if row.get(key) is not None:
            ids = _integers(row[key], key, origin)
            for mask_key in _MASK_KEYS[side]:
                if (mask := _mask(row, mask_key, len(ids), origin)) is not None:
                    return ids[mask]
            return ids
    return None


def _mask(row: Mapping[str, Any], key: str, length: int, origin: Origin) -> np.ndarray | None:
    if row.get(key) is None:
        return None
    mask = _array(row[key])
    if mask.shape != (length,) or not ((mask == 0) | (mask == 1)).all():
        raise PrefPadError(f'{origin}: "{key}" must hold a 0 or a 1 for each of the {length} token ids beside it.')
    return mask.astype(bool)


def _integers(value: object, key: str, origin: Origin) -> np.ndarray:
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], bool)):
        try:  # Several times faster than np.array on a list, and it refuses floats and text.
            return np.frombuffer(struct.pack(f"{len(value)}q", *value), dtype=np.int64)
        except (struct.error, TypeError):
            pass
    ids = _array(value)
    if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or (ids.dtype == np.uint64 and ids.max() >= 2**63))):
        raise PrefPadError(f'{origin}: "{key}" is {value!r:.60}; expected a flat list of whole-number token ids.')
    return ids.astype(np.int64, copy=False)


def _array(value: object) -> np.ndarray:
    """A list, array or tensor as an array, less the batch axis that `return_tensors="pt"` gives one text."""
    if isinstance(value, str):  # a CSV cell
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    try:
        array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
    except (TypeError, ValueError, RuntimeError):
        return np.asarray(None)
    return array[0] if array.ndim == 2 and len(array) == 1 else array
