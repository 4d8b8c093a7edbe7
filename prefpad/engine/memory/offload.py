"""Checkpointed layers' inputs wait in pinned host memory between the forward and the backward pass.

The copies run on a side stream, beside the next layer's work. Device memory is always allocated and freed on the main
stream, which first waits for the copy. `record_stream` would instead keep every block until the device has caught up
with the host, and the host runs many layers ahead.
"""

import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from prefpad.engine.memory import free as memory

_HOST_SHARE = 0.8
# PyTorch rounds pinned blocks up to a power of two and never gives them back. Blocks of one size suit every length.
_BLOCK_BYTES = 1 << 25


def pinned_bytes(size: float) -> int:
    """The host memory that a tensor of `size` bytes takes.

    >>> pinned_bytes(1000), pinned_bytes(3 * 2**25 + 1) - 3 * 2**25
    (1024, 1)
    """
    blocks, rest = divmod(int(size), _BLOCK_BYTES)
    return blocks * _BLOCK_BYTES + (rest and 1 << (rest - 1).bit_length())


class HostMemory:
    """Counts what one model's passes have pinned. That memory is no longer free, yet later passes use it again."""

    def __init__(self, free: int | None = None) -> None:
        """Without `free`, the machine is asked each time."""
        self.free = free
        self.most = 0
        self.waiting: weakref.WeakSet[_Waiting] = weakref.WeakSet()

    def room(self) -> float:
        return _HOST_SHARE * ((memory.free_host_memory() if self.free is None else self.free) + self.most)

    def admits(self, tensor: Tensor, room: float) -> bool:
        needed = pinned_bytes(tensor.nbytes) + sum(other.pinned for other in self.waiting)
        if needed <= room:
            self.most = max(self.most, needed)
        return needed <= room


class Offload:
    """One pass's inputs. Those that the host has no room for stay on the device."""

    def __init__(self, host: HostMemory) -> None:
        self.host = host
        self.room = host.room()
        self._latest: Callable[[], _Waiting | None] = lambda: None

    def of(self, states: Tensor) -> torch.autograd.graph.saved_tensors_hooks:
        """A block in which `states` leaves the device if autograd saves it."""
        address = states.data_ptr()  # the hooks outlive the block, so they must not hold the tensor

        def pack(tensor: Tensor) -> Tensor | _Waiting:
            if not tensor.numel() or tensor.data_ptr() != address or not self.host.admits(tensor, self.room):
                return tensor.detach()
            if (before := self._latest()) is not None:
                before.leave_device()
            self.host.waiting.add(waiting := _Waiting(tensor.detach(), self._latest))
            self._latest = weakref.ref(waiting)
            return waiting

        return torch.autograd.graph.saved_tensors_hooks(
            pack, lambda saved: saved if isinstance(saved, Tensor) else saved.take()
        )


class _Waiting:
    """A tensor with a copy on the host. `before` gives the one that the backward pass will need after it."""

    def __init__(self, tensor: Tensor, before: Callable[[], "_Waiting | None"]) -> None:
        self.copied: torch.cuda.Event | None = None
        self.before = before
        self.pinned = pinned_bytes(tensor.nbytes)
        self.shape = tensor.shape
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.on_device: Tensor | None = tensor.contiguous()
        parts = _blocks(self.on_device)
        self.on_host = [torch.empty(len(part), dtype=self.dtype, device="cpu", pin_memory=True) for part in parts]
        self._copy(self.on_host, parts)

    def leave_device(self) -> None:
        """Makes the main stream wait for the copy, so that the tensor may be read, or its memory used again."""
        if self.copied is not None:
            torch.cuda.current_stream(self.device).wait_event(self.copied)
        self.copied = self.on_device = None

    __del__ = leave_device

    def fetch(self) -> Tensor:
        if self.on_device is None:
            self.on_device = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            self._copy(_blocks(self.on_device), self.on_host)
        return self.on_device

    def take(self) -> Tensor:
        tensor = self.fetch()
        self.leave_device()
        if (following := self.before()) is not None:
            following.fetch()
        return tensor

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        side = _side_stream(self.device)
        side.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(side):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self.copied = side.record_event()


def _blocks(tensor: Tensor) -> list[Tensor]:
    return list(tensor.view(-1).split(_BLOCK_BYTES // tensor.itemsize))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
