"""Whether the weights that a rank gathers are those that were loaded, on whatever hardware the run has.

The self-check cannot tell, because both of its sides use the gathered weights.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from prefpad import ranks
from prefpad.models.pieces import Checksum, piece_of
from prefpad.models.weights import gathered, reshard

Place = tuple[nn.Module, str]  # sharding replaces a weight and may rename it, but keeps its module


class Loaded(NamedTuple):
    name: str
    checksum: Checksum


class GatherCheck:
    """Made before a model is sharded, and asked for its `fault` afterwards. Every rank does both."""

    def __init__(self, model: nn.Module, compute_dtype: torch.dtype | None, *, from_first_rank: bool) -> None:
        """With `from_first_rank`, the others hold placeholders until sharding sends them that rank's weights."""
        self._loaded: dict[Place, Loaded] = {}
        self._partitioned: set[Place] = set()
        whole: dict[Place, Loaded] = {}
        for name, weight in model.named_parameters():
            path, _, own_name = name.rpartition(".")
            place = model.get_submodule(path), own_name
            if (piece := piece_of(weight)) is not None:
                self._loaded[place] = Loaded(name, piece.checksum)
            elif hasattr(weight, "ds_tensor"):
                self._loaded[place] = Loaded(name, _of_partition(weight, compute_dtype))
                self._partitioned.add(place)
            elif not isinstance(weight, DTensor):
                whole[place] = Loaded(name, Checksum.of(weight, compute_dtype))
        everyones = ranks.gather([loaded.checksum.value for loaded in whole.values()])
        for (place, loaded), values in zip(whole.items(), everyones.T.tolist(), strict=True):
            # A new head that each rank drew with a seed of its own has no one value to compare with.
            if from_first_rank or len(set(values)) == 1:
                self._loaded[place] = Loaded(loaded.name, loaded.checksum._replace(value=values[0]))

    def fault(self, model: nn.Module) -> str | None:
        """Gathers each weight once. `model` is the outermost wrapper, and the result is this rank's own."""
        waiting = dict(self._loaded)
        wrong: list[str] = []
        assembled: dict[str, int] = {}
        for place, weight in _gathered_weights(model):
            if (loaded := waiting.pop(place, None)) is None:
                continue
            if not loaded.checksum.matches(weight):
                wrong.append(loaded.name)
            if place in self._partitioned:
                assembled[loaded.name] = Checksum.of(weight).value
        # Each rank has vouched for its own partition alone, so all must also have assembled the same weight.
        everyones = ranks.gather(list(assembled.values()))
        wrong += [name for name, values in zip(assembled, everyones.T.tolist(), strict=True) if len(set(values)) > 1]
        if not wrong:
            return None
        return (
            f"Rank {dist.get_rank()} gathers other weights than were loaded: {len(set(wrong))} of {len(self._loaded)} "
            f"differ, such as {wrong[0]}. Check that every node reads the same model files. If so, sharding damages "
            "them on this hardware or with these versions of PyTorch and its libraries, so train with DDP."
        )


def _of_partition(weight: Tensor, compute_dtype: torch.dtype | None) -> Checksum:
    """ZeRO-3 divides a weight as it is loaded. The last ranks' partitions end in padding."""
    partition, group, size = (getattr(weight, name) for name in ("ds_tensor", "ds_process_group", "ds_numel"))
    start = dist.get_rank(group) * partition.ds_numel
    own = partition[: max(size - start, 0)]  # empty if it lies on a disk
    return Checksum.of(own, compute_dtype)._replace(span=slice(start, start + len(own)))


def _gathered_weights(model: nn.Module) -> Iterator[tuple[Place, Tensor]]:
    """Each weight whole, as a pass would see it. One layer's are in memory at a time."""
    reshard(model)
    for module in list(model.modules()):
        if isinstance(module, FSDPModule):
            module.unshard()
            yield from _whole_weights(module)
            module.reshard()
        elif isinstance(module, FullyShardedDataParallel):
            with FullyShardedDataParallel.summon_full_params(module, recurse=False, writeback=False):
                yield from _whole_weights(module)
        elif divided := {name: p for name, p in module.named_parameters(recurse=False) if hasattr(p, "ds_tensor")}:
            with gathered(divided.values()):
                yield from (((module, name), weight) for name, weight in divided.items())


def _whole_weights(module: nn.Module) -> Iterator[tuple[Place, Tensor]]:
    """Those of one of FSDP's units, without the units inside it."""
    for name, weight in module.named_parameters(recurse=False):
        if not isinstance(weight, DTensor):
            yield (module, name), weight
    for child in module.children():
        if not isinstance(child, FSDPModule | FullyShardedDataParallel):
            yield from _whole_weights(child)
