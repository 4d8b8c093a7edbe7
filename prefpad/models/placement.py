"""Where and how a command loads a saved model."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from prefpad.encode.saved import RunSettings
from prefpad.errors import PrefPadError

_QLORA = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@dataclass(frozen=True)
class Placement:
    """Where and how weights are loaded. By default: the GPU in the checkpoint's dtype, or else the CPU in fp32."""

    device: str | None = None
    dtype: str | None = None
    load_in_4bit: bool | None = None  # None quantizes a model if its run did
    trust_remote_code: bool = False
    allow_mismatch: bool = False  # whether a model that is not the trained one gets only a warning

    def quantizes(self, run: RunSettings) -> bool:
        return run.quantization is not None if self.load_in_4bit is None else self.load_in_4bit


def device_named(name: str | None) -> torch.device:
    try:
        found = torch.device(name) if name else torch.accelerator.current_accelerator(check_available=True)
        return torch.empty(0, device=found or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise PrefPadError(
            f"The device {name!r} cannot be used: {error}. Leave --device out, or name another."
        ) from None


def loading_options(placement: Placement, dtype: str, device: torch.device, run: RunSettings) -> dict[str, Any]:
    """For `load_model`. A model is quantized as it was in its `run`, where that is known."""
    options = {"dtype": dtype, "device_map": device, "trust_remote_code": placement.trust_remote_code}
    if placement.quantizes(run):
        here = {"bnb_4bit_compute_dtype": dtype, "bnb_4bit_quant_storage": "uint8"}
        options["quantization_config"] = BitsAndBytesConfig.from_dict((run.quantization or _QLORA) | here)
    return options
