"""A model's vision tower, run apart from its language model: once for each distinct image, and outside the tree.

transformers takes ready features as `mm_encoder_outputs`. The tower here includes the projector that follows it.
"""

import inspect
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from prefpad import ranks
from prefpad.collate.images import BatchImage, BatchImages, ImageInputs, joined
from prefpad.core.groups import Sample
from prefpad.encode.backend import text_ids
from prefpad.encode.images import ImageEncoder
from prefpad.engine import structure
from prefpad.engine.memory.free import free_host_memory
from prefpad.engine.passes import RandomState
from prefpad.errors import PrefPadError
from prefpad.models.weights import reshard, weights_stamp
from prefpad.notices import say

# What a family does with an image is spread over its `forward`, so each one here is tested against that.
FAMILIES = frozenset(
    {"qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "llava", "idefics3"}
    | {"smolvlm", "mistral3"}
)
CALL_VALUES = 6_000_000  # the pixel values in one call of the tower, unless a single image has more
_MOST_KEPT = 16 << 30  # bytes of host memory
_MOST_RECENT = 1 << 29
_GRID = "image_grid_thw"


class Features(NamedTuple):
    """`states` is `[layers, tokens, hidden]`: the input embeddings, and then what Qwen3-VL adds to its first layers."""

    states: Tensor
    grid: Tensor | None  # on the host, for models whose positions follow the image's rows and columns


class FeatureCache:
    """Features in host memory. An epoch meets each image once, so the first are kept, and none takes their place.

    Those that come later stay for a short while, so that the policy still finds what the reference has computed.
    """

    def __init__(self, room: int | None = None) -> None:
        share = free_host_memory() // (8 * max(torch.cuda.device_count(), 1))
        self.room = min(share, _MOST_KEPT) if room is None else room
        self.clear()

    def clear(self) -> None:
        self._kept: dict[Hashable, Features] = {}
        self._recent: OrderedDict[Hashable, Features] = OrderedDict()
        self._kept_bytes = self._recent_bytes = 0

    def get(self, key: Hashable) -> Features | None:
        return self._kept.get(key) or self._recent.get(key)

    def put(self, key: Hashable, features: Features) -> None:
        features = features._replace(states=features.states.to("cpu", copy=True))
        if not self._recent and self._kept_bytes + features.states.nbytes <= self.room:
            self._kept[key] = features
            self._kept_bytes = self._kept_bytes + features.states.nbytes
            return
        if not self._recent:
            full = f"The features of {len(self._kept):,} images fill their {self.room / 2**30:.1f} GiB of host memory"
            say(f"{full}, so the vision tower runs on the other images in each epoch.")
        self._recent[key] = features
        self._recent_bytes = self._recent_bytes + features.states.nbytes
        while self._recent_bytes > _MOST_RECENT and len(self._recent) > 1:
            self._recent_bytes -= self._recent.popitem(last=False)[1].states.nbytes


def obstacle_to_tower(model: PreTrainedModel) -> str | None:
    """Why only the model's own forward pass can take its images, or None."""
    if (family := model.config.model_type) not in FAMILIES:
        return f"prefpad cannot pack the images of a {family} model"
    if "mm_encoder_outputs" not in inspect.signature(type(structure.backbone(model)).forward).parameters:
        return f"in this release of transformers, a {type(model).__name__} takes no ready image features"
    return None


def both_ways(config: PretrainedConfig) -> str | None:
    """The layers in which an image's tokens also attend to its later ones: "all", "sliding" or None."""
    if config.model_type == "gemma3":
        return "all"
    return "sliding" if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision" else None


class Tower:
    def __init__(self, model: PreTrainedModel, encoder: ImageEncoder, cache: FeatureCache, sharded: bool) -> None:
        """Towers with equal weights share what is in their `cache`. Each rank calls a `sharded` one equally often."""
        self.backbone: Any = structure.backbone(model)
        self.config = model.config
        self.encoder = encoder
        self.cache = cache
        self.sharded = sharded
        text = model.get_input_embeddings()
        named = self.backbone.named_children()
        self._names = [name for name, part in named if text not in part.modules() and "audio" not in name]
        self._stamp: Hashable = None  # None while features must not be reused

    @property
    def parts(self) -> nn.Module:
        """They are looked up anew, because FSDP and PEFT put wrappers in their place."""
        return nn.ModuleList(getattr(self.backbone, name) for name in self._names)

    @property
    def trained(self) -> bool:
        """An adapter counts while it is turned off too, as it is for the reference."""
        parts = self.parts
        adapted = any(hasattr(part, "base_layer") or hasattr(part, "original_module") for part in parts.modules())
        return adapted or any(weight.requires_grad for weight in parts.parameters())

    def refresh(self, model: nn.Module) -> None:
        """Note the weights, so that no features outlive them. All ranks call this, outside any pass of `model`."""
        before = self._stamp
        self._stamp = None
        if not self.trained:
            reshard(model)
            own = xxhash.xxh3_64_intdigest(repr(weights_stamp(self.parts)).encode()) >> 1
            self._stamp = tuple(ranks.gather(own).tolist())
        if before not in (None, self._stamp):
            self.cache.clear()

    def features(self, images: Sequence[BatchImage], device: torch.device) -> tuple[list[Features], Tensor | None]:
        """Each image's features, and a zero that the scores must include if the tower's gradient depends on that."""
        trained = self.trained
        self._stamp = None if trained else self._stamp
        distinct = {image.key: image for image in images}
        found = {key: known for key in distinct if (known := self.cache.get((self._stamp, key)))}
        groups = list(_groups([image for key, image in distinct.items() if key not in found]))
        calls = int(ranks.gather(len(groups)).max()) if self.sharded else len(groups)
        zero = None
        with nullcontext() if trained else torch.no_grad():
            for group in groups:
                generators = RandomState.of(device)
                found |= zip((image.key for image in group), self._run(group, device), strict=True)
                for image in group if self._stamp is not None and generators == RandomState.of(device) else ():
                    self.cache.put((self._stamp, image.key), found[image.key])
            for _ in range(calls - len(groups)):
                term = 0 * self._run([self.probes[0][1]], device)[0].states.float().sum()
                zero = term if zero is None else zero + term
        sent = {key: known._replace(states=known.states.to(device)) for key, known in found.items()}
        return [sent[image.key] for image in images], zero

    def as_inputs(self, features: Sequence[Features]) -> dict[str, SimpleNamespace]:
        """`mm_encoder_outputs`, for images in the order in which their tokens stand in the batch."""
        first, *deeper = torch.cat([each.states for each in features], dim=1)
        pooled = first[None] if self.config.model_type == "gemma3" else [first]
        return {"image": SimpleNamespace(pooler_output=pooled, deepstack_features=[[each] for each in deeper])}

    def positions(self, row: Sample, grids: Sequence[Tensor]) -> np.ndarray:
        """`[3, tokens]`: the row's positions in time, height and width, by the model's own rule."""
        if not grids:
            return np.tile(np.arange(len(row.ids)), (3, 1))
        ids, types = (torch.from_numpy(a)[None] for a in (row.model_ids, (row.ids < 0).astype(np.int64)))
        found = self.backbone.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=torch.cat(list(grids)))
        return found[0][:, 0].numpy()

    def batch_of(self, rows: Sequence[Sequence[BatchImage]]) -> BatchImages:
        return BatchImages(rows, self.encoder.token_id, self.encoder.type_keys)

    @cached_property
    def probes(self) -> list[tuple[np.ndarray, BatchImage]]:
        """Two small images of noise, each with its ids. A processor that would cut them into tiles is told not to."""
        from PIL import Image

        encoder = self.encoder
        found = []
        whole = (
            {"do_image_splitting": False} if hasattr(encoder.processor.image_processor, "do_image_splitting") else {}
        )
        for seed in range(2):
            noise = Image.fromarray(np.random.default_rng(seed).integers(256, size=(64, 96, 3), dtype=np.uint8))
            text, tokens = encoder.text(noise.size, **whole)
            image = BatchImage(xxhash.xxh3_128_hexdigest(noise.tobytes()), tokens, encoder.tensors([[noise]], **whole))
            found.append((text_ids(encoder.tokenizer, [text])[0], image))
        return found

    def _run(self, images: Sequence[BatchImage], device: torch.device) -> list[Features]:
        output = self.backbone.get_image_features(**joined([i.inputs for i in images], device), return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        states = torch.stack([torch.cat([part.flatten(0, -2) for part in layer]).to(device) for layer in layers])
        if states.shape[1] != (tokens := sum(image.tokens for image in images)):
            raise PrefPadError(
                f"The processor gives some images {tokens} tokens, and the vision tower makes {states.shape[1]} of "
                "them. Use the model's own processor, and do not change its settings once the data is encoded."
            )
        parts = states.split([image.tokens for image in images], dim=1)
        return [Features(part, image.inputs.get(_GRID)) for part, image in zip(parts, images, strict=True)]


def pixel_values(inputs: ImageInputs) -> int:
    return inputs["pixel_values"].numel()


def _groups(images: Sequence[BatchImage]) -> Iterator[list[BatchImage]]:
    """Images of like size share a call, as far as they fit one when each is padded to the largest."""
    group: list[BatchImage] = []
    for image in sorted(images, key=lambda image: pixel_values(image.inputs)):
        if group and (len(group) + 1) * pixel_values(image.inputs) > CALL_VALUES:
            yield group
            group = []
        group.append(image)
    if group:
        yield group
