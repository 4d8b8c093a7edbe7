"""Attention over a packed tree: each segment attends to its ancestors and, causally, to itself.

Both back ends start from one gather that lays each segment's keys side by side. `varlen` is then a single CUDA call.
`portable` calls SDPA for each segment and runs on any device. Neither builds a mask over the whole row.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefpad.collate.tree import Tree

_BLOCK = 512  # queries in one masked call, which bounds the mask and lets a window skip old keys


class TreeAttention:
    """One batch's attention. It takes `[tokens, heads, head_dim]` tensors, and serves every layer and pass."""

    def __init__(self, tree: Tree, device: torch.device, varlen: Callable[..., Any] | None = None) -> None:
        self.varlen = varlen
        self.device = device
        self.query_lengths = tree.lengths
        self.key_lengths = [len(context) for context in tree.contexts]
        self.key_slots = torch.from_numpy(np.concatenate(tree.contexts)).to(device)
        self._masks: dict[tuple[Any, ...], Tensor] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """`window` counts the tokens that a query sees along its path, itself included."""
        kind = query.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
        slots = self.key_slots.to(key.device)  # layers of one model can sit on several devices
        query, key, value = (
            query.to(dtype),
            key.to(dtype).index_select(0, slots),
            value.to(dtype).index_select(0, slots),
        )
        if window is not None and window >= max(self.key_lengths):
            window = None
        if self.varlen is not None and softcap is None and not dropout:
            starts_q, starts_k = (starts.to(query.device) for starts in self._starts)
            return self.varlen(
                *(query.contiguous(), key, value, starts_q, starts_k, max(self.query_lengths), max(self.key_lengths)),
                scale=scale,
                window_size=(-1 if window is None else window - 1, 0),
                enable_gqa=query.shape[1] != key.shape[1],
            )
        segments = zip(
            query.split(self.query_lengths), key.split(self.key_lengths), value.split(self.key_lengths), strict=True
        )
        return torch.cat(
            [out for q, k, v in segments for out in self._segment(q, k, v, scale, window, softcap, dropout)]
        )

    @cached_property
    def _starts(self) -> list[Tensor]:
        both = (self.query_lengths, self.key_lengths)
        return [torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=self.device) for lengths in both]

    def _segment(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, cap: float | None, drop: float
    ) -> list[Tensor]:
        ancestors = len(k) - len(q)
        if ancestors <= len(q) and window is None and cap is None:
            # SDPA's own causal flag skips half of the work, but only on a square. Blank queries make it one.
            square = F.pad(q, (0, 0, 0, 0, ancestors, 0)) if ancestors else q
            return [_attend(square, k, v, None, scale, None, drop)[ancestors:]]
        outputs, end = [], ancestors
        for block in q.split(_BLOCK):
            start = 0 if window is None else max(end - window + 1, 0)
            end += len(block)
            mask = self._mask(window, q)[-len(block) :, start - end :]
            outputs.append(_attend(block, k[start:end], v[start:end], mask, scale, cap, drop))
        return outputs

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """One additive mask, causal from the lower right. Any lower-right corner of it is the mask of that size."""
        key = (window, like.dtype, like.device)
        if key not in self._masks:
            rows, columns = min(max(self.query_lengths), _BLOCK), max(self.key_lengths)
            if window is not None:
                columns = min(columns, window + rows - 1)
            seen = torch.ones(rows, columns, dtype=torch.bool, device=like.device).tril(columns - rows)
            if window is not None:
                seen = seen.triu(columns - rows - window + 1)
            self._masks[key] = torch.zeros_like(seen, dtype=like.dtype).masked_fill(~seen, float("-inf"))
        return self._masks[key]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, softcap: float | None, dropout: float
) -> Tensor:
    groups = q.shape[1] // k.shape[1]
    # CUDA's fused kernels take grouped heads or a mask, but not both.
    if groups > 1 and (softcap is not None or q.device.type != "cpu"):
        k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    if softcap is None:
        out = F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    else:
        scores = q @ k.transpose(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
        weights = (softcap * torch.tanh(scores / softcap) + mask).softmax(-1, dtype=torch.float32)
        out = F.dropout(weights.to(v.dtype), dropout) @ v
    return out[0].transpose(0, 1)


def find_varlen(device: torch.device, dtype: torch.dtype) -> Callable[..., Any] | None:
    """PyTorch's variable-length flash attention, where the device and dtype have it. The self-check has the last word."""
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16):
        return None
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return None
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn
