"""FlashAttention, memory-efficient attention and cuDNN's: exact arithmetic, behind the real kernels' rules."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from tests.simcuda.copies import HALF
from tests.simcuda.operators import OPERATORS, as_kernel, kernel, require
from tests.simcuda.state import MULTIPROCESSORS, native, state

QUERY_BLOCK = 128  # attention holds the scores of this many queries at a time


@dataclass
class Attention:
    """Exact attention on `[batch, heads, tokens, width]`, in fp32, for a block of queries at a time.

    Query `i` sees the keys from `i + offset - left` to `i + offset + right`, where None is no bound.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    dropout: float
    seed: int
    bias: Tensor | None = None
    offset: int = 0
    left: int | None = None
    right: int | None = None

    def __post_init__(self) -> None:
        self.factor = self.query.shape[-1] ** -0.5 if self.scale is None else self.scale
        self.group = self.query.shape[1] // self.key.shape[1]
        self.q = self.query.float() * self.factor
        self.k, self.v = (x.float().repeat_interleave(self.group, dim=1) for x in (self.key, self.value))

    def _blocks(self) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
        """Each block's queries, the keys that they may see, their scores, and dropout's factors."""
        random, queries, keys = torch.Generator().manual_seed(self.seed), self.q.shape[2], self.k.shape[2]
        for start in range(0, queries, QUERY_BLOCK):
            places = torch.arange(start, min(start + QUERY_BLOCK, queries))[:, None] + self.offset
            low = 0 if self.left is None else max(int(places[0]) - self.left, 0)
            high = keys if self.right is None else min(int(places[-1]) + self.right + 1, keys)
            if low >= high:
                continue
            rows, columns, seen = slice(start, start + QUERY_BLOCK), slice(low, high), torch.arange(low, high)
            scores = self.q[:, :, rows] @ self.k[:, :, columns].mT
            if self.bias is not None:
                scores += self.bias[:, :, rows, columns]
            if self.left is not None:
                scores.masked_fill_(seen < places - self.left, -torch.inf)
            if self.right is not None:
                scores[..., -QUERY_BLOCK:].masked_fill_(seen[-QUERY_BLOCK:] > places + self.right, -torch.inf)
            kept = torch.rand(scores.shape, generator=random) >= self.dropout if self.dropout else None
            yield rows, columns, scores, None if kept is None else kept / (1 - self.dropout)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp. A query that sees no key gets zero and infinity."""
        output, lse = torch.zeros(*self.q.shape[:3], self.v.shape[3]), torch.full(self.q.shape[:3], torch.inf)
        for rows, columns, scores, kept in self._blocks():
            top = scores.amax(-1, keepdim=True).nan_to_num_(nan=torch.nan, neginf=0)
            weights = scores.sub_(top).exp_()
            total = weights.sum(-1, keepdim=True)
            total.masked_fill_(total == 0, torch.inf)
            output[:, :, rows] = (weights if kept is None else weights * kept) @ self.v[:, :, columns] / total
            lse[:, :, rows] = (top + total.log())[..., 0]
        return output.to(self.query.dtype), lse

    def backward(self, grad: Tensor, output: Tensor, lse: Tensor, d_bias: Tensor | None = None) -> list[Tensor]:
        """Like the real kernels, it trusts the given `output` and `lse`. It fills `d_bias`."""
        grad, (dq, dk, dv) = grad.float(), map(torch.zeros_like, (self.q, self.k, self.v))
        along = (grad * output).sum(-1, keepdim=True)
        for rows, columns, scores, kept in self._blocks():
            weights = scores.sub_(lse[..., : self.q.shape[2]][:, :, rows, None]).exp_()
            dv[:, :, columns] += (weights if kept is None else weights * kept).mT @ grad[:, :, rows]
            d_weights = grad[:, :, rows] @ self.v[:, :, columns].mT
            d_scores = (d_weights if kept is None else d_weights * kept).sub_(along[:, :, rows]).mul_(weights)
            dq[:, :, rows] = d_scores @ self.k[:, :, columns] * self.factor
            dk[:, :, columns] += d_scores.mT @ self.q[:, :, rows]
            if d_bias is not None:
                d_bias[:, :, rows, columns] = d_scores
        dk, dv = (x.unflatten(1, (-1, self.group)).sum(2) for x in (dk, dv))
        return [x.to(self.query.dtype) for x in (dq, dk, dv)]


def _seed(dropout: float) -> Tensor:
    return torch.randint(1 << 62, (2,), generator=native.host_generator(-1)) if dropout else torch.zeros(2).long()


def _tokens_first(x: Tensor) -> Tensor:
    """The same values, laid out as the fused kernels write them."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _flash_parts(
    qkv: tuple[Tensor, Tensor, Tensor],
    starts: tuple[Tensor | None, Tensor | None],
    most: tuple[int, int],
    dropout: float,
    causal: bool,
    seed: Tensor,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: object,
) -> Iterator[tuple[slice, slice, Attention]]:
    """Check FlashAttention's arguments, which have their tokens before their heads, and yield each segment."""
    query, key, value = qkv
    require(all(other is None for other in others.values()), f"simcuda does not simulate {sorted(others)}")
    require(state.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    require(query.dtype in HALF, "FlashAttention only support fp16 and bf16 data type")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(all(x.stride(-1) == 1 for x in qkv), "Input tensor must have contiguous last dimension")
    require(query.shape[-1] <= 256, "FlashAttention only supports head dimension at most 256")
    require(query.shape[-1] % 8 == 0, "head_size must be a multiple of 8")
    require(key.shape == value.shape and key.shape[-1] == query.shape[-1], "key and value have the wrong shape")
    require(query.shape[-2] % key.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    _require_aligned(*qkv)
    spans: list[list[slice]] = []
    for bounds, longest, x in zip(starts, most, qkv, strict=False):
        if bounds is None:
            spans.append([slice(0, x.shape[1])])
            continue
        require(bounds.dtype == torch.int32 and bounds.is_contiguous(), "cu_seqlens must be contiguous int32")
        require(bounds.diff().max() <= longest and bounds[-1] <= len(x), "a segment is longer than was declared")
        spans.append([slice(*ends) for ends in pairwise(bounds.tolist())])
    left, right = (None if size is None or size < 0 else size for size in (window_size_left, window_size_right))
    for number, (rows, columns) in enumerate(zip(*spans, strict=True)):
        q, k, v = _segment(query, rows), _segment(key, columns), _segment(value, columns)
        band = (k.shape[2] - q.shape[2], left, 0 if causal else right)
        yield rows, columns, Attention(q, k, v, scale, dropout, int(seed[0]) + number, None, *band)


def _segment(x: Tensor, tokens: slice) -> Tensor:
    return (x if x.dim() == 4 else x[None])[:, tokens].transpose(1, 2)


def _require_aligned(*tensors: Tensor) -> None:
    for x in tensors:
        steps = [stride for stride, size in zip(x.stride()[:-1], x.shape, strict=False) if size > 1]
        require(all(n * x.itemsize % 16 == 0 for n in (x.storage_offset(), *steps)), "CUDA error: misaligned address")


@kernel("_flash_attention_forward")
def _flash(
    query: Tensor, key: Tensor, value: Tensor, starts_q: Tensor | None, starts_k: Tensor | None, most_q: int,
    most_k: int, dropout: float, causal: bool, debug_mask: bool, **options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    output, seed = query.new_zeros(query.shape), _seed(dropout)
    lse = torch.zeros(query.shape[:-1]).mT.contiguous()
    parts = _flash_parts((query, key, value), (starts_q, starts_k), (most_q, most_k), dropout, causal, seed, **options)
    for rows, _, attention in parts:
        _segment(output, rows)[:], lse[..., rows] = attention.forward()
    return output, lse, seed, torch.zeros((), dtype=torch.int64), query.new_empty(0)


def _flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, starts_q: Tensor | None,
    starts_k: Tensor | None, most_q: int, most_k: int, dropout: float, causal: bool, seed: Tensor, unused: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    require(grad.dtype == output.dtype == query.dtype, "query, out and dout must have the same dtype")
    require(lse.dtype == torch.float32 and lse.is_contiguous(), "softmax_lse must be contiguous fp32")
    gradients = tuple(x.new_zeros(x.shape) for x in (query, key, value))
    parts = _flash_parts((query, key, value), (starts_q, starts_k), (most_q, most_k), dropout, causal, seed, **options)
    for rows, columns, attention in parts:
        sums = (lse if lse.dim() == 3 else lse[None])[..., rows]
        found = attention.backward(_segment(grad, rows), _segment(output, rows), sums)
        for whole, tokens, part in zip(gradients, (rows, columns, columns), found, strict=True):
            _segment(whole, tokens)[:] = part
    return gradients


def _flash_workspace(query: Tensor, key: Tensor, starts_q: Tensor | None) -> list[Tensor]:
    """What the backward kernel allocates beside its results. The tensors have their tokens before their heads."""
    heads, width = query.shape[-2:]
    segments = len(query) if starts_q is None else len(starts_q) - 1
    rows = segments * math.ceil(query.shape[1] / 128) * 128 if starts_q is None else len(query) + 128 * segments
    step = 32 if width <= 128 else 64
    splits = math.ceil(MULTIPROCESSORS / (segments * heads)) if torch.are_deterministic_algorithms_enabled() else 1
    row_sums = query.new_empty(rows, heads, dtype=torch.float32)
    dq = query.new_empty(splits, rows, heads, math.ceil(width / step) * step, dtype=torch.float32)
    dk_and_dv = [] if key.shape[-2] == heads else [key.new_empty(*key.shape[:-2], heads, width) for _ in range(2)]
    return [row_sums, dq, *dk_and_dv]


def _flash_backward_on_device(grad: Tensor, query: Tensor, key: Tensor, *args: Any, **options: Any) -> Any:
    _held = _flash_workspace(query, key, starts_q=args[3])
    return as_kernel("_flash_attention_backward", _flash_backward)(grad, query, key, *args, **options)


@kernel("_scaled_dot_product_flash_attention")
def _sdpa_flash(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0, causal: bool = False, debug_mask: bool = False,
    *, scale: float | None = None,
) -> tuple[Tensor | int | None, ...]:  # fmt: skip
    qkv, most = (x.transpose(1, 2) for x in (query, key, value)), (query.shape[2], key.shape[2])
    output, lse, *rest = _flash(*qkv, None, None, *most, dropout, causal, debug_mask, scale=scale)
    return output.transpose(1, 2), lse, None, None, *most, *rest


def _sdpa_flash_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    gradients = _flash_backward_on_device(*(x.transpose(1, 2) for x in args[:5]), *args[5:], scale=scale)
    return tuple(x.transpose(1, 2) for x in gradients)


@kernel("_scaled_dot_product_efficient_attention")
def _sdpa_efficient(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, with_lse: bool, dropout: float = 0,
    causal: bool = False, *, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    require(bias is None or bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
    _require_aligned(query, key, value, *([] if bias is None else [bias]))
    seed = _seed(dropout)[0].clone()
    output, lse = Attention(query, key, value, scale, dropout, int(seed), bias, right=0 if causal else None).forward()
    return _tokens_first(output), lse, seed, seed.clone()


@kernel("_scaled_dot_product_efficient_attention_backward")
def _sdpa_efficient_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, output: Tensor, lse: Tensor,
    seed: Tensor, unused: Tensor, dropout: float, wanted: list[bool], causal: bool = False,
    *, scale: float | None = None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    d_bias = bias.new_zeros(bias.shape) if bias is not None and wanted[3] else None
    attention = Attention(query, key, value, scale, dropout, int(seed), bias, right=0 if causal else None)
    return *map(_tokens_first, attention.backward(grad, output, lse, d_bias)), d_bias


@kernel("_scaled_dot_product_cudnn_attention")
def _sdpa_cudnn(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, with_lse: bool, dropout: float = 0,
    causal: bool = False, debug_mask: bool = False, *, scale: float | None = None,
) -> tuple[Tensor | int | None, ...]:  # fmt: skip
    seed = _seed(dropout)[0].clone()
    output, lse = _cudnn_attention(query, key, value, bias, dropout, causal, seed, scale).forward()
    return _tokens_first(output), lse, None, None, query.shape[2], key.shape[2], seed, seed.clone(), None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def _sdpa_cudnn_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, seed: Tensor, unused: Tensor,
    bias: Tensor | None, starts_q: None, starts_k: None, most_q: int, most_k: int, dropout: float, causal: bool,
    *, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """With a mask, the unused half of a last tile of keys scores 0. That overflows where all real scores are low."""
    dq, dk, dv = _cudnn_attention(query, key, value, bias, dropout, causal, seed, scale).backward(grad, output, lse)
    if bias is not None and key.shape[2] % 128 == 64:
        dq.masked_fill_(lse.neg().exp().isinf()[..., None], torch.nan)
    return tuple(map(_tokens_first, (dq, dk, dv)))


def _cudnn_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, causal: bool, seed: Tensor,
    scale: float | None,
) -> Attention:  # fmt: skip
    bias = None if bias is None else bias.expand(*query.shape[:3], key.shape[2])
    return Attention(query, key, value, scale, dropout, int(seed), bias, right=0 if causal else None)


def _choose_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, dropout: float = 0, causal: bool = False,
    *, scale: float | None = None, enable_gqa: bool = False,
) -> int:  # fmt: skip
    """SDPA's choice among its kernels. An H100 and a B200 try cuDNN's first, which also takes a mask."""
    qkv, allowed = (query, key, value), torch.backends.cuda
    if all(x.dim() == 4 and x.numel() and x.stride(-1) == 1 and len(x) == len(query) for x in qkv):
        widths, same_heads = {x.shape[3] for x in qkv}, query.shape[1] == key.shape[1] == value.shape[1]
        cudnn = state.capability[0] in (9, 10) and query.dtype in HALF and all(n <= 128 and n % 8 == 0 for n in widths)
        cudnn = cudnn and (same_heads or enable_gqa) and key.shape[2] > 1 and (mask is None or not mask.requires_grad)
        if cudnn and allowed.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled():
            return SDPBackend.CUDNN_ATTENTION.value
        flash = state.capability >= (8, 0) and query.dtype in HALF and len(widths) == 1 and max(widths) <= 256
        flash = flash and mask is None and (same_heads or enable_gqa) and (not causal or query.shape[2] == key.shape[2])
        if flash and allowed.flash_sdp_enabled():
            return SDPBackend.FLASH_ATTENTION.value
        dtypes = (torch.float32, *HALF) if state.capability >= (8, 0) else (torch.float32, torch.float16)
        efficient = query.dtype in dtypes and same_heads and all(n * query.itemsize % 16 == 0 for n in widths)
        if efficient and (mask is None or mask.stride(-1) == 1) and allowed.mem_efficient_sdp_enabled():
            return SDPBackend.EFFICIENT_ATTENTION.value
    require(allowed.math_sdp_enabled(), "No available kernel. Aborting execution.")
    return SDPBackend.MATH.value


OPERATORS["_fused_sdp_choice"] = _choose_attention
OPERATORS["_flash_attention_backward"] = _flash_backward_on_device
OPERATORS["_scaled_dot_product_flash_attention_backward"] = _sdpa_flash_backward
