"""A checksum of a weight, computed on its own device in one pass over its memory."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from prefpad.models.packed_shards import INTEGER_OF_SIZE

_STRIPES = 256  # each has a factor of its own, so that parts in the wrong order show too


class Checksum(NamedTuple):
    """It covers a `span` of the flat weight, cast to `dtype`. Integer sums wrap around alike on every device.

    >>> loaded = Checksum.of(torch.tensor([1.0, 2.0, 3.001]), torch.bfloat16)
    >>> loaded.matches(torch.tensor([1.0, 2.0, 3.0]).bfloat16()), loaded.matches(torch.tensor([2.0, 1.0, 3.0]))
    (True, False)
    """

    value: int
    dtype: torch.dtype
    span: slice = slice(None)

    @classmethod
    def of(cls, weight: Tensor, compute_dtype: torch.dtype | None = None) -> "Checksum":
        """Under mixed precision, a rank gathers its floating-point weights in the `compute_dtype`."""
        is_numbers = weight.is_floating_point() and getattr(weight, "quant_state", None) is None
        dtype = compute_dtype if compute_dtype is not None and is_numbers else weight.dtype
        return cls(_sum(weight.data, dtype), dtype)

    def matches(self, weight: Tensor) -> bool:
        return _sum(weight.data.reshape(-1)[self.span], self.dtype) == self.value


def _sum(values: Tensor, dtype: torch.dtype) -> int:
    if values.is_meta or not values.numel():
        return 0
    words = values.reshape(-1).to(dtype).view(INTEGER_OF_SIZE[dtype.itemsize])
    stripes = len(words) if len(words) < _STRIPES else math.gcd(len(words), _STRIPES)
    sums = words.view(stripes, -1).sum(dim=1, dtype=words.dtype).long()
    return int((sums * torch.arange(1, 2 * stripes, 2, device=sums.device)).sum())
