"""A micro-batch: how a trainer's rows are collated into one, and the one door at which it becomes groups."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from prefpad import ranks
from prefpad.collate.images import IMAGES, BatchImages
from prefpad.core.groups import COMPARISONS, Group, Sample
from prefpad.data.records import DataKind, Origin
from prefpad.encode.table import COLLATED_COLUMNS, sample_count
from prefpad.encode.tokens import check_ids, origin_of
from prefpad.errors import PrefPadError
from prefpad.objectives.base import REFERENCE, Objective
from prefpad.objectives.custom import COLUMNS, PADDED_IDS

Batch = Mapping[str, Any]
HostBatch = Mapping[str, np.ndarray]
Columns = dict[str, Any]  # one row of a dataset
Collator = Callable[[list[Columns]], Mapping[str, Any]]

FILE_ROW = "file_row"  # the column that holds a row's original columns from its file, as JSON
_SOURCE_COLUMNS = ("margin", "score_chosen", "score_rejected")  # encoded rows copy these from the data

SOURCE_ROWS = "source_rows"
KL = "KL_"  # what the keys of KTO's KL rows start with
SAMPLE_INDEX = "sample_index"  # tells a row's samples apart, if a reply has several
REFERENCE_KEYS = {
    DataKind.PAIRS: ("ref_chosen_logps", "ref_rejected_logps"),
    DataKind.UNPAIRED: ("ref_logps", "ref_KL_logps"),
    DataKind.GROUPS: ("ref_logps",),
    DataKind.SUPERVISED: (),
}
MODEL_INPUTS = frozenset({"input_ids", "attention_mask", "position_ids", "use_cache", IMAGES})
_NUMBERS = ("target", "weight", "margin")  # of each pair
LOSS_INPUTS = frozenset(
    chain(
        ("completion_mask", SAMPLE_INDEX, SOURCE_ROWS, "label", "reply_counts", "comparisons"),
        _NUMBERS,
        *REFERENCE_KEYS.values(),
    )
)
# Any other key goes to the model, which alone knows what it means.
KNOWN_KEYS = (
    MODEL_INPUTS | LOSS_INPUTS | {KL + key for key in ("input_ids", "attention_mask", "completion_mask", SAMPLE_INDEX)}
)

ROWS = "rows"  # in `Group.values`: each sample's row in the batch, where the KL rows follow the others


@dataclass(frozen=True)
class SourceRows:
    """The data's own columns for each example of a batch. It is no container, so loaders pass it on untouched."""

    values: Sequence[Mapping[str, Any]]
    origins: Sequence[Origin]


class MicroBatch(dict[str, Any]):
    """The collator's batch, with no key added unless the loss reads the data's columns.

    What prefpad knows beside it travels as attributes. An `error` is passed on with the batch, so that every rank
    learns of it at the same step. A rank that has run out of data gets a `dummy`, so that collective calls line up.
    """

    origins: Sequence[Origin] = ()
    error: str | None = None
    examples: int = 0
    dummy: bool = False
    _transfers: Mapping[str, tuple[Tensor, Tensor, int]] = {}  # host tensor, device tensor, its write count

    def to(self, device: torch.device, non_blocking: bool = False) -> "MicroBatch":
        """accelerate's loader calls this. The host's tensors stay, so that planning needs nothing read back."""
        non_blocking = non_blocking or torch.device(device).type == "cuda"  # the stream orders what follows the copy
        moved = MicroBatch(send_to_device(dict(self), device, non_blocking=non_blocking))
        vars(moved).update(vars(self))
        tensors = [key for key, value in self.items() if isinstance(value, Tensor) and value.is_cpu]
        moved._transfers = {key: (self[key], moved[key], moved[key]._version) for key in tensors}
        return moved

    def host_copy(self, key: str) -> Tensor:
        """The host's tensor while the device's is untouched, and otherwise the device's."""
        if key not in self._transfers:
            return self[key]
        on_host, on_device, writes = self._transfers[key]
        return on_host if self[key] is on_device and on_device._version == writes else self[key]


def on_host(batch: Batch) -> dict[str, np.ndarray]:
    """The batch's ids, masks and numbers as arrays. Those that must be read back from the device come in one copy."""
    tensors = {
        key: batch.host_copy(key) if isinstance(batch, MicroBatch) else value
        for key, value in batch.items()
        if isinstance(value, Tensor) and (key in KNOWN_KEYS or key == "labels")
    }
    if away := {key: tensor for key, tensor in tensors.items() if not tensor.is_cpu}:
        joined = torch.cat([tensor.detach().flatten().float() for tensor in away.values()])  # exact for any token id
        parts = joined.cpu().split([tensor.numel() for tensor in away.values()])
        for (key, tensor), part in zip(away.items(), parts, strict=True):
            tensors[key] = part.view(tensor.shape).to(tensor.dtype)
    return {key: (t.detach().float() if t.is_floating_point() else t).numpy() for key, t in tensors.items()}


def id_keys(batch: Batch) -> list[str]:
    return [key for key in ("input_ids", "KL_input_ids") if key in batch]


def count_groups(batch: Batch, kind: DataKind) -> int:
    if kind is DataKind.GROUPS and "reply_counts" in batch:
        return len(batch["reply_counts"])
    if "input_ids" not in batch:
        return len(getattr(batch, "origins", ()))
    return len(batch["input_ids"]) // (len(kind.sides) or 1)


def groups_of_batch(batch: Batch, objective: Objective, *, generates: bool, exact: bool = True) -> list[Group] | None:
    """A padded batch, as the groups that the `objective` reads.

    None if scoring each row alone would change what the batch means. Unless `exact`, the groups only say which of a
    row's tokens are scored, and the scores have to come from calling the model with the batch.
    """
    kind = objective.kind
    arrays = on_host(batch)
    if kind is DataKind.SUPERVISED and (scored := scored_by_labels(arrays)) is not None:
        arrays["completion_mask"] = scored
    rows: list[list[Sample]] = []
    for key in id_keys(arrays):
        prefix = key.removesuffix("input_ids")
        scored = arrays.get(f"{prefix}completion_mask")
        found = read_rows(arrays, scored if generates else None, prefix, exact=exact)
        if found is None or (generates and scored is None):
            return None
        rows += [[replace(sample, needs_gradient=not prefix) for sample in row] for row in found]
    count = count_groups(batch, kind)
    if kind is DataKind.GROUPS:
        if "reply_counts" not in arrays or arrays["reply_counts"].sum() != len(rows):
            return None
        members = [range(*span) for span in pairwise([0, *arrays["reply_counts"].cumsum()])]
    elif not rows or len(rows) % count:
        return None
    else:
        members = [range(number, len(rows), count) for number in range(count)]
    source = batch.get(SOURCE_ROWS)
    source = source if isinstance(source, SourceRows) and len(source.values) == count else None
    padded = [row for key in id_keys(arrays) for row in arrays[key]]
    references = np.concatenate([[], *(arrays[key] for key in REFERENCE_KEYS[kind] if key in arrays)])
    origins = getattr(source or batch, "origins", ())
    groups = []
    for number, group in enumerate(groups_of_rows(rows, members, batch.get(IMAGES), origins, kind.noun)):
        own = members[number]
        per_reply: dict[str, Any] = {PADDED_IDS: [padded[row] for row in own]}
        per_reply[REFERENCE] = references[own.start : own.stop : own.step]
        values = {**group.values, **_values_of(arrays, number, kind)}
        if source is not None:
            values[COLUMNS] = source.values[number]
        groups.append(objective.prepare(replace(group, per_reply=per_reply, values=values)))
    return groups


def _values_of(arrays: HostBatch, group: int, kind: DataKind) -> dict[str, Any]:
    if kind is not DataKind.GROUPS:
        return {key: arrays[key][group] for key in ("label", *_NUMBERS) if key in arrays}
    own = arrays["comparisons"][:, 0] == group
    return {COMPARISONS: np.column_stack([arrays["comparisons"][own, 1:], *(arrays[key][own] for key in _NUMBERS)])}


def groups_of_rows(
    rows: list[list[Sample]], members: Sequence[range], images: BatchImages | None, origins: Sequence[Origin], noun: str
) -> list[Group]:
    """`members` has the rows of each group's replies. A KL row has the images of the row whose prompt it shares."""
    groups = []
    for number, own in enumerate(members):
        located = [(reply, row, sample) for reply, row in enumerate(own) for sample in rows[row]]
        samples = [
            replace(sample, reply=reply).showing(images, row % len(images.rows) if images else 0)
            for reply, row, sample in located
        ]
        origin = origins[number] if len(origins) == len(members) else Origin("the batch", number, "row")
        groups.append(Group(samples, origin, noun, values={ROWS: [row for _, row, _ in located]}))
    return groups


def scored_by_labels(arrays: HostBatch) -> np.ndarray | None:
    """None unless the labels are the ids themselves, wherever they are not -100."""
    if "labels" not in arrays or "input_ids" not in arrays or arrays["labels"].shape != arrays["input_ids"].shape:
        return None
    scored = arrays["labels"] != -100
    return scored if (arrays["labels"] == arrays["input_ids"])[scored].all() else None


def read_rows(
    arrays: HostBatch, scored: np.ndarray | None, prefix: str = "", *, exact: bool = True
) -> list[list[Sample]] | None:
    """Each row's samples, without padding. None if the batch means more than its rows would, each taken alone.

    That is so if a mask has a hole, a scored token is masked out, or positions do not count the real tokens from 0.

    >>> ids, mask = np.array([[0, 5, 6, 7]]), np.array([[0, 1, 1, 1]])
    >>> [[sample]] = read_rows({"input_ids": ids, "attention_mask": mask}, ids > 5)
    >>> sample.ids, sample.targets, sample.offset
    (array([5, 6, 7]), array([1, 2]), 1)
    >>> read_rows({"input_ids": ids, "attention_mask": ids != 6}, None) is None
    True
    """
    ids, mask, positions = (arrays.get(prefix + key) for key in ("input_ids", "attention_mask", "position_ids"))
    if ids is None or mask is None or ids.ndim != 2 or mask.shape != ids.shape:
        return None
    real = mask != 0
    scored = np.zeros_like(real) if scored is None else scored != 0
    starts = (real | scored).argmax(axis=1)
    ends = ids.shape[1] - (real | scored)[:, ::-1].argmax(axis=1)
    if exact:
        depth = np.arange(ids.shape[1]) - starts[:, None]
        if (real.sum(axis=1) != ends - starts).any():
            return None
        if positions is not None and (positions.shape != ids.shape or (positions != depth)[real].any()):
            return None
    rows = []
    for number, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        cuts = []
        if (numbering := arrays.get(prefix + SAMPLE_INDEX)) is not None:
            cuts = (start + 1 + np.flatnonzero(np.diff(numbering[number, start:end]))).tolist()
        rows.append(
            [
                Sample(ids[number, a:b].astype(np.int64), np.flatnonzero(scored[number, a + 1 : b]) + 1, offset=a)
                for a, b in pairwise([start, *cuts, end])
            ]
        )
    return rows


def padded_places(groups: Sequence[Group], width: int | None) -> np.ndarray:
    """Where the groups' scores stand in the flattened `[rows, width]` of TRL's. With no `width`, a row has one."""
    located = [found for group in groups for found in zip(group.values[ROWS], group.samples, strict=False)]
    if width is None:
        return np.array([row for row, _ in located])
    return np.concatenate([row * width + sample.offset + sample.targets - 1 for row, sample in located])


def raise_errors_of(batches: Sequence[Batch]) -> None:
    ranks.raise_together(next(filter(None, (getattr(batch, "error", None) for batch in batches)), None))


@dataclass
class Collate:
    """Collates rows and checks their ids, on the host and in a loader's worker if it has one."""

    collator: Collator
    columns: frozenset[str] | None  # those that the collator is given, if not all
    as_lists: bool
    vocab_size: int
    with_rows: bool = False  # whether the loss is given the data's own columns
    dummy: Columns | None = None

    def __call__(self, rows: list[Columns]) -> MicroBatch:
        real = bool(rows)
        rows = [_with_file_columns(row) for row in rows or [self.dummy or {}]]
        origins = [origin_of(row, Origin("the batch", index, "row")) for index, row in enumerate(rows)]
        try:
            batch = MicroBatch(self.collator([self._for_collator(row) for row in rows]))
            if "labels" in batch and len(batch["labels"]) > len(rows):  # each sample has a row of its own
                origins = [origin for origin, row in zip(origins, rows, strict=True) for _ in range(sample_count(row))]
            if self.with_rows:
                batch[SOURCE_ROWS] = SourceRows(list(map(_source_columns, rows)), origins)
            ids = batch.get("input_ids")
            if isinstance(ids, Tensor) and ids.numel() and (ids.min() < 0 or ids.max() >= self.vocab_size):
                for number, row in enumerate(ids.numpy()):
                    owner = number % len(origins)
                    if "reply_counts" in batch:
                        owner = int((batch["reply_counts"].cumsum(0) <= number).sum())
                    check_ids(row, self.vocab_size, origins[owner])
        except PrefPadError as error:
            batch = MicroBatch(input_ids=torch.zeros(2, 1, dtype=torch.long))
            batch.error = str(error)
        batch.origins = origins
        batch.examples = len(rows)
        batch.dummy = not real
        return batch

    def _for_collator(self, row: Columns) -> Columns:
        """With `as_lists`, a row as TRL gives it to a collator: plain lists, and none of our columns that is empty."""
        row = {key: value for key, value in row.items() if self.columns is None or key in self.columns}
        if not self.as_lists:
            return row
        kept = {key: value for key, value in row.items() if value is not None or key not in COLLATED_COLUMNS}
        return {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in kept.items()}


def _with_file_columns(row: Columns) -> Columns:
    if FILE_ROW not in row:
        return row
    return json.loads(row[FILE_ROW]) | {key: value for key, value in row.items() if key != FILE_ROW}


def _source_columns(row: Columns) -> Columns:
    return {key: value for key, value in row.items() if key not in COLLATED_COLUMNS or key in _SOURCE_COLUMNS}
