"""What the ranks of a run must agree on. Every rank makes each of these calls, so that none is left waiting."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from prefpad.errors import PrefPadError


def gather_counts(*counts: int) -> list[tuple[int, ...]]:
    """For each of the given counts, its value on every rank."""
    if not _several():
        return [(count,) for count in counts]
    mine = torch.tensor(counts, device=PartialState().device)
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, mine)
    return list(zip(*torch.stack(everyone).tolist(), strict=True))


def everywhere(condition: bool) -> bool:
    return all(gather_counts(int(condition))[0])


def raise_together(message: str | None) -> None:
    """If any rank has an error, raise it on all of them."""
    if not everywhere(message is None):
        raise PrefPadError(next(text for text in gather_object([message]) if text is not None))


@contextmanager
def failing_together() -> Iterator[None]:
    """For work with no collective call in it, which may fail on one rank alone: a full disk on one node, say."""
    try:
        yield
    except PrefPadError as error:
        if not _several():
            raise
        raise_together(str(error))
    else:
        raise_together(None)


@contextmanager
def uneven_gathers(accelerator: Any, *, contribute: bool) -> Iterator[None]:
    """Let TRL gather its metrics from batches of different sizes, as the last ones of an epoch may be."""

    def gather(tensor: Tensor) -> Tensor:
        mine = torch.atleast_1d(tensor.detach()).cpu()
        return torch.cat(gather_object([mine if contribute else mine[:0]])).to(tensor.device)

    accelerator.gather = gather
    try:
        yield
    finally:
        del accelerator.gather


def _several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
