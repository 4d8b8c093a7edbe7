"""The sides that a comparison of speed has, by the names that reports give them."""

from typing import Any, NamedTuple

DEFAULT = "TRL default"
SORTED = "TRL, sorted batches"
SINGLE = "TRL, one pair a batch"
BEST = "TRL at its best"
OURS = "prefpad"
LATER = "prefpad, later epoch"
LEAN = "prefpad, no spare memory"

# TRL at its best is the faster of these. They recompute no activations, unless they then run out of memory.
TUNED = (SORTED, SINGLE)


def checkpointing(enabled: bool) -> dict[str, bool]:
    return {"activation_checkpointing": enabled, "gradient_checkpointing": enabled}


class Contender(NamedTuple):
    flag: str  # its name after `--sides`
    library: str
    settings: dict[str, Any]
    sorts: bool = False  # whether its batches hold pairs of like length
    epochs: int = 1


_TUNING = {"pad_to_multiple_of": None, **checkpointing(False)}
CONTENDERS = {
    DEFAULT: Contender("default", "trl", {}),
    SORTED: Contender("sorted", "trl", _TUNING, sorts=True),
    SINGLE: Contender("single", "trl", {**_TUNING, "per_device_train_batch_size": 1}),
    OURS: Contender("prefpad", "prefpad", {}, epochs=2),
    LEAN: Contender("lean", "prefpad", {"use_spare_memory": False}),
}
