"""How CUDA copies and adds half-precision numbers. Importing this installs no device, so CPU ranks can use it too."""

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
_CANONICAL_NAN = 0x7FFF


def foreach_copy(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    """The fused copy passes each number through fp32, so every half-precision NaN comes out as the same word."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
        if target.dtype in HALF:
            target.view(torch.int16).masked_fill_(target.isnan(), _CANONICAL_NAN)


def index_add(target: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """In place. Atomic adds work in the target's own dtype, so a half-precision sum is rounded after each term."""
    if target.dtype not in HALF or not index.numel():
        return target.index_add_(dim, index, source, alpha=alpha)
    places, order = index.sort(stable=True)
    turns = torch.arange(len(places)) - torch.searchsorted(places, places)
    for turn in range(int(turns.max()) + 1):
        terms = order[turns == turn]
        target.index_add_(dim, index[terms], source.index_select(dim, terms), alpha=alpha)
    return target
