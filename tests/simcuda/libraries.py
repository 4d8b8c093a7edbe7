"""Libraries with kernels of their own. Each kernel runs as its twin in plain PyTorch, and counts as one launch."""

import importlib.abc
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.simcuda.operators import as_kernel, require
from tests.simcuda.state import state

Load = Callable[[ModuleType], None]

_QUANTIZERS = ("quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise")


def _as_triton_kernel(name: str, twin: Callable) -> Callable:
    """Triton compiles a launcher in C at a kernel's first call, which fails in a container that has no compiler."""
    launch = as_kernel(name, twin)

    def compile_and_launch(*args: object, **kwargs: object) -> object:
        on_device = any(isinstance(given, Tensor) and given.is_cuda for given in args)
        require(state.triton_launches or not on_device, "Failed to find C compiler.")
        return launch(*args, **kwargs)

    return compile_and_launch


def _trl_head(module: ModuleType, load: Load) -> None:
    load(module)
    for name in {"_forward_tile", "_backward_tile"} & vars(module).keys():
        vars(module).update({name: _as_triton_kernel(f"trl{name}", vars(module)[name]), "_TRITON_AVAILABLE": False})


def _bitsandbytes(module: ModuleType, load: Load) -> None:
    """Told that there is no GPU, it loads no CUDA library."""
    with patch.object(torch.cuda, "is_available", lambda: False):
        load(module)
    for name in _QUANTIZERS:
        on_the_host = getattr(torch.ops.bitsandbytes, name).default
        torch.library.register_kernel(f"bitsandbytes::{name}", "cuda", as_kernel(name, on_the_host))


def _liger_gate(name: str, activation: Callable, derivative: Callable, module: ModuleType, load: Load) -> None:
    """Like the real kernel, the backward one writes the gradients over its inputs."""

    def forward(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return a, b, activation(a) * b

    def backward(a: Tensor, b: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        d_a, d_b = derivative(grad.float() * b, a.float()), grad * activation(a)
        return a.copy_(d_a), b.copy_(d_b)

    load(module)
    vars(module).update({(full := f"{name}_{f.__name__}"): _as_triton_kernel(full, f) for f in (forward, backward)})


def _liger_rope(module: ModuleType, load: Load) -> None:
    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, width: int, seq_dim: int, backward: bool) -> tuple:
        cos, sin = (table[:, None, : width // 2].float().unsqueeze(1 - seq_dim) for table in (cos, sin))
        sin = -sin if backward else sin

        def rotated(x: Tensor) -> Tensor:
            a, b, rest = x.float().tensor_split([width // 2, width], -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(x.dtype).contiguous()

        return rotated(q), rotated(k)

    load(module)
    vars(module)["_rope_strided"] = _as_triton_kernel("rope", rope)


_GELU = (partial(function, approximate="tanh") for function in (F.gelu, torch.ops.aten.gelu_backward))
_ADAPTERS = {
    "trl.kernels.chunked_logprob": _trl_head,
    "bitsandbytes": _bitsandbytes,
    "liger_kernel.ops.swiglu": partial(_liger_gate, "swiglu", F.silu, torch.ops.aten.silu_backward),
    "liger_kernel.ops.geglu": partial(_liger_gate, "geglu", *_GELU),
    "liger_kernel.ops.rope": _liger_rope,
}


class Adapters(importlib.abc.MetaPathFinder):
    """Adapts these modules when they are imported, so that none of them has to be installed."""

    def find_spec(self, name: str, path: list[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _ADAPTERS or (spec := PathFinder.find_spec(name, path)) is None or spec.loader is None:
            return None
        spec.loader.exec_module = partial(_ADAPTERS[name], load=spec.loader.exec_module)
        return spec
