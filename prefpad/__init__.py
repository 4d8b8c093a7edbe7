"""Preference training on TRL that is right about padding, and several times faster.

Names load on first use, so that `device_env` can run before torch is imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prefpad.errors import PrefPadError

if TYPE_CHECKING:
    from prefpad.collate.collator import PrefPadCollator
    from prefpad.data import load_pairs
    from prefpad.devices import Topology, apply_device_env, device_env
    from prefpad.models.runs import load_run
    from prefpad.objectives.custom import ScoredPairs
    from prefpad.trainers.config import PrefPadDPOConfig, PrefPadKTOConfig, PrefPadRewardConfig, PrefPadSFTConfig
    from prefpad.trainers.dpo import PrefPadDPOTrainer
    from prefpad.trainers.kto import PrefPadKTOTrainer
    from prefpad.trainers.reward import PrefPadRewardTrainer
    from prefpad.trainers.sft import PrefPadSFTTrainer

__version__ = "0.1.0"

__all__ = [
    "PrefPadCollator",
    "PrefPadDPOConfig",
    "PrefPadDPOTrainer",
    "PrefPadError",
    "PrefPadKTOConfig",
    "PrefPadKTOTrainer",
    "PrefPadRewardConfig",
    "PrefPadRewardTrainer",
    "PrefPadSFTConfig",
    "PrefPadSFTTrainer",
    "ScoredPairs",
    "Topology",
    "apply_device_env",
    "device_env",
    "load_pairs",
    "load_run",
]

_HOMES = {
    "PrefPadCollator": "collate.collator",
    "PrefPadDPOConfig": "trainers.config",
    "PrefPadDPOTrainer": "trainers.dpo",
    "PrefPadKTOConfig": "trainers.config",
    "PrefPadKTOTrainer": "trainers.kto",
    "PrefPadRewardConfig": "trainers.config",
    "PrefPadRewardTrainer": "trainers.reward",
    "PrefPadSFTConfig": "trainers.config",
    "PrefPadSFTTrainer": "trainers.sft",
    "ScoredPairs": "objectives.custom",
    "Topology": "devices",
    "apply_device_env": "devices",
    "device_env": "devices",
    "load_pairs": "data",
    "load_run": "models.runs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prefpad' has no attribute {name!r}")
    return getattr(import_module(f"prefpad.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
