"""Where a pass's images stand among its slots, and what the language model is told of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig

from prefpad.collate.images import BatchImage
from prefpad.core.groups import Sample
from prefpad.engine.attention import BothWays
from prefpad.engine.passes import upload
from prefpad.engine.tower import Features, Tower, both_ways


@dataclass(frozen=True)
class PlacedImages:
    """`images` are in the order of their slots. In a tree, an image stands once for all rows that share it."""

    rows: Sequence[Sample]
    slots: Sequence[np.ndarray]  # of each row's tokens
    images: list[BatchImage]
    packed: bool

    @classmethod
    def of(cls, rows: Sequence[Sample], slots: Sequence[np.ndarray], *, packed: bool) -> "PlacedImages | None":
        by_slot: dict[int, BatchImage] = {}
        for row, path in zip(rows, slots, strict=True):
            if row.images is not None:
                (own,) = row.images.rows
                ends = path[row.ids < 0][np.cumsum([image.tokens for image in own]) - 1]
                by_slot.update(zip(ends.tolist(), own, strict=True))
        return cls(rows, slots, [by_slot[slot] for slot in sorted(by_slot)], packed) if by_slot else None

    def runs(self, config: PretrainedConfig, device: torch.device) -> BothWays | None:
        """The unbroken runs of image tokens, if the model attends both ways inside them."""
        if (layers := both_ways(config)) is None:
            return None
        found: dict[int, tuple[np.ndarray, int]] = {}
        for row, path in zip(self.rows, self.slots, strict=True):
            for start, end in np.flatnonzero(np.diff(row.ids < 0, prepend=False, append=False)).reshape(-1, 2).tolist():
                found[path[start]] = path[:end], end - start
        paths, lengths = zip(*found.values(), strict=True)
        return BothWays(upload(device, *paths), list(lengths), only_sliding=layers == "sliding")

    def inputs(self, tower: Tower, features: Sequence[Features], input_ids: Tensor) -> dict[str, object]:
        """The backbone's further inputs, given the `features` of the `images`."""
        inputs: dict[str, object] = {"mm_encoder_outputs": tower.as_inputs(features)}
        if not self.packed:
            inputs |= dict.fromkeys(tower.encoder.type_keys, (input_ids == tower.encoder.token_id).long())
        grids = {
            image.key: each.grid for image, each in zip(self.images, features, strict=True) if each.grid is not None
        }
        if grids:
            positions = np.zeros((3, input_ids.numel()), dtype=np.int64)
            for row, path in zip(self.rows, self.slots, strict=True):
                own = row.images.rows[0] if row.images else ()
                positions[:, path] = tower.positions(row, [grids[image.key] for image in own])
            (inputs["position_ids"],) = upload(input_ids.device, positions.reshape(3, *input_ids.shape))
        return inputs
