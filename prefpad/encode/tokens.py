"""An example as token ids, and how one is read from a row that is already tokenized."""

import json
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from prefpad.data.images import ImageFile
from prefpad.data.records import Comparison, DataKind, MalformedError, Origin, T
from prefpad.data.repeats import Identity
from prefpad.data.values import Cell, label_of
from prefpad.errors import PrefPadError

NUMBER_COLUMNS = ("margin", "score_chosen", "score_rejected", "ref_chosen_logps", "ref_rejected_logps")
# The columns of the numbers that only a setting asks for. A source's own `target` or `weight` must not pass for them.
ASKED_COLUMNS = {"target": "pair_target", "weight": "pair_weight"}
# The names of the replies in a row of ids. Those of a group stand end to end.
SIDES = {kind: kind.sides for kind in DataKind} | {DataKind.GROUPS: ("reply",), DataKind.SUPERVISED: ("response",)}
IMAGE_COLUMNS = ("prompt_images", "rejected_prompt_images")  # the second is filled only where it differs
UNSCORED = -100  # the label of a token that is not scored

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_ID_KEYS = {
    side: (f"{side}_ids", f"{side}_input_ids", f"input_ids_{side}")
    for side in ("prompt", "chosen", "rejected", "completion", "KL_completion", "reply", "response")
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

    A chat template may write a turn differently once it is history. Such a reply is several `samples`, which it holds
    as a tree: its `rewinds` say how many tokens are taken back before each of its own. None means one sample.
    """

    prompt: np.ndarray
    replies: tuple[np.ndarray, ...]
    origin: Origin
    label: bool | None = None
    numbers: dict[str, float] = field(default_factory=dict)
    masks: tuple[np.ndarray | None, ...] = ()
    images: SideImages = ()
    rewinds: tuple[np.ndarray | None, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    places: tuple[int, ...] = ()  # which of the replies that were read it holds, if some have left the group

    def __post_init__(self) -> None:
        self.masks = self.masks or (None,) * len(self.replies)
        self.rewinds = self.rewinds or (None,) * len(self.replies)

    @property
    def kind(self) -> DataKind:
        if self.comparisons:
            return DataKind.GROUPS
        if self.label is not None:
            return DataKind.UNPAIRED
        return DataKind.SUPERVISED if len(self.replies) == 1 else DataKind.PAIRS

    @property
    def lengths(self) -> list[int]:
        """The tokens of each reply's longest sequence."""
        return [
            len(self.prompt) + (len(reply) if rewinds is None else int(np.cumsum(1 - rewinds).max()))
            for reply, rewinds in zip(self.replies, self.rewinds, strict=True)
        ]

    @property
    def length(self) -> int:
        return max(self.lengths)

    @property
    def size(self) -> int:
        """The tokens of the prompt and of every reply."""
        return len(self.prompt) + sum(map(len, self.replies))

    @property
    def repeated(self) -> list[int]:
        """The replies that a model cannot tell from an earlier one."""
        images = self.image_keys or [b""] * len(self.replies)
        seen = [(reply.tobytes(), key) for reply, key in zip(self.replies, images, strict=True)]
        return [index for index, reply in enumerate(seen) if reply in seen[:index]]

    @property
    def sides_equal(self) -> bool:
        return 0 < len(self.repeated) == len(self.replies) - 1

    @property
    def unscored(self) -> list[int]:
        """The replies that have no scored token."""
        sides = enumerate(zip(self.replies, self.masks, strict=True))
        return [index for index, (reply, mask) in sides if not (len(reply) if mask is None else mask.any())]

    @property
    def image_keys(self) -> list[bytes]:
        """What each reply sees. Empty for an example with no image."""
        return ["".join(image.file.key for image in side).encode() for side in self.images]

    def samples(self, reply: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each of a reply's sequences, and the positions that are scored. Nothing predicts position 0.

        >>> rewinds = np.array([0, 0, 1, 0])
        >>> example = TokenExample(np.array([5]), (np.array([6, 7, 8, 9]),), None, rewinds=(rewinds,))
        >>> example.samples(0)
        [(array([5, 6, 7]), array([1, 2])), (array([5, 6, 8, 9]), array([2, 3]))]
        """
        tokens = self.replies[reply]
        mask = self.masks[reply]
        rewinds = self.rewinds[reply]
        starts = [] if rewinds is None else (np.flatnonzero(rewinds[1:]) + 1).tolist()
        ids = self.prompt
        found = []
        for start, end in pairwise([0, *starts, len(tokens)]):
            kept = len(ids) if rewinds is None else max(len(ids) - int(rewinds[start]), 0)
            ids = np.concatenate([ids[:kept], tokens[start:end]]).astype(np.int64, copy=False)
            scored = kept + (np.arange(end - start) if mask is None else np.flatnonzero(mask[start:end]))
            found.append((ids, scored[scored > 0]))
        return found

    def turn_ends(self, reply: int) -> np.ndarray:
        """Where in a reply each run of scored tokens ends."""
        mask = self.masks[reply]
        if mask is None:
            return np.array([len(self.replies[reply])])
        return np.flatnonzero(mask & ~np.append(mask[1:], False)) + 1

    def cut(self, room: int | None, intact: int | None = None) -> "TokenExample":
        """Each reply, as far as its sequences have at most `room` tokens after the prompt.

        If the prompt has changed, a reply may take back only its last tokens, which are `intact`.
        """
        intact = len(self.prompt) if intact is None else intact
        ends = []
        for index, (reply, rewinds) in enumerate(zip(self.replies, self.rewinds, strict=True)):
            depths = np.arange(1, len(reply) + 1) if rewinds is None else np.cumsum(1 - rewinds)
            beyond = np.flatnonzero((depths > (len(reply) if room is None else room)) | (depths <= -intact))
            end = int(beyond[0]) if len(beyond) else len(reply)
            mask = self.masks[index]
            if len(beyond) and mask is not None and (rewinds is not None or self.kind is DataKind.SUPERVISED):
                end = int(np.flatnonzero(mask[:end]).max(initial=-1)) + 1  # what follows may be half of an image
            ends.append(end)

        def kept(arrays: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(None if array is None else array[:end] for array, end in zip(arrays, ends, strict=True))

        rewinds_kept = tuple(map(_if_any, kept(self.rewinds)))
        return replace(self, replies=kept(self.replies), masks=kept(self.masks), rewinds=rewinds_kept)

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
    if has_ids(row, "reply") and has_ids(row, "prompt"):
        return DataKind.GROUPS
    if has_ids(row):
        return DataKind.PAIRS
    if has_ids(row, "completion"):
        return DataKind.UNPAIRED
    return DataKind.SUPERVISED if has_ids(row, "response") and has_ids(row, "prompt") else None


def from_token_row(row: Mapping[str, Any], origin: Origin, kind: DataKind, sides: Sequence[str] = ()) -> TokenExample:
    """Read ids, and strip padding by its mask. `sides` names the replies, if they are not the kind's own."""
    if kind is DataKind.SUPERVISED and not has_ids(row, "response"):
        return _from_sequence(row, origin)
    sides = sides or SIDES[kind]
    prompt = _side(row, "prompt", origin)
    replies = [_required(_side(row, side, origin), f"{side}_ids", row, origin) for side in sides]
    if kind is not DataKind.PAIRS:
        prompt = _required(prompt, "prompt_ids", row, origin)
    elif prompt is None:  # then it is what both sequences start with
        shared = min(shared_length(*replies), max(min(map(len, replies)) - 1, 0))
        prompt = replies[0][:shared]
        replies = [reply[shared:] for reply in replies]
    elif row.get("chosen_labels") is not None and all(shared_length(prompt, side) == len(prompt) for side in replies):
        replies = [reply[len(prompt) :] for reply in replies]  # early TRL repeated the prompt in each side
    named = list(zip(sides, map(len, replies), strict=True))
    masks = tuple(_mask(row, f"{side}_scored", length, origin) for side, length in named)
    rewinds = tuple(_rewinds(row, f"{side}_rewinds", length, origin) for side, length in named)
    example = TokenExample(prompt, tuple(replies), origin, masks=masks, rewinds=rewinds)
    if kind is DataKind.PAIRS:
        asked = numbers_of(row, list(ASKED_COLUMNS.values()), origin)
        example.numbers = numbers_of(row, NUMBER_COLUMNS, origin)
        example.numbers |= {name: asked[column] for name, column in ASKED_COLUMNS.items() if column in asked}
    elif kind is DataKind.UNPAIRED:
        example.label = _required(_label(row.get("label"), origin), "label", row, origin)
    elif kind is DataKind.GROUPS:
        example = _as_group(example, row)
    example.images = images_of(row, len(example.replies))
    return example


def _as_group(joined: TokenExample, row: Mapping[str, Any]) -> TokenExample:
    """Divide the one reply of `joined`, which holds all of the group's end to end."""
    origin = joined.origin
    lengths = _integers(_required(row.get("reply_lengths"), "reply_lengths", row, origin), "reply_lengths", origin)
    if lengths.sum() != len(joined.replies[0]) or (lengths < 1).any():
        raise PrefPadError(f'{origin}: "reply_lengths" must hold the number of "reply_ids" that each reply has.')
    listed = _required(row.get("comparisons"), "comparisons", row, origin)
    try:
        comparisons = tuple(Comparison(**each) for each in listed)
    except TypeError:
        comparisons = ()
    if not comparisons or any(index not in range(len(lengths)) for each in comparisons for index in each[:2]):
        raise PrefPadError(
            f'{origin}: "comparisons" must list at least one object, whose "better" and "worse" are among the '
            f"{len(lengths)} replies, counted from 0."
        )

    def divided(array: np.ndarray | None) -> tuple[np.ndarray, ...]:
        return () if array is None else tuple(np.split(array, lengths.cumsum()[:-1]))

    replies = divided(joined.replies[0])
    rewinds = tuple(map(_if_any, divided(joined.rewinds[0])))
    return replace(joined, replies=replies, masks=divided(joined.masks[0]), rewinds=rewinds, comparisons=comparisons)


def _from_sequence(row: Mapping[str, Any], origin: Origin) -> TokenExample:
    """A row as TRL's `SFTTrainer` takes it. With no prompt, a long one loses its end, as it does there."""
    ids = _integers(_required(row.get("input_ids"), "input_ids", row, origin), "input_ids", origin)
    scored = np.ones(len(ids), dtype=bool)
    if row.get("labels") is not None:
        labels = _integers(row["labels"], "labels", origin)
        if labels.shape != ids.shape or ((labels != ids) & (labels != UNSCORED)).any():
            raise PrefPadError(
                f'{origin}: "labels" must hold each of the "input_ids", or {UNSCORED}. Do not shift them.'
            )
        scored = labels != UNSCORED
    else:
        for key in ("completion_mask", "assistant_masks"):
            if (mask := _mask(row, key, len(ids), origin)) is not None:
                scored &= mask
    if row.get("seq_lengths") is not None:
        raise PrefPadError(f'{origin}: "seq_lengths" shows that the row is packed. Give each sequence its own row.')
    if (real := _mask(row, "attention_mask", len(ids), origin)) is not None:
        ids = ids[real]
        scored = scored[real]
    scored[:1] = False
    return TokenExample(ids[:0], (ids,), origin, masks=(scored,))


def _rewinds(row: Mapping[str, Any], key: str, length: int, origin: Origin) -> np.ndarray | None:
    if row.get(key) is None:
        return None
    rewinds = _integers(row[key], key, origin)
    if len(rewinds) != length or (rewinds < 0).any():
        raise PrefPadError(f'{origin}: "{key}" must hold a count for each of the {length} token ids beside it.')
    return _if_any(rewinds)


def _if_any(rewinds: np.ndarray | None) -> np.ndarray | None:
    return rewinds if rewinds is not None and rewinds.any() else None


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
