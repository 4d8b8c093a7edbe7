"""Operators that a CPU lacks, or that take more arguments on CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simcuda.copies import HALF, foreach_copy, index_add
from tests.simcuda.state import native

OPERATORS: dict[str, Callable[..., Any]] = {}


def as_kernel(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` runs on host views as one launch, and only its results take device memory."""

    def launch(*args: Any, **kwargs: Any) -> Any:
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        require(len(devices) == 1, f"Expected all tensors to be on the same device, but {name} found {devices}")
        index = devices.pop().index
        if index is None:
            return function(*args, **kwargs)
        trip = native.Launch(name, index)
        args, kwargs = tree_map_only(Tensor, trip.to_host, (args, kwargs))
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.cuda.device(index):
            return tree_map_only(Tensor, trip.to_device, function(*args, **kwargs))

    return launch


def kernel(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS.update({name: as_kernel(name.partition(".")[0], function) for name in names})
        return function

    return register


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


@kernel("mm.dtype", "mm.dtype_out", "bmm.dtype", "bmm.dtype_out")
def _product(a: Tensor, b: Tensor, dtype: torch.dtype, *, out: Tensor | None = None) -> Tensor:
    require(a.dtype == b.dtype, "input dtypes must be the same")
    require(dtype == a.dtype or (dtype == torch.float32 and a.dtype in HALF), "out_dtype must be the input's or fp32")
    return torch.matmul(a.to(dtype), b.to(dtype), out=out)


@kernel("addmm.dtype", "addmm.dtype_out", "baddbmm.dtype", "baddbmm.dtype_out")
def _add_product(
    start: Tensor,
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    return torch.add(beta * start.to(dtype) if beta else torch.zeros(()), _product(a, b, dtype), alpha=alpha, out=out)


@kernel("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return (x.float() if half_to_float else x).softmax(dim)


@kernel("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return (x.float() if half_to_float else x).log_softmax(dim)


@kernel("_softmax_backward_data")
def _softmax_backward(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return torch._softmax_backward_data(grad, output, dim, grad.dtype).to(dtype)


@kernel("_log_softmax_backward_data")
def _log_softmax_backward(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return torch._log_softmax_backward_data(grad, output, dim, grad.dtype).to(dtype)


@kernel("histc")
def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    return x.double().histc(bins, low, high).to(x.dtype)


@kernel("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0.0 if train is False else p
    kept = torch.rand(x.shape, generator=native.host_generator(-1)) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


@kernel("index_add")
def _index_add(start: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return index_add(start.clone(), *args, **kwargs)


def _foreach_copy(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    """Tensors on several devices are copied one at a time, and so exactly."""
    if len({tensor.device for tensor in (*targets, *sources)}) == 1:
        as_kernel("_foreach_copy_", foreach_copy)(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


kernel("index_add_")(index_add)
OPERATORS["_foreach_copy_"] = _foreach_copy
OPERATORS["_efficientzerotensor"] = torch.zeros
OPERATORS["record_stream"] = lambda tensor, stream: None
OPERATORS["set_"] = lambda tensor: tensor.set_(tensor.new_empty(0))
