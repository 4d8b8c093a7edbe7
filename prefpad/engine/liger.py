"""Liger's kernels for RoPE and the gated activation: one launch each way, where the plain layers take up to twenty.

Liger is imported at a kernel's first call, so that the check also finds out whether it is there.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prefpad import compat

Operation = Callable[..., Any]  # from tensors to a tensor or a tuple of them
_GATED = "prefpad_gated"


def is_gated(storage: torch.UntypedStorage) -> bool:
    """Whether it went into or came out of a gated kernel, whose backward pass needs room for only one gradient."""
    return hasattr(storage, _GATED)


def rope(width: int, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates the first `width` channels of each head."""
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    with torch.cuda.device(q.device):
        q, k = LigerStridedRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), cos[0], sin[0], width, 1)
    return q.transpose(1, 2), k.transpose(1, 2)


def gated(name: str, gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops.geglu import geglu_backward, geglu_forward
    from liger_kernel.ops.swiglu import swiglu_backward, swiglu_forward

    kernels = {"SwiGLU": (swiglu_forward, swiglu_backward), "GeGLU": (geglu_forward, geglu_backward)}
    with torch.cuda.device(gate.device):
        return Gated.apply(*kernels[name], gate.contiguous(), up.contiguous())


class Gated(torch.autograd.Function):
    """Liger's own function would give wrong gradients in a second backward pass over a retained graph."""

    @staticmethod
    def forward(ctx: Any, forward: Operation, backward: Operation, gate: Tensor, up: Tensor) -> Tensor:
        ctx.kernel = backward
        ctx.save_for_backward(gate, up)
        output = forward(gate, up)[2].detach()  # autograd would forbid changing a view in place
        for tensor in (gate, up, output):
            setattr(tensor.untyped_storage(), _GATED, True)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = (tensor.clone() if compat.retains_graph() else tensor for tensor in ctx.saved_tensors)
        return None, None, *ctx.kernel(gate, up, grad.contiguous())
