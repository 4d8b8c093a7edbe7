"""Spending spare memory on speed: how many tokens go into a pass, and what it does to fit."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import torch

from prefpad import ranks
from prefpad.core.tree import Size
from prefpad.encode.settings import require_int
from prefpad.engine.flash import backward_workspace
from prefpad.engine.memory.free import Machine
from prefpad.errors import PrefPadError
from prefpad.models.weights import local_part

Budget = int | Literal["auto"] | None
# Marks the layers that are always recomputed, and all that can be. Both are None for passes without gradients.
Recomputed = tuple[np.ndarray, np.ndarray] | tuple[None, None]

# The share of free memory that is planned with; the rest covers fragmentation.
_SHARE = 0.8
_CAUTIOUS_SHARE = 0.6
# A pass of the first size keeps the device busy, so it is worth recomputing to reach it. Past the second, a larger
# pass gains nothing.
_CPU_TOKENS = (1024, 2048)
_GPU_TOKENS = (4096, 32768)
_MARGIN = 1.065  # for the many small tensors: indices, scores and statistics


def parse_budget(value: int | str | None) -> Budget:
    """`max_batch_tokens` as None, "auto" or a number, which a command line gives as text."""
    if value == "auto":
        return "auto"
    value = int(value) if isinstance(value, str) and value.isdecimal() else value
    require_int("max_batch_tokens", value, 1)
    return None if value is None else int(value)


@dataclass(frozen=True)
class Limits:
    """What the user has asked for."""

    max_batch_tokens: Budget = None
    use_spare_memory: bool = True
    max_length: int | None = None
    multiple: int | None = None
    offload: bool = False  # TRL's `activation_offloading`


class Saving(NamedTuple):
    """What a pass does about memory. The default recomputes every checkpointed layer."""

    kept: int = 0  # the last layers, which keep their activations
    offloaded: int = 0  # the first layers, whose inputs wait on the host
    tiled: bool = False  # MLPs and norms run on a tile of tokens at a time


class TowerBytes(NamedTuple):
    """A vision tower's memory for each token of a pass's images."""

    kept: float = 0.0  # for the backward pass, if it is trained
    working: float = 0.0  # in one layer
    tokens: int = 0  # the most that one call of it takes


@dataclass(frozen=True)
class Footprint:
    """Each row of bytes holds a fixed number, and then the bytes for each term of a `Size`."""

    layers: np.ndarray  # a row for each layer, when it keeps its activations
    inputs: np.ndarray  # the same, when it is checkpointed and keeps only its input
    backward: np.ndarray  # what its backward pass needs on top of its activations
    tiled: np.ndarray  # its activations and its backward pass together, when its MLP and norms run in tiles
    flash: np.ndarray  # its heads, key heads and head size if FlashAttention serves it, and otherwise zeros
    outside: np.ndarray  # what the embedding, the final norm and the head keep, and the head's working memory
    logit_bytes: int  # for each token whose logits the head holds
    logit_tokens: int  # the most tokens whose logits it holds at once
    casts: int  # autocast's copies of trained weights, which last until the forward pass ends
    embedding: int  # a trained embedding's gradient, before it is added to the one so far
    tied: bool  # the head's part of that gradient then waits through the whole backward pass
    gathered: int  # whole copies of sharded weights
    tower: TowerBytes = field(default_factory=TowerBytes)
    multiprocessors: int = 0  # the GPU's, if its kernels must be deterministic

    def peak(self, size: Size, checkpointed: np.ndarray | None, offloaded: int = 0, tiled: bool = False) -> float:
        """The bytes of a pass. `checkpointed` marks the layers that are recomputed, or is None with no gradients."""
        terms = size.terms
        layers = self.layers @ terms
        in_head = self.outside @ terms + self.logit_bytes * min(size.scored, self.logit_tokens)
        in_layer = layers + self.backward @ terms
        if tiled:
            in_layer = np.minimum(in_layer, self.tiled @ terms)
        in_tower = self.tower.working * min(size.images, self.tower.tokens)
        if checkpointed is None:
            return _MARGIN * (max(in_layer.max(initial=0), in_head, in_tower) + self.casts) + self.gathered
        if self.flash.any():  # by then the MLP's activations are gone, as if it had run in tiles
            workspace = backward_workspace(self.flash, size, self.multiprocessors)
            in_layer = np.maximum(in_layer, np.where(workspace > 0, self.tiled @ terms + workspace, 0))
        held = np.where(checkpointed, self.inputs @ terms, layers)
        held[:offloaded] *= ~checkpointed[:offloaded]
        moving = (self.inputs @ terms).max() if offloaded else 0  # the input that is on its way
        in_layer += moving
        in_head += moving + held.sum() + self.casts * checkpointed.sum() / max(len(checkpointed), 1)
        in_layers = (held.cumsum() - held + in_layer).max(initial=0) + self.embedding * self.tied
        in_embedding = self.embedding * (1 + 2 * self.tied) + 2 * (self.inputs @ terms).max(initial=0)
        return (
            _MARGIN * (max(in_head, in_layers, in_embedding, in_tower) + self.tower.kept * size.images) + self.gathered
        )


@dataclass(frozen=True)
class Plan:
    """Batches share a pass up to `merge` tokens, and one over `split` is divided. A pass may take `room` bytes.

    With no `merge`, batches share a pass only up to the size of the largest among them. A pass that would take more
    than `limit` bytes with every layer recomputed offloads and tiles. To compute a long shared prefix once, a pass may
    grow past `split`, up to `largest`.
    """

    merge: int | None = None
    split: int | None = None
    room: float = 0.0
    limit: float = np.inf
    hit_oom: bool = False  # memory has run out once, so the estimates are not to be trusted
    largest: int | None = None

    def halved(self, tokens: int, room: float) -> "Plan":
        """The plan to try after a pass of `tokens` ran out of memory, with an estimate of `room` bytes."""
        most = min(max(tokens // 2, 1), self.split or tokens)
        return replace(
            self,
            merge=min(self.merge or most, most),
            split=most,
            room=min(self.room, room / 2),
            hit_oom=True,
            largest=None,
        )


def reserved_bytes(weights: Iterable[torch.nn.Parameter], has_state: bool) -> int:
    """What gradients are yet to take, and Adam's two moments in fp32 unless the optimizer `has_state` already."""
    trained = (weight for weight in weights if weight.requires_grad)
    return sum(local_part(p).numel() * (8 * (not has_state) + p.itemsize * (p.grad is None)) for p in trained)


def make_plan(
    footprint: Footprint, limits: Limits, machine: Machine, reserved: int = 0, recomputed: Recomputed = (None, None)
) -> Plan:
    """The same plan on every rank. `reserved` is the memory that gradients and the optimizer are yet to take."""
    asked = limits.max_batch_tokens
    free = machine.free
    if free is None:
        if asked == "auto":
            raise PrefPadError(f'`max_batch_tokens="auto"` cannot measure memory on {machine.kind}. Give a number.')
        return Plan(split=asked)
    share = _SHARE if machine.survives_shortage else _CAUTIOUS_SHARE
    room = share * (free - reserved)
    enough, most = _CPU_TOKENS if machine.kind == "cpu" else _GPU_TOKENS

    def fitting(checkpointed: np.ndarray | None) -> int:
        def peak(tokens: int) -> float:
            return footprint.peak(typical_size(tokens, limits.max_length), checkpointed)

        return max(bisect_right(range(1, 1 << 24), room, key=peak), 1)

    keeping, recomputing = map(fitting, recomputed)
    tokens = min(max(keeping, min(enough, recomputing)), most)
    room, recomputing, tokens = ranks.gather([room, recomputing, tokens]).min(axis=0).tolist()
    if not limits.use_spare_memory:
        return Plan(split=recomputing if asked == "auto" else asked, limit=room)
    # The estimate is cautious, so without being asked it divides no batch that is small for the device.
    split = tokens if asked == "auto" else min(max(tokens, enough), asked or most)
    largest = max(split, min(recomputing, asked if isinstance(asked, int) else recomputing))
    return Plan(min(tokens, split), split, room, room, largest=largest)


def typical_size(tokens: int, max_length: int | None) -> Size:
    """A pass of long sequences, half of each being a prompt that two of them share. Any token may be an image's."""
    return Size(tokens, 4 * tokens // 3, tokens * min(tokens, max_length or 1024), 2 * tokens // 3, tokens, segments=2)
