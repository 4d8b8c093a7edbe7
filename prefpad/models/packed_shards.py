"""FSDP2 gathers 4-bit weights as bytes.

FSDP shards only floating-point weights, so bitsandbytes stores the packed codes in a float type. On CUDA, the copy
that starts a gather passes each half-precision word through fp32, which rewrites every word that looks like a NaN.
So the shards take FSDP's hooks for gathering a weight in another form.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PackedShard(Tensor):
    """One rank's rows of a packed weight. The class stays when FSDP pads, pins or moves them."""

    def fsdp_pre_all_gather(
        self, mesh: DeviceMesh, size: torch.Size, stride: tuple[int, ...], module: nn.Module, policy: object
    ) -> tuple[tuple[Tensor], torch.dtype]:
        shard = self.as_subclass(Tensor)
        if size[0] % mesh.size() == 0:
            return (shard.view(torch.uint8),), self.dtype
        # FSDP wants uneven shards padded to one shape, which must be the weight's own. Beside a layer's other weights,
        # it then copies and sends these integers as bytes.
        missing = math.ceil(size[0] / mesh.size()) - len(shard)
        return (F.pad(shard.view(INTEGER_OF_SIZE[self.itemsize]), (0, 0, 0, missing)),), self.dtype

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, ...], stored: torch.dtype, compute: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        """After the first gather, `out` is that view, of memory which FSDP has filled again."""
        return (outputs[0].view(stored), ()) if out is None else None


def is_packed(module: nn.Module, name: str) -> bool:
    return name == "weight" and getattr(module, "quant_state", None) is not None


def gather_packed_as_bytes(model: nn.Module) -> None:
    """For a model that FSDP2 has sharded and not yet run. Moving it or loading weights gives it new shards."""
    layers = [module for module in model.modules() if is_packed(module, "weight")]

    def mark(*call: object) -> None:
        for weight in (layer.weight for layer in layers):
            if isinstance(weight, DTensor) and not isinstance(weight._local_tensor, PackedShard):
                weight._local_tensor = weight._local_tensor.as_subclass(PackedShard)

    if layers:
        mark()
        model.register_forward_pre_hook(mark, prepend=True)
