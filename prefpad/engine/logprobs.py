"""The LM head on scored tokens alone, a few hundred at a time, so that the batch's logits never exist at once.

Where the head is frozen, as under LoRA, each token's gradient direction is taken while its logits are at hand. The
backward pass is then one scaling, and the logits are not computed a second time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PretrainedConfig

MATMUL_ELEMENTS = 1 << 24  # logits from one matrix product
_CACHED_ELEMENTS = 1 << 19  # logits worked on at once on a CPU, so that the passes over them stay in cache


class TokenScores(NamedTuple):
    """For each token, its log-probability and the statistics of its distribution that trainers log or weight by.

    The log-probability and the entropy have gradients. The statistics are None unless they were asked for.
    """

    log_probs: Tensor
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its head's output. Columns from `vocabulary` up are padding."""

    scale: float = 1.0
    softcap: float | None = None
    vocabulary: int | None = None

    @classmethod
    def of(cls, config: PretrainedConfig, vocabulary: int | None = None) -> "LogitMap":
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


# From hidden states, the head's weight and bias, the target ids, the map, and whether statistics are wanted.
Kernel = Callable[[Tensor, Tensor, Tensor | None, Tensor, LogitMap, bool], TokenScores]


def scores_from_logits(logits: Tensor, targets: Tensor) -> TokenScores:
    """The plain way, for models whose logits must come from their own forward pass."""
    logits = logits.float()
    log_probs = logits.log_softmax(-1)
    entropy = checkpoint(_entropy, log_probs, use_reentrant=False)  # few losses use it, so nothing is kept for it
    with torch.no_grad():
        statistics = (2 * log_probs).logsumexp(-1), logits.mean(-1), logits.argmax(-1) == targets
    return TokenScores(log_probs.gather(1, targets[:, None])[:, 0], entropy, *statistics)


def chunked_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, logit_map: LogitMap, statistics: bool = True
) -> TokenScores:
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    cast = [None if tensor is None else tensor.to(dtype) for tensor in (hidden, weight, bias)]
    with torch.autocast(kind, enabled=False):
        return TokenScores(*_ChunkedHead.apply(*cast, targets, logit_map, statistics, torch.is_grad_enabled()))


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        logit_map: LogitMap,
        statistics: bool,
        grad: bool,
    ) -> tuple[Tensor, ...]:
        save_directions = grad and ctx.needs_input_grad[0] and not any(ctx.needs_input_grad[1:3])
        dtypes = [torch.float32] * 4 + [torch.bool] if statistics else [torch.float32]
        scores = [hidden.new_empty(len(hidden), dtype=dtype) for dtype in dtypes]
        directions = torch.empty_like(hidden) if save_directions else None
        for rows in _slices(len(hidden), weight, MATMUL_ELEMENTS):
            raw = F.linear(hidden[rows], weight, bias)
            _score_logits(raw, targets[rows], logit_map, [column[rows] for column in scores], save_directions)
            if directions is not None:
                torch.mm(raw, weight, out=directions[rows])
        ctx.logit_map = logit_map
        ctx.save_for_backward(directions, hidden, weight, bias, targets)
        ctx.mark_non_differentiable(*scores[2:])
        ctx.set_materialize_grads(False)
        return tuple(scores)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        directions, hidden, weight, bias, targets = ctx.saved_tensors
        grad = hidden.new_zeros(len(hidden), dtype=torch.float32) if grad is None else grad
        d_entropy = others[0] if others else None
        if directions is not None and d_entropy is None:
            return (directions * grad[:, None]).to(directions.dtype), *[None] * 6
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in _slices(len(hidden), weight, MATMUL_ELEMENTS):
            raw = F.linear(hidden[rows], weight, bias)
            factor = grad[rows]
            if d_entropy is None:
                _score_logits(raw, targets[rows], ctx.logit_map, [], True)
            else:
                raw = _slopes_with_entropy(raw, targets[rows], ctx.logit_map, factor, d_entropy[rows])
                factor = torch.ones_like(factor)
            d_hidden[rows] = (raw @ weight) * factor[:, None]
            if d_weight is not None:
                d_weight += raw.T @ (hidden[rows] * factor[:, None]).to(raw.dtype)
            if d_bias is not None:
                d_bias += factor @ raw.float()
        return d_hidden, d_weight, d_bias, *[None] * 4


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.clamp(min=torch.finfo(log_probs.dtype).min)).sum(-1)


def _slopes_with_entropy(raw: Tensor, targets: Tensor, logit_map: LogitMap, grad: Tensor, d_entropy: Tensor) -> Tensor:
    with torch.enable_grad():
        logits = raw.requires_grad_()[:, : logit_map.vocabulary].float() * logit_map.scale
        capped = logit_map.softcap * (logits / logit_map.softcap).tanh() if logit_map.softcap else logits
        log_probs = capped.log_softmax(-1)
        outputs = [log_probs.gather(1, targets[:, None])[:, 0], _entropy(log_probs)]
        return torch.autograd.grad(outputs, raw, [grad, d_entropy])[0]


def _score_logits(raw: Tensor, targets: Tensor, logit_map: LogitMap, out: list[Tensor], slopes: bool) -> None:
    """Fill the columns of `TokenScores` that `out` has.

    With `slopes`, overwrite `raw` with the derivative of each log-probability by its row.
    """
    for rows in _slices(len(raw), raw.T, _CACHED_ELEMENTS if raw.device.type == "cpu" else MATMUL_ELEMENTS):
        logits = logit_map(raw[rows])
        target = targets[rows, None]
        chain = 1 - (logits / logit_map.softcap) ** 2 if slopes and logit_map.softcap else None
        top = logits.amax(-1, keepdim=True)
        shifted = logits.sub_(top)
        weights = shifted.exp()
        total = weights.sum(-1, keepdim=True)
        log_total = total.log()
        picked = shifted.gather(1, target)
        if out:
            out[0][rows] = (picked - log_total)[:, 0]
        if len(out) > 1:
            _, entropy, log_sum_sq_probs, mean_logits, is_top1 = out
            mean_logits[rows] = shifted.mean(-1) + top[:, 0]
            log_sum_sq_probs[rows] = 2 * (torch.linalg.vector_norm(weights, dim=-1).log() - log_total[:, 0])
            is_top1[rows] = _is_first_maximum(shifted, target[:, 0], picked[:, 0], total[:, 0])
            entropy[rows] = log_total[:, 0] - shifted.mul_(weights).sum(-1) / total[:, 0]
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
