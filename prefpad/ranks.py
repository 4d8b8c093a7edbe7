"""What the ranks of a run must agree on. Every rank makes each of these calls, so that none is left waiting."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.utils import gather_object
from numpy.typing import ArrayLike

from prefpad.errors import PrefPadError

T = TypeVar("T")

_BEAT_SECONDS = 5
_SILENCE_SECONDS = 600


def several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def data_parallel(accelerator: Accelerator) -> bool:
    """False under tensor, context or sequence parallelism."""
    return accelerator.parallelism_config is None or accelerator.parallelism_config.non_data_parallel_size == 1


def gather(counts: ArrayLike) -> np.ndarray:
    """Every rank's whole numbers, stacked along a new first axis. One process never touches its device for this."""
    mine = np.asarray(counts, dtype=np.int64)
    if not several():
        return mine[None]
    sent = torch.from_numpy(mine.reshape(-1)).to(PartialState().device)
    everyone = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, sent)
    return torch.stack(everyone).cpu().numpy().reshape(len(everyone), *mine.shape)


def gather_objects(mine: T) -> list[T]:
    return gather_object([mine]) if several() else [mine]


def add(mine: torch.Tensor) -> torch.Tensor:
    """The sum over all ranks, in place and on the tensor's device."""
    if several():
        dist.all_reduce(mine)
    return mine


def everywhere(condition: bool) -> bool:
    return bool(gather(condition).all())


def raise_together(message: str | None) -> None:
    """If any rank has an error, raise it on all of them."""
    if not everywhere(message is None):
        raise PrefPadError(next(text for text in gather_object([message]) if text is not None))


@contextmanager
def failing_together() -> Iterator[None]:
    """For work that may fail on one rank alone, or take far longer there: a full disk or a cold cache on one node."""
    try:
        with _waiting_for_all():
            yield
    except PrefPadError as error:
        if not several():
            raise
        raise_together(str(error))
    else:
        raise_together(None)


@contextmanager
def _waiting_for_all() -> Iterator[None]:
    """A collective call would time out, so a rank that is done waits here while any other sends heartbeats."""
    if not several():
        yield
        return
    assert dist.group.WORLD is not None
    store = dist.group.WORLD.get_group_store()
    size = dist.get_world_size()
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            store.add("prefpad/beats", 1)

    def wait() -> None:
        done.set()
        everyone = -(-store.add("prefpad/done", 1) // size) * size
        beats = 0
        heard = time.monotonic()
        while store.add("prefpad/done", 0) < everyone and time.monotonic() - heard < _SILENCE_SECONDS:
            time.sleep(0.02)
            if (now := store.add("prefpad/beats", 0)) != beats:
                beats = now
                heard = time.monotonic()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    except PrefPadError:
        wait()
        raise
    else:
        wait()
    finally:
        done.set()
