"""Copying the tree's tokens to each sequence that shares them."""

from typing import Any

import torch
from torch import Tensor


def gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, where the gradients of a row's copies are summed in fp32.

    CUDA sums them with atomic adds, which round a half-precision sum after each term. The error would grow with the
    number of replies that share a prefix.
    """
    index = index.to(rows.device)  # layers of one model can sit on several devices
    if rows.itemsize >= 4 or not rows.requires_grad:
        return rows.index_select(0, index)
    return _GatherRows.apply(rows, index)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.shape = rows.shape
        ctx.save_for_backward(index)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, index, grad.float()).to(grad.dtype), None
