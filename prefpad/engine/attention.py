"""Attention over a packed tree: each segment attends to its ancestors and, causally, to itself.

Every back end starts from one gather that lays each segment's keys side by side. `varlen` is then a single CUDA call.
The portable ones loop over the segments, with SDPA or with plain matrix products. None builds a mask over the row.

Many turns would gather their history many times. Past a budget of keys, the segments are worked through in parts, and
the backward pass gathers each part again.
"""

import copy
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from prefpad.collate.pad import round_up
from prefpad.core.tree import Tree, attention_parts
from prefpad.engine.flash import WIDEST_HEAD, Segments, Varlen
from prefpad.engine.passes import gather_rows, upload

_BLOCK = 512  # queries in one masked call, which bounds the mask and lets a window skip old keys
_CPU_BLOCK = 128  # the same for matrix products on a CPU, whose scores should stay in cache
_PRODUCT_KEYS = 2048  # products keep their weights for the backward pass, so longer paths go to SDPA


class Form(NamedTuple):
    """What decides the kernel for one layer's attention."""

    heads: int
    key_heads: int
    head_dim: int
    value_dim: int
    windowed: bool
    sinks: bool
    capped: bool

    @classmethod
    def of(
        cls, query: Tensor, value: Tensor, sinks: Tensor | None, window: int | None, softcap: float | None
    ) -> "Form":
        sizes = query.shape[1], value.shape[1], query.shape[2], value.shape[2]
        return cls(*sizes, window is not None, sinks is not None, softcap is not None)

    @property
    def suits_varlen(self) -> bool:
        return not self.capped and self.value_dim <= self.head_dim <= WIDEST_HEAD


class Kernels(NamedTuple):
    """The faster back ends that passed the self-check. The `barred` forms may not use `varlen`. The default is SDPA."""

    varlen: Varlen | None = None
    products: bool = False
    barred: frozenset[Form] = frozenset()

    def takes_varlen(self, form: Form) -> bool:
        return self.varlen is not None and form.suits_varlen and form not in self.barred

    def name_for(self, form: Form) -> str:
        if self.takes_varlen(form):
            return str(self)
        return str(Kernels(products=self.products or form.capped or form.sinks))

    def __str__(self) -> str:
        return "variable-length attention" if self.varlen else "matrix products" if self.products else "SDPA"


class BothWays(NamedTuple):
    """Runs of tokens that also attend to their own later tokens, as those of an image do in Gemma."""

    paths: list[Tensor]  # for each run, the slots of its ancestors and then its own
    lengths: list[int]
    only_sliding: bool  # whether layers with no window stay causal


class TreeAttention:
    """One batch's attention. It takes `[tokens, heads, head_dim]` tensors, and serves every layer and pass."""

    def __init__(self, tree: Tree, device: torch.device, kernels: Kernels, sent: list[Tensor] | None = None) -> None:
        """`sent` holds the tree's `arrays`, if they are on the device already."""
        self.kernels = kernels
        self.query_lengths = tree.lengths
        self.key_lengths = [len(context) for context in tree.contexts]
        self.key_slots, *self._starts = sent or upload(device, *self.arrays(tree))
        self.both_ways: BothWays | None = None
        self._runs = attention_parts(self.key_lengths, len(tree.input_ids))
        self._masks: dict[Hashable, Tensor] = {}

    @staticmethod
    def arrays(tree: Tree) -> list[np.ndarray]:
        """The slots of every segment's keys, and where each segment's queries and keys start."""
        both = (tree.lengths, [len(context) for context in tree.contexts])
        return [np.concatenate(tree.contexts), *(np.cumsum([0, *lengths], dtype=np.int32) for lengths in both)]

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None = None,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """A query sees `window` tokens along its path, itself included. `sinks` holds one logit for each head."""
        kind = query.device.type
        runs = self.both_ways
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        causal = self._in_parts if len(self._runs) > 1 else self._causal
        output = causal(query, key, value, sinks, scale, window, softcap, dropout)
        if runs is None or (runs.only_sliding and window is None):
            return output
        paths = [path.to(query.device) for path in runs.paths]
        own = [path[-length:] for path, length in zip(paths, runs.lengths, strict=True)]
        found = [
            _unmasked(query[slots], key[path], value[path], scale, window, dropout)
            for slots, path in zip(own, paths, strict=True)
        ]
        return output.index_copy(0, torch.cat(own), torch.cat(found).to(output.dtype))

    def _in_parts(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scale: float,
        window: int | None,
        softcap: float | None,
        dropout: float,
    ) -> Tensor:
        """No part keeps its keys, weights or masks for the backward pass."""

        def attend(segments: range, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
            return self._part(segments)._causal(query, key, value, sinks, scale, window, softcap, dropout)

        if key.requires_grad or value.requires_grad:  # so that the parts' gradients are summed in fp32
            key, value = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in (key, value))
        queries = query.split([sum(self.query_lengths[part.start : part.stop]) for part in self._runs])
        outputs = [
            checkpoint(attend, part, own, key, value, sinks, use_reentrant=False, preserve_rng_state=bool(dropout))
            for part, own in zip(self._runs, queries, strict=True)
        ]
        return torch.cat(outputs)

    def _part(self, segments: range) -> "TreeAttention":
        """The attention of these segments' queries alone, over the keys of the whole row."""
        part = copy.copy(self)
        part.query_lengths = self.query_lengths[segments.start : segments.stop]
        part.key_lengths = self.key_lengths[segments.start : segments.stop]
        part.key_slots = self.key_slots.narrow(0, sum(self.key_lengths[: segments.start]), sum(part.key_lengths))
        part._starts = [starts[segments.start : segments.stop + 1] - starts[segments.start] for starts in self._starts]
        part._masks = {}
        return part

    def _causal(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scale: float,
        window: int | None,
        softcap: float | None,
        dropout: float,
    ) -> Tensor:
        form = Form.of(query, value, sinks, window, softcap)
        kernels = self.kernels
        longest = max(self.key_lengths)
        key, value = (gather_rows(tensor, self.key_slots).to(query.dtype) for tensor in (key, value))
        window = None if window is None or window >= longest else window
        if kernels.varlen is not None and kernels.takes_varlen(form) and not dropout:
            starts_q, starts_k = (starts.to(query.device) for starts in self._starts)
            segments = Segments(starts_q, starts_k, max(self.query_lengths), longest)
            return kernels.varlen(query, key, value, sinks, segments, scale, window)
        if form.capped or form.sinks or (kernels.products and longest <= _PRODUCT_KEYS):
            return self._by_products(query, key, value, sinks, scale, window, softcap, dropout)
        return self._by_sdpa(query, key, value, scale, window, dropout)

    def _by_sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, drop: float
    ) -> Tensor:
        if query.device.type != "cpu":  # CUDA's fused kernels take grouped heads or a mask, but not both
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        options: dict[str, Any] = {"dropout_p": drop, "scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
        outputs = []
        for q, k, v in self._segments([tensor.transpose(0, 1)[None] for tensor in (query, key, value)], axis=2):
            ancestors = k.shape[2] - q.shape[2]
            if ancestors <= q.shape[2] and window is None:
                # SDPA's own causal flag skips half of the work, but only on a square. Blank queries make it one.
                square = F.pad(q, (0, 0, ancestors, 0)) if ancestors else q
                outputs.append(
                    F.scaled_dot_product_attention(square, k, v, is_causal=True, **options)[:, :, ancestors:]
                )
                continue
            for block, keys, mask in self._blocks(q, k, 2, _BLOCK, window):
                mask = self._aligned(mask, window)
                outputs.append(F.scaled_dot_product_attention(block, k[:, :, keys], v[:, :, keys], mask, **options))
        return torch.cat([output[0].transpose(0, 1) for output in outputs])

    def _aligned(self, corner: Tensor, window: int | None) -> Tensor:
        """A GPU's kernels fault on a mask that starts in the middle of its storage. The layers share one copy."""
        if corner.device.type == "cpu":
            return corner
        key = (corner.shape, window, corner.dtype, corner.device)
        if key not in self._masks:
            rows, columns = corner.shape
            self._masks[key] = corner.new_empty(rows, round_up(columns, 16))[:, :columns].copy_(corner)
        return self._masks[key]

    def _by_products(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scale: float,
        window: int | None,
        cap: float | None,
        drop: float,
    ) -> Tensor:
        """What transformers calls eager attention. The query heads of a group are folded into one matrix's rows."""
        size = _CPU_BLOCK if query.device.type == "cpu" else _BLOCK
        outputs = []
        heads_first = (query.unflatten(1, (key.shape[1], -1)), key, value)
        for q, k, v in self._segments([tensor.transpose(0, 1).contiguous() for tensor in heads_first], axis=1):
            for block, keys, mask in self._blocks(q, k, 1, size, window, repeat=q.shape[2]):
                rows = block.flatten(1, 2)
                columns = k[:, keys].transpose(1, 2)
                if cap is None and sinks is None and rows.dtype != torch.float32:
                    # A product is rounded after its bias is added. With the row's largest score taken off by that bias,
                    # the scores that matter are small, and round about as finely as in SDPA.
                    largest = torch.baddbmm(mask, rows.detach(), columns.detach(), alpha=scale).amax(-1, keepdim=True)
                    mask = mask - largest
                if cap is None:
                    scores = torch.baddbmm(mask, rows, columns, alpha=scale)
                else:
                    scores = cap * torch.tanh(rows @ columns * (scale / cap)) + mask
                if sinks is not None:  # one more key, whose value is zero
                    column = sinks.view(len(k), -1).repeat(1, block.shape[1])[..., None]
                    scores = torch.cat([scores, column], dim=-1)
                weights = scores.softmax(-1)
                weights = F.dropout((weights if sinks is None else weights[..., :-1]).to(v.dtype), drop)
                outputs.append(torch.bmm(weights, v[:, keys]))
        return torch.cat(outputs, dim=1).unflatten(1, (len(query), -1)).transpose(0, 1).flatten(1, 2)

    def _segments(self, qkv: list[Tensor], axis: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        keys, values = (tensor.split(self.key_lengths, axis) for tensor in qkv[1:])
        return zip(qkv[0].split(self.query_lengths, axis), keys, values, strict=True)

    def _blocks(
        self, q: Tensor, k: Tensor, axis: int, size: int, window: int | None, repeat: int = 1
    ) -> Iterator[tuple[Tensor, slice, Tensor]]:
        """A segment's queries, `size` at a time, each with the keys that they can see and their mask."""
        end = k.shape[axis] - q.shape[axis]
        mask = self._mask(size, window, repeat, q)
        for block in q.split(size, axis):
            start = 0 if window is None else max(end - window + 1, 0)
            end += block.shape[axis]
            yield block, slice(start, end), mask[-block.shape[axis] * repeat :, start - end :]

    def _mask(self, size: int, window: int | None, repeat: int, like: Tensor) -> Tensor:
        """One additive mask, causal from the lower right. Any lower-right corner of it is the mask of that size."""
        key = (size, window, repeat, like.dtype, like.device)
        if key not in self._masks:
            rows = min(max(self.query_lengths), size)
            columns = max(self.key_lengths)
            if window is not None:
                columns = min(columns, window + rows - 1)
            seen = torch.ones(rows, columns, dtype=torch.bool, device=like.device).tril(columns - rows)
            if window is not None:
                seen = seen.triu(columns - rows - window + 1)
            mask = torch.zeros_like(seen, dtype=like.dtype).masked_fill(~seen, float("-inf"))
            self._masks[key] = mask.repeat_interleave(repeat, dim=0)
        return self._masks[key]


def _unmasked(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, drop: float) -> Tensor:
    """The queries stand at the keys' end. Each sees every key, but for those that lie a whole `window` behind it."""
    seen = None
    if window is not None and window < len(key):
        seen = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device)
        seen = seen.triu(len(key) - len(query) - window + 1)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, seen, drop, scale=scale)[0].transpose(0, 1)


def products_are_faster(device: torch.device, dtype: torch.dtype) -> bool:
    """With AVX512-BF16 but no AMX, bf16 matrix products run at full speed, and SDPA's own kernel at half of it."""
    if device.type != "cpu" or dtype != torch.bfloat16:
        return False
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16")) and not capabilities.get("amx_bf16")
