"""Telling whether a reference model is still the same: by a hash of all of it, or cheaply, from step to step.

For a PEFT model both cover the base and the named adapter. Another adapter's size, seed and training do not count.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from prefpad.compat import IDLE_CONFIG_KEYS
from prefpad.encode.saved import REFERENCE
from prefpad.encode.store import digest
from prefpad.models.pieces import piece_of

_SETTINGS_WITHOUT_EFFECT = {
    *(*IDLE_CONFIG_KEYS, "transformers_version", "architectures", "use_cache"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "output_router_logits", "router_aux_loss_coef"),
}
_STRIPES = 256  # sums for each tensor, so that moving values within it shows too


def weights_fingerprint(model: nn.Module, adapter: str | None = None) -> str:
    """A hash of the weights, and of the settings that change the model's log-probs. All ranks take part."""
    base = base_model(model)
    adapters = getattr(model, "peft_config", {}) if is_adapted(model) else {}
    hashes = {}
    reshard(model)
    state = base.state_dict(keep_vars=True)
    for name, module in base.named_modules():  # FSDP leaves the scales of 4-bit weights out of the state dict
        if (scales := getattr(module, "quant_state", None)) is not None:
            name = name.replace("._checkpoint_wrapped_module", "")
            state |= {f"{name}.weight.{key}": value for key, value in scales.as_dict(packed=True).items()}
    for name, part in _without_other_adapters(state.items(), adapters, adapter):
        tensor = whole(part)
        own_name = ".".join(part for part in name.split(".") if part not in ("base_layer", "original_module"))
        raw = tensor.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
        hashes[own_name] = (str(tensor.dtype), tensor.shape, xxhash.xxh3_128_hexdigest(raw.data))
    settings = {name: value for name, value in base.config.to_dict().items() if name not in _SETTINGS_WITHOUT_EFFECT}
    scaling = ("lora_alpha", "use_rslora", "alpha_pattern")
    return digest([hashes, settings, adapter and [getattr(adapters[adapter], name, None) for name in scaling]])


def weights_stamp(model: nn.Module, adapter: str | None = None) -> Hashable:
    """Changes when this rank's part of the weights does, or a scale such as the adapter's. It reads them once.

    PyTorch's count of writes would be cheaper, but it misses those through `.data` and those of fused optimizers.
    """
    base = base_model(model)
    adapters = getattr(model, "peft_config", {}) if is_adapted(model) else {}
    reshard(model)
    sums = defaultdict(list)
    for _, tensor in _without_other_adapters(chain(base.named_parameters(), base.named_buffers()), adapters, adapter):
        if (flat := local_part(tensor).data.reshape(-1)).numel() and not flat.is_meta:
            numbers = flat.is_floating_point() and not hasattr(tensor, "quant_state")
            values, dtype = (flat, torch.float32) if numbers else (flat.view(torch.uint8), torch.uint8)
            sums[flat.device, dtype].append(values.view(math.gcd(len(values), _STRIPES), -1).sum(dim=1, dtype=dtype))
    found = (value for module in base.modules() for value in vars(module).values())
    own = (value.get(adapter) if type(value) is dict else value for value in found)
    scales = [value for value in own if type(value) is float]
    return *(torch.cat(group).cpu().numpy().tobytes() for group in sums.values()), repr(scales)


def is_adapted(model: object) -> bool:
    """Whether it is a PEFT model. Asking peft would import it, which takes seconds."""
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def base_model(model: PreTrainedModel) -> PreTrainedModel:
    return model.get_base_model() if is_adapted(model) else model


@contextmanager
def as_reference(model: Any) -> Iterator[None]:
    """Inside the block, the model has its `REFERENCE` adapter if there is one, and otherwise none."""
    if REFERENCE not in model.peft_config:
        with model.disable_adapter():
            yield
        return
    trained = model.active_adapter
    model.set_adapter(REFERENCE)
    try:
        yield
    finally:
        model.set_adapter(trained)


def local_part(tensor: Tensor) -> Tensor:
    """What this rank stores of a tensor, which FSDP2 or ZeRO-3 may have sharded, or which may be sparse."""
    if tensor.is_sparse:
        return tensor._values()
    return tensor._local_tensor if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)


def whole(tensor: Tensor) -> Tensor:
    """All of a weight that the ranks may have divided among them. Every rank makes this call."""
    if (piece := piece_of(tensor)) is not None:
        return piece.gather()
    if isinstance(tensor, DTensor):
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    with gathered([tensor]):
        return tensor.detach().clone() if hasattr(tensor, "ds_tensor") else tensor.detach()


def is_partitioned(model: nn.Module) -> bool:
    """Whether ZeRO-3 has divided its weights."""
    return any(hasattr(weight, "ds_tensor") for weight in model.parameters())


def is_managed(model: nn.Module) -> bool:
    """Under ZeRO-3 and FSDP1, only the wrapper's own backward pass may run."""
    return is_partitioned(model) or any(isinstance(part, FullyShardedDataParallel) for part in model.modules())


def gathered(weights: Iterable[Tensor], *, writing: bool = False) -> AbstractContextManager[None]:
    """Inside the block, those of the weights that ZeRO-3 has divided are whole."""
    if not (divided := [weight for weight in weights if hasattr(weight, "ds_tensor")]):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(divided, modifier_rank=0 if writing else None)


def reshard(model: nn.Module) -> None:
    """FSDP2 leaves some weights gathered after a forward pass that has no backward pass."""
    if isinstance(model, FSDPModule):
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def _without_other_adapters(
    named: Iterable[tuple[str, Tensor]], adapters: Iterable[str], adapter: str | None
) -> Iterator[tuple[str, Tensor]]:
    others = set(adapters) - {adapter}
    return ((name, tensor) for name, tensor in named if others.isdisjoint(name.split(".")))
