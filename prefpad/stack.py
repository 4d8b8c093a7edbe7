"""The versions of the training libraries that the trainers need, and those that they were tested with."""

from functools import cache
from importlib.metadata import version

from packaging.version import Version

from prefpad.errors import PrefPadError
from prefpad.notices import warn

TRL_FOR_TRAINERS = (1, 15)
ACCELERATE_FOR_RANKS = (1, 16)
NEWEST_TESTED = {"trl": (1, 21), "transformers": (5, 27), "peft": (0, 22), "accelerate": (1, 16), "torch": (2, 16)}


def release(library: str) -> tuple[int, ...]:
    """The major and minor numbers of the installed version."""
    return Version(version(library)).release[:2]


def require_trainers() -> None:
    if release("trl") < TRL_FOR_TRAINERS:
        raise PrefPadError(
            f"prefpad's trainers and recipes need TRL 1.15 or later, for its fused head, and {version('trl')} is "
            "installed. Run `pip install --upgrade trl`, in a new environment if another tool pins this one. "
            "PrefPadCollator, load_pairs, device_env and the prefpad command work as they are."
        )


def require_ranks() -> None:
    """An older accelerate shards no model without its optimizer, and deals out no batches of unequal sizes."""
    if release("accelerate") < ACCELERATE_FOR_RANKS:
        raise PrefPadError(
            f"Training in several processes, or with FSDP, needs accelerate 1.16 or later, and {version('accelerate')} "
            "is installed. Run `pip install --upgrade accelerate`."
        )


@cache
def warn_of_untested() -> None:
    if newer := [name for name, tested in NEWEST_TESTED.items() if release(name) > tested]:
        found = ", ".join(
            f"{name} {version(name)} (tested up to {'.'.join(map(str, NEWEST_TESTED[name]))})" for name in newer
        )
        warn(
            f"This is a newer stack than prefpad was tested with: {found}. The self-check still compares your model's "
            "scores with plain transformers. For more assurance, run `make test-stack STACK=newest` in a checkout."
        )
