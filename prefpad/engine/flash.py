"""PyTorch's variable-length FlashAttention kernel, with attention sinks.

The kernel is called directly, for two reasons. `varlen_attn` may pick another kernel by the batch's shape, so that
the one that was checked would not be the one that runs. And the log-sum-exp that it returns has no gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from prefpad.core.tree import Size

WIDEST_HEAD = 256
_QUERY_TILE = 128


class Segments(NamedTuple):
    """Where each segment's queries and keys start, and the most that one has of each."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


# From queries, keys, values, sinks, the segments, the scale and the window.
Varlen = Callable[[Tensor, Tensor, Tensor, Tensor | None, Segments, float, int | None], Tensor]


def find_varlen(device: torch.device, dtype: torch.dtype) -> Varlen | None:
    """The kernel, where the device and dtype have it. The self-check decides which layers use it."""
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16):
        return None
    return None if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0) else flash


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    segments: Segments,
    scale: float,
    window: int | None,
) -> Tensor:
    """Causal from the lower right in each segment. Values that are narrower than the keys are padded with zeros."""
    if (width := value.shape[-1]) < key.shape[-1]:
        return flash(query, key, F.pad(value, (0, key.shape[-1] - width)), sinks, segments, scale, window)[..., :width]
    return _Flash.apply(query.contiguous(), key, value, sinks, segments, scale, window)


def backward_workspace(layers: np.ndarray, size: Size, multiprocessors: int) -> np.ndarray:
    """The bytes that the backward kernel takes beside its results. `layers` has each one's heads, key heads and size.

    It sums the queries' gradients in fp32, with a spare tile for each segment. To be deterministic, it keeps a copy of
    those sums for each of the `multiprocessors` that work on one head. Each head also gets gradients of its own for the
    keys and values that a group shares.

    >>> backward_workspace(np.array([[32, 8, 128], [0, 0, 0]]), Size(8192, 8192, 0, 0), 0) // 2**20
    array([259,   0])
    """
    heads, key_heads, head_size = layers.T
    step = np.where(head_size <= 128, 32, 64)
    rounded = np.ceil(head_size / step) * step
    copies = np.ceil(multiprocessors / np.maximum(size.segments * heads, 1)).clip(min=1)
    for_queries = (size.tokens + _QUERY_TILE * size.segments) * heads * (copies * rounded + 1) * 4
    for_keys = 2 * size.keys * heads * head_size * 2 * (heads != key_heads)
    return (for_queries + for_keys).astype(np.int64)


class _Flash(torch.autograd.Function):
    """A sink is one more term in the softmax's denominator.

    The kernel's backward pass rebuilds the weights as `exp(score - lse)`. So it is exact as it stands when it is given
    the output and the log-sum-exp that include the sink.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        segments: Segments,
        scale: float,
        window: int | None,
    ) -> Tensor:
        left = -1 if window is None else window - 1
        ctx.arguments = (*segments, 0.0, window is None)
        ctx.options = {"scale": scale, "window_size_left": left, "window_size_right": 0}
        output, lse, *ctx.random_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *ctx.arguments, return_debug_mask=False, **ctx.options
        )
        if sinks is not None:
            without = lse
            lse = torch.logaddexp(without, sinks.float()[:, None])  # [heads, tokens]
            output.mul_((without - lse).exp_().T[..., None])
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks = ctx.saved_tensors
        gradients = torch.ops.aten._flash_attention_backward(
            grad.contiguous(), query, key, value, output, lse, *ctx.arguments, *ctx.random_state, **ctx.options
        )
        d_sinks = None
        if ctx.needs_input_grad[3]:
            along = (grad.float() * output).sum(-1).T
            d_sinks = -((sinks.float()[:, None] - lse).exp() * along).sum(-1).to(sinks.dtype)
        return *gradients, d_sinks, None, None, None
