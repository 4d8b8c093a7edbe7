"""The LM head on scored tokens alone, a few hundred at a time, so that the batch's logits never exist at once.

Where the head is frozen, as under LoRA, each token's gradient direction is taken while its logits are at hand. The
backward pass is then one scaling, and the logits are not computed a second time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MATMUL_ELEMENTS = 1 << 24  # logits from one matrix product
_CACHED_ELEMENTS = 1 << 19  # logits worked on at once on a CPU, so that the passes over them stay in cache


class TokenScores(NamedTuple):
    """For each token, its log-probability and the statistics of its distribution that TRL logs or weights by."""

    log_probs: Tensor
    entropy: Tensor
    log_sum_sq_probs: Tensor
    mean_logits: Tensor
    is_top1: Tensor


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its head's output. Columns from `vocabulary` up are padding."""

    scale: float = 1.0
    softcap: float | None = None
    vocabulary: int | None = None

    @classmethod
    def of(cls, config: Any, vocabulary: int | None = None) -> "LogitMap":
        """The self-check compares the result with the model's own logits, so a family not listed here is caught."""
        named = (getattr(config, name, None) for name in ("logit_scale", "lm_head_multiplier", "output_multiplier"))
        scale = next((value for value in named if value is not None), None)
        if scale is None:
            scale = 1 / (getattr(config, "logits_scaling", None) or 1)
        return cls(scale, getattr(config, "final_logit_softcapping", None), vocabulary)

    def __call__(self, raw: Tensor) -> Tensor:
        logits = raw[:, : self.vocabulary].to(torch.float32, copy=True)
        if self.scale != 1:
            logits *= self.scale
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits


def scores_from_logits(logits: Tensor, targets: Tensor) -> TokenScores:
    """The plain way, for models whose logits must come from their own forward pass."""
    logits = logits.float()
    log_probs = logits.log_softmax(-1)
    with torch.no_grad():
        entropy = torch.special.entr(log_probs.exp()).sum(-1)
        statistics = entropy, (2 * log_probs).logsumexp(-1), logits.mean(-1), logits.argmax(-1) == targets
    return TokenScores(log_probs.gather(1, targets[:, None])[:, 0], *statistics)


def chunked_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, logit_map: LogitMap
) -> TokenScores:
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    cast = [None if tensor is None else tensor.to(dtype) for tensor in (hidden, weight, bias)]
    with torch.autocast(kind, enabled=False):
        return TokenScores(*_ChunkedHead.apply(*cast, targets, logit_map, torch.is_grad_enabled()))


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, logit_map: LogitMap, grad: bool
    ) -> tuple[Tensor, ...]:
        early = grad and ctx.needs_input_grad[0] and not any(ctx.needs_input_grad[1:3])
        scores = TokenScores(*(hidden.new_empty(len(hidden), dtype=d) for d in [torch.float32] * 4 + [torch.bool]))
        directions = torch.empty_like(hidden) if early else None
        for rows in _slices(len(hidden), weight, _MATMUL_ELEMENTS):
            raw = F.linear(hidden[rows], weight, bias)
            _score(raw, targets[rows], logit_map, TokenScores(*(column[rows] for column in scores)), early)
            if directions is not None:
                torch.mm(raw, weight, out=directions[rows])
        ctx.early, ctx.logit_map = early, logit_map
        ctx.save_for_backward(*((directions,) if early else (hidden, weight, bias, targets)))
        ctx.mark_non_differentiable(*scores[1:])
        return tuple(scores)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.early:
            (directions,) = ctx.saved_tensors
            return (directions * grad[:, None]).to(directions.dtype), None, None, None, None, None
        hidden, weight, bias, targets = ctx.saved_tensors
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in _slices(len(hidden), weight, _MATMUL_ELEMENTS):
            raw = F.linear(hidden[rows], weight, bias)
            _score(raw, targets[rows], ctx.logit_map, None, True)
            d_hidden[rows] = (raw @ weight) * grad[rows, None]
            if d_weight is not None:
                d_weight += raw.T @ (hidden[rows] * grad[rows, None]).to(raw.dtype)
            if d_bias is not None:
                d_bias += grad[rows] @ raw.float()
        return d_hidden, d_weight, d_bias, None, None, None


def _score(raw: Tensor, targets: Tensor, logit_map: LogitMap, out: TokenScores | None, slopes: bool) -> None:
    """Fill `out`. With `slopes`, overwrite `raw` with the derivative of each log-probability by its row."""
    for rows in _slices(len(raw), raw.T, _CACHED_ELEMENTS if raw.device.type == "cpu" else _MATMUL_ELEMENTS):
        logits, target = logit_map(raw[rows]), targets[rows, None]
        chain = 1 - (logits / logit_map.softcap) ** 2 if slopes and logit_map.softcap else None
        top = logits.amax(-1, keepdim=True)
        shifted = logits.sub_(top)
        weights = shifted.exp()
        total = weights.sum(-1, keepdim=True)
        log_total, picked = total.log(), shifted.gather(1, target)
        if out is not None:
            out.log_probs[rows] = (picked - log_total)[:, 0]
            out.mean_logits[rows] = shifted.mean(-1) + top[:, 0]
            out.log_sum_sq_probs[rows] = 2 * (torch.linalg.vector_norm(weights, dim=-1).log() - log_total[:, 0])
            out.is_top1[rows] = _is_first_maximum(shifted, target[:, 0], picked[:, 0], total[:, 0])
            out.entropy[rows] = log_total[:, 0] - shifted.mul_(weights).sum(-1) / total[:, 0]
        if slopes:
            slope = weights.mul_(-logit_map.scale / total)
            slope.scatter_(1, target, -logit_map.scale * (picked - log_total).expm1())
            raw[rows, : slope.shape[1]] = slope if chain is None else slope.mul_(chain)
            raw[rows, slope.shape[1] :] = 0


def _is_first_maximum(shifted: Tensor, targets: Tensor, picked: Tensor, total: Tensor) -> Tensor:
    if shifted.device.type != "cpu":
        return shifted.argmax(-1) == targets
    # argmax is slow on a CPU. It only settles ties, and a row with two maxima sums to at least 2.
    top = picked == 0
    for row in (top & (total >= 2)).nonzero()[:, 0].tolist():
        top[row] = not targets[row] or bool(shifted[row, : targets[row]].amax() < 0)
    return top


def _slices(rows: int, columns: Tensor, elements: int) -> Iterator[slice]:
    step = max(elements // len(columns), 1)
    return (slice(start, start + step) for start in range(0, rows, step))
