"""A side's speed on a GPU, where one epoch of a few pairs is over too soon to time.

One trainer goes through the same pairs again and again. The first epoch warms up, and the rest are timed in windows of
several seconds. prefpad is made to forget what it has computed before each epoch, except in the windows that stand for
a later epoch.
"""

import statistics
import tempfile
from typing import Any

import side
import torch
from transformers import TrainerControl

WINDOWS = 3
_MOST_EPOCHS = 10_000


class Windows(side.Clock):
    """`first` and `later` hold the epochs a second of each window."""

    def __init__(self, least_seconds: float, *, with_later: bool) -> None:
        super().__init__()
        self.least_seconds = least_seconds
        self.with_later = with_later
        self.engines: Any = None  # prefpad's
        self.warm = False
        self.first: list[float] = []
        self.later: list[float] = []

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.engines is not None and len(self.first) < WINDOWS:
            self.engines.reference.forget()
            if (tower := self.engines.policy.scorer.tower) is not None:
                tower.cache.clear()
        super().on_epoch_begin()

    def on_epoch_end(self, args: object, state: object, control: TrainerControl, **kwargs: Any) -> None:
        super().on_epoch_end()
        if not self.warm:
            self.warm = True
            self.seconds.clear()
            torch.cuda.reset_peak_memory_stats()
        elif sum(self.seconds) >= self.least_seconds:
            (self.first if len(self.first) < WINDOWS else self.later).append(len(self.seconds) / sum(self.seconds))
            self.seconds.clear()
        control.should_training_stop = len(self.later if self.with_later else self.first) == WINDOWS


def measure(job: dict[str, Any], least_seconds: float) -> dict[str, float]:
    """Nothing, if the side runs out of memory. A job of several epochs is also timed as a later one."""
    torch.backends.cuda.enable_cudnn_sdp(True)  # PyTorch's default, which an earlier side of prefpad's has changed
    windows = Windows(least_seconds, with_later=job["epochs"] > 1)
    ours = job["library"] == "prefpad"
    with tempfile.TemporaryDirectory() as folder:
        try:
            trainer = side.build_trainer({**job, "epochs": _MOST_EPOCHS}, folder, windows)
            windows.engines = trainer._parts.engines if ours else None
            trainer.train()
        except torch.OutOfMemoryError:
            return {}
    figures = {
        "peak_mib": torch.cuda.max_memory_allocated() / 2**20,
        "loss": statistics.mean(entry["loss"] for entry in trainer.state.log_history if "loss" in entry),
    }
    if ours:
        figures["estimated_mib"] = side.estimated_peak(trainer) / 2**20
    for prefix, found in (("", windows.first), ("later_", windows.later)):
        for name, pick in (("pairs_per_second", statistics.median), ("slowest", min), ("fastest", max)):
            if found:
                figures[prefix + name] = pick(found) * len(job["rows"])
    return figures
