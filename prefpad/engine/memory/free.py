"""How much memory is free, and how to tell that it has run out."""

import gc
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from prefpad import ranks

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# For versions 2 and 1 of cgroups: the limit, the use, and the part of the use that is page cache to be given back.
_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]
# The CUDA runtime, cuBLAS, cuDNN and Triton allocate outside PyTorch's allocator, and raise plain RuntimeErrors.
_OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED|can't allocate memory", re.IGNORECASE)


class Machine(NamedTuple):
    """What a plan is made for: a kind of device, its free bytes and the host's, and whether there are other ranks."""

    kind: str
    free: int | None
    host: int
    several: bool
    shares_host: bool = False  # whether a GPU's memory is the host's, as on a GB10

    @classmethod
    def of(cls, device: torch.device) -> "Machine":
        return cls(device.type, free_memory(device), free_host_memory(), ranks.several(), shares_host_memory(device))

    @property
    def can_offload(self) -> bool:
        return self.kind == "cuda" and not self.shares_host

    @property
    def survives_shortage(self) -> bool:
        """Other ranks would be left waiting, and a process that exhausts the host's memory is killed."""
        return self.kind != "cpu" and not self.several and not self.shares_host


def shares_host_memory(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
    return named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def release_memory() -> None:
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()


def free_memory(device: torch.device) -> int | None:
    """The bytes that this process can still allocate, or None on a device that does not say."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        if shares_host_memory(device):  # CUDA counts the page cache as used, though the host would give it up
            free = free_host_memory()
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    return free_host_memory() if device.type == "cpu" else None


def free_host_memory() -> int:
    free = min([psutil.virtual_memory().available, *_left_in_cgroups()])
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # a node's ranks share its memory


def _left_in_cgroups() -> Iterator[int]:
    """A container's limit stands at the root, and a scheduler's on this process's group or one above it."""
    folders = {CGROUPS, CGROUPS / "memory"}
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()):
            if controllers in ("", "memory"):
                own = Path(controllers, path.lstrip("/"))
                folders.update(CGROUPS / folder for folder in (own, *own.parents))
    for folder in folders:
        for limit, used, cache in _FILES:
            with suppress(OSError, ValueError):  # no such group, or a limit of "max"
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                stats = folder / "memory.stat"
                counts = dict(line.split() for line in stats.read_text().splitlines()) if stats.exists() else {}
                yield left + int(counts.get(cache, 0))
