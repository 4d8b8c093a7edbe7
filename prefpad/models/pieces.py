"""Loading a model that fits no single rank: of each layer's matrices, every rank keeps one piece.

transformers reads and quantizes one weight at a time. As each arrives, this rank's piece is copied out and the rest is
freed. The parameter stays as a placeholder with no memory, so that an adapter can be put on the model, until
`fill_after` has FSDP shard the model and hands it the pieces. The embedding and the head stay whole until then.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from prefpad import compat

T = TypeVar("T")

_PIECE = "prefpad_piece"
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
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


@dataclass(frozen=True)
class Piece:
    """This rank's bytes of a weight. `device` is where the ranks can exchange them."""

    own: Tensor
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    checksum: Checksum  # of the whole weight, as it was read

    def gather(self) -> Tensor:
        joined = torch.empty(dist.get_world_size(), len(self.own), dtype=torch.uint8, device=self.device)
        dist.all_gather(list(joined), self.own.to(self.device))
        return joined.view(-1)[: self.shape.numel() * self.dtype.itemsize].view(self.dtype).view(self.shape)


def piece_of(weight: Tensor) -> Piece | None:
    return getattr(weight, _PIECE, None)


def is_in_pieces(model: nn.Module) -> bool:
    return any(piece_of(weight) is not None for weight in model.parameters())


@contextmanager
def in_pieces(device: torch.device, compute_dtype: torch.dtype | None, *, offload: bool) -> Iterator[None]:
    """For a block in which every rank loads the same model. The pieces lie on `device`, or with `offload` the host."""
    parents: dict[nn.Module, tuple[nn.Module, str]] = {}

    def on_module(parent: nn.Module, name: str, child: nn.Module) -> None:
        parents[child] = parent, name

    def on_weight(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        divisible = weight.ndim > 1 and weight.is_floating_point() and not isinstance(weight, DTensor)
        if not divisible or not compat.was_read_from_checkpoint(weight) or piece_of(weight) is not None:
            return
        in_layer = False
        while module in parents:
            module, own_name = parents[module]
            name = f"{own_name}.{name}"
            in_layer = in_layer or isinstance(module, nn.ModuleList)
        tied = getattr(module, "all_tied_weights_keys", {})
        if in_layer and name not in (*tied, *tied.values()):
            home = torch.device("cpu") if offload else device
            _keep_piece(weight, device, home, Checksum.of(weight, compute_dtype))

    with ExitStack() as stack:
        stack.enter_context(register_module_module_registration_hook(on_module))
        stack.enter_context(register_module_parameter_registration_hook(on_weight))
        stack.enter_context(compat.one_weight_at_a_time())
        yield
    parents.clear()


def make_whole(model: nn.Module) -> None:
    """For a model that will not be sharded after all. Every rank calls this."""
    for weight in model.parameters():
        if (piece := vars(weight).pop(_PIECE, None)) is not None:
            del weight.__deepcopy__
            weight.data = piece.gather().to(weight.device, weight.dtype)


def fill_after(shard: Callable[[], T], model: nn.Module, *, offload: bool) -> T:
    """Let `shard` apply FSDP2 to empty weights, and then give it their values, one at a time."""
    waiting = []
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if (piece := piece_of(weight)) is not None:
                empty = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
                setattr(module, name, nn.Parameter(empty, weight.requires_grad))
                waiting.append((module, name, piece))
                del vars(weight)[_PIECE], weight.__deepcopy__
    sharded = shard()
    while waiting:
        module, name, piece = waiting.pop()
        slot = getattr(module, name)
        values = piece.gather().to(slot.dtype)
        if isinstance(slot, DTensor):
            values = distribute_tensor(values, slot.device_mesh, slot.placements, src_data_rank=None)
            values = values.to("cpu" if offload else values.device, copy=True)  # a view would keep the whole
        setattr(module, name, nn.Parameter(values, slot.requires_grad))
    return sharded


def _keep_piece(weight: nn.Parameter, device: torch.device, home: torch.device, checksum: Checksum) -> None:
    raw = weight.data.reshape(-1).view(torch.uint8)
    size = math.ceil(len(raw) / dist.get_world_size())
    mine = raw[dist.get_rank() * size :][:size]
    own = torch.zeros(size, dtype=torch.uint8, device=home)
    own[: len(mine)] = mine
    _make_placeholder(weight, Piece(own, weight.shape, weight.dtype, device, checksum))


def _make_placeholder(weight: nn.Parameter, piece: Piece) -> nn.Parameter:
    """A placeholder holds NaN, so that nothing can compute with it unnoticed."""
    weight.data = torch.full((), torch.nan, dtype=weight.dtype, device=weight.device).expand(weight.shape)
    vars(weight).update({_PIECE: piece, "__deepcopy__": partial(_copy, weight)})
    return weight


def _copy(weight: nn.Parameter, memo: dict[int, object]) -> nn.Parameter:
    """A copy of a model in pieces, such as its reference, is in pieces too."""
    twin = copy.copy(weight) if type(weight) is not nn.Parameter else nn.Parameter(weight.data, weight.requires_grad)
    return _make_placeholder(twin, vars(weight)[_PIECE])
