"""How coarsely a forward pass rounds, and the switches of PyTorch that bear on its numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils.import_utils import enable_tf32


def compute_dtype(model: PreTrainedModel, device: torch.device) -> torch.dtype:
    """The coarsest floating-point type that a forward pass goes through."""
    used = [model.dtype, *(getattr(module, "compute_dtype", None) for module in model.modules())]
    if torch.is_autocast_enabled(device.type):
        used.append(torch.get_autocast_dtype(device.type))
    return next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in used), torch.float32)


def forbid_cudnn_attention() -> None:
    """On an H100 or a B200, SDPA tries cuDNN's kernel first, and that kernel cannot be trusted.

    It gives NaN gradients for a masked batch of some widths (pytorch/pytorch#196678), corrupts batched generation
    (pytorch/pytorch#193893), and builds a graph for each new shape. The switch stays off for the whole process, because
    a backward pass must recompute a layer with the kernel of its forward pass, on whichever thread it runs.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def uses_tf32() -> bool:
    """PyTorch refuses to read its older switch, `allow_tf32`, once this one has been used."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def keeping_tf32(*, unless: bool = False) -> Iterator[None]:
    """When asked to compile, transformers and accelerate each turn TF32 on for the whole process. This undoes that."""
    was_on = uses_tf32()
    matmul = torch.backends.cuda.matmul
    switches = [(owner, owner.fp32_precision) for owner in (torch.backends, matmul)]
    try:
        yield
    finally:
        if uses_tf32() and not was_on and not unless:
            matmul.allow_tf32 = False
            for owner, precision in switches:
                switch: Any = owner
                switch.fp32_precision = "none"  # a value that was inherited must go on following `torch.backends`
                if switch.fp32_precision != precision:
                    switch.fp32_precision = precision
            if hasattr(enable_tf32, "cache_clear"):  # or transformers would ignore a later `tf32=True`
                enable_tf32.cache_clear()
