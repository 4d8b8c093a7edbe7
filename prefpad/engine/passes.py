"""What goes into one pass through a model, how it reaches the device, and the scores that come out."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefpad.collate.pad import round_up
from prefpad.core.groups import Group, Sample, samples_of
from prefpad.core.tree import Tree, plan_tree
from prefpad.data.records import Origin

Padding = Callable[[list[np.ndarray]], tuple[np.ndarray, np.ndarray]]

_ALIGNMENT = 16  # bytes; vectorized kernels expect it


class Scores(NamedTuple):
    """The scores of some samples, end to end: a log-prob for each scored token, or one reward for each sample.

    The statistics of each token's distribution are there if they were asked for. `aux_loss` has one load-balancing
    loss for each of the pass's `router_groups`.
    """

    values: Tensor
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    aux_loss: Tensor | None = None

    def each(self, change: Callable[[Tensor], Tensor]) -> "Scores":
        """Apply `change` to each field but the load-balancing loss."""
        return Scores._make([*(None if field is None else change(field) for field in self[:-1]), self.aux_loss])

    def detached(self) -> "Scores":
        return self._replace(aux_loss=None).each(Tensor.detach)

    def filed(self, places: Tensor, size: int, known: "Scores | None" = None) -> "Scores":
        """`size` scores, of which these take the given `places`. The others are as `known`, or zero."""
        fields = []
        for new, old in zip(self[:-1], known or [None] * len(self), strict=False):
            if new is not None:
                old = (new.new_zeros(size) if old is None else old.to(new.dtype)).index_copy(0, places, new)
            fields.append(old)
        return Scores._make([*fields, self.aux_loss])


class Pass:
    def __init__(self, groups: Sequence[Group], multiple: int | None, router_groups: Sequence[int] = ()) -> None:
        """`router_groups` counts the samples of each micro-batch that is to get a load-balancing loss."""
        self.groups = groups
        self.samples = samples_of(groups)
        self.multiple = multiple
        self.router_groups = router_groups
        self.staged: dict[Hashable, object] = {}  # what scorers have sent to their device, for the next one to find

    @classmethod
    def of(cls, samples: Sequence[Sample], multiple: int | None = None) -> "Pass":
        """For samples that no loss reads."""
        return cls([Group(samples, Origin("a probe", 0, "row"))], multiple)

    @cached_property
    def tree(self) -> Tree:
        return plan_tree([sample.ids for sample in self.samples], self.multiple)

    def routed_slots(self, slots: list[np.ndarray]) -> list[np.ndarray]:
        """A token counts once for each sequence that holds it, as it would in a padded batch."""
        ends = np.cumsum(self.router_groups, dtype=np.int64).tolist()
        return [np.concatenate(slots[end - rows : end]) for rows, end in zip(self.router_groups, ends, strict=True)]


def pad_right(
    rows: list[np.ndarray], pad_id: int, multiple: int | None = None, limit: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the attention mask. The width is rounded up to `multiple`, as far as the model's `limit` allows."""
    lengths = np.array([len(ids) for ids in rows])
    mask = np.arange(min(round_up(lengths.max(), multiple), max(limit or np.inf, lengths.max()))) < lengths[:, None]
    ids = np.full(mask.shape, pad_id)
    ids[mask] = np.concatenate(rows)
    return ids, mask.astype(np.int64)


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Send host arrays to the device in one copy, which the host does not wait for."""
    tensors = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
    if device.type == "cpu":
        return tensors
    starts = np.cumsum([0, *(round_up(tensor.nbytes, _ALIGNMENT) for tensor in tensors)]).tolist()
    staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")

    def views(buffer: Tensor) -> list[Tensor]:
        spans = zip(starts, tensors, strict=False)
        return [buffer[start : start + like.nbytes].view(like.dtype).view(like.shape) for start, like in spans]

    for view, tensor in zip(views(staged), tensors, strict=True):
        view.copy_(tensor)
    return views(staged.to(device, non_blocking=staged.is_pinned()))


class RandomState(NamedTuple):
    """If this differs before and after a pass, the pass drew random numbers. Reading it does not wait for a GPU."""

    device: torch.device
    on_host: bytes
    on_gpu: bytes

    @classmethod
    def of(cls, device: torch.device) -> "RandomState":
        on_gpu = torch.cuda.get_rng_state(device).numpy().tobytes() if device.type == "cuda" else b""
        return cls(device, torch.get_rng_state().numpy().tobytes(), on_gpu)

    def restore(self) -> None:
        torch.set_rng_state(torch.frombuffer(bytearray(self.on_host), dtype=torch.uint8))
        if self.on_gpu:
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(self.on_gpu), dtype=torch.uint8), self.device)


def gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, where the gradients of a row's copies are summed in fp32.

    CUDA sums them with atomic adds, which round a half-precision sum after each term. The error would grow with the
    number of replies that share a prefix.
    """
    index = index.to(rows.device)  # layers of one model can sit on several devices
    if rows.itemsize >= 4 or not rows.requires_grad:
        return rows.index_select(0, index)
    return _GatherRows.apply(rows, index)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.shape = rows.shape
        ctx.save_for_backward(index)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, index, grad.float()).to(grad.dtype), None
