"""A fingerprint of the reference model: its weights and the settings that change its log-probs, and nothing else."""

from typing import Any

import torch
import xxhash

from prefpad.encode.fingerprint import digest

_IDLE_SETTINGS = {
    *("_name_or_path", "transformers_version", "architectures", "use_cache"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "output_router_logits", "router_aux_loss_coef"),
}


def weights_fingerprint(model: Any, adapter: str | None = None) -> str:
    """For a PEFT model, this covers the base and the named adapter. A new adapter's size and seed do not count."""
    adapters = getattr(model, "peft_config", {}) if hasattr(model, "get_base_model") else {}
    base = model.get_base_model() if adapters else model
    hashes = {}
    for name, tensor in base.state_dict().items():
        parts = name.split(".")
        if not any(other in parts for other in adapters if other != adapter):
            own_name = ".".join(part for part in parts if part not in ("base_layer", "original_module"))
            raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            hashes[own_name] = (str(tensor.dtype), tensor.shape, xxhash.xxh3_128_hexdigest(raw.data))
    settings = {name: value for name, value in base.config.to_dict().items() if name not in _IDLE_SETTINGS}
    scaling = ("lora_alpha", "use_rslora", "alpha_pattern")
    return digest([hashes, settings, adapter and [getattr(adapters[adapter], name, None) for name in scaling]])
