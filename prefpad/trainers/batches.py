"""A micro-batch, and the collate function that makes one from a trainer's rows."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from prefpad import ranks
from prefpad.collate.images import IMAGES
from prefpad.data.records import Origin
from prefpad.encode.table import COLLATED_COLUMNS
from prefpad.encode.tokens import check_ids, origin_of
from prefpad.errors import PrefPadError
from prefpad.methods.base import Batch, HostBatch, Method
from prefpad.methods.pairwise import SOURCE_ROWS
from prefpad.methods.scored import SourceRows
from prefpad.packing.sequences import Sequences

Columns = dict[str, Any]  # one row of a dataset
Collator = Callable[[list[Columns]], Mapping[str, Any]]

FILE_ROW = "file_row"  # the column that holds a row's original columns from its file, as JSON
_SOURCE_COLUMNS = ("margin", "score_chosen", "score_rejected")  # encoded rows copy these from the data


class MicroBatch(dict[str, Any]):
    """The collator's batch, with no key added unless the loss reads the data's columns.

    What prefpad knows beside it travels as attributes. An `error` is passed on with the batch, so that every rank
    learns of it at the same step. A rank that has run out of data gets a `dummy`, so that collective calls line up.
    """

    origins: Sequence[Origin] = ()
    error: str | None = None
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


def on_host(batch: Mapping[str, Any]) -> HostBatch:
    """The batch's ids and masks as arrays. Those that must be read back from the device come in one copy."""
    tensors = {
        key: batch.host_copy(key) if isinstance(batch, MicroBatch) else value
        for key, value in batch.items()
        if isinstance(value, Tensor) and value.ndim == 2
    }
    if away := [key for key, tensor in tensors.items() if not tensor.is_cpu]:
        # A mask of weights is scored wherever it is not zero.
        whole = [t.ne(0) if (t := tensors[key]).is_floating_point() else t for key in away]
        parts = torch.cat([tensor.flatten().long() for tensor in whole]).cpu().split([t.numel() for t in whole])
        tensors |= {key: part.view(tensors[key].shape) for key, part in zip(away, parts, strict=True)}
    return {key: (t.ne(0) if t.is_floating_point() else t).numpy() for key, t in tensors.items()}


def sequences_of(batch: Mapping[str, Any], method: Method) -> Sequences | None:
    found = method.sequences(on_host(batch), getattr(batch, "origins", ()))
    return found and found.showing(batch.get(IMAGES))


def read_everywhere(batches: Sequence[Batch], method: Method) -> list[Sequences] | None:
    """The batches' sequences. None if any rank has inputs that only the model's own forward pass would understand."""
    known = (batch for batch in batches if batch.keys() <= method.keys)
    read = [found for batch in known if (found := sequences_of(batch, method))]
    return read if ranks.everywhere(len(read) == len(batches)) else None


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
        real, rows = bool(rows), [_with_file_columns(row) for row in rows or [self.dummy or {}]]
        origins = [origin_of(row, Origin("the batch", index, "row")) for index, row in enumerate(rows)]
        try:
            batch = MicroBatch(self.collator([self._for_collator(row) for row in rows]))
            if self.with_rows:
                batch[SOURCE_ROWS] = SourceRows(list(map(_source_columns, rows)), origins)
            ids = batch.get("input_ids")
            if isinstance(ids, Tensor) and ids.numel() and (ids.min() < 0 or ids.max() >= self.vocab_size):
                for number, row in enumerate(ids.numpy()):
                    check_ids(row, self.vocab_size, origins[number % len(origins)])
        except PrefPadError as error:
            batch = MicroBatch(input_ids=torch.zeros(2, 1, dtype=torch.long))
            batch.error = str(error)
        batch.origins, batch.dummy = origins, not real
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
