"""The images of a batch: as a model's own inputs, or for the engine, which takes each distinct image once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import get_worker_info

from prefpad.collate.pad import batch_rows
from prefpad.data.records import DataKind
from prefpad.encode.images import ImageEncoder
from prefpad.encode.tokens import PromptImage, TokenExample

IMAGES = "prompt_images"  # the key of a batch's `BatchImages`
ImageInputs = Mapping[str, Tensor]  # the pixels of one image or more, and what else the tower needs of them


@dataclass(eq=False)
class BatchImage:
    """An image that is decoded when its `inputs` are first read. If its features are cached, that never happens."""

    key: str
    tokens: int
    _inputs: ImageInputs | Callable[[], ImageInputs]

    @property
    def inputs(self) -> ImageInputs:
        if callable(self._inputs):
            self._inputs = self._inputs()
        return self._inputs


class BatchImages:
    """The images of each of a batch's rows. This is no dataclass or tuple, because FSDP and DDP take those apart."""

    def __init__(self, rows: Sequence[Sequence[BatchImage]], token_id: int, type_keys: Sequence[str]) -> None:
        self.rows = rows
        self.token_id = token_id
        self.type_keys = type_keys

    @classmethod
    def of(cls, examples: Sequence[TokenExample], encoder: ImageEncoder) -> "BatchImages":
        """A loader's worker decodes them at once, as it has the time."""

        @cache
        def shown(image: PromptImage) -> BatchImage:
            load = partial(_tensors, encoder, [[image]])
            key = f"{image.file.key} {encoder.revision}"  # features are cached by it, and the pixels follow both
            return BatchImage(key, image.tokens, load() if get_worker_info() else load)

        return cls(
            [list(map(shown, row)) for row in _by_row(examples, encoder.token_id)], encoder.token_id, encoder.type_keys
        )

    def of_sample(self, row: int, ids: np.ndarray) -> "BatchImages":
        """One row, with the images that a sample of it sees. An early turn does not see those of a later one."""
        images = self.rows[row]
        return BatchImages([images[: _seen(images, ids, self.token_id)]], self.token_id, self.type_keys)

    def of_row(self, row: int) -> "BatchImages":
        return BatchImages([self.rows[row]], self.token_id, self.type_keys)

    def model_inputs(self, input_ids: Tensor) -> dict[str, Tensor]:
        """The same images as the model's own `forward` takes them."""
        found = joined([image.inputs for row in self.rows for image in row], input_ids.device)
        return found | dict.fromkeys(self.type_keys, (input_ids == self.token_id).long())


def processor_inputs(
    examples: Sequence[TokenExample], encoder: ImageEncoder, batch: Mapping[str, np.ndarray]
) -> dict[str, Tensor]:
    """What the processor itself would add to a `batch` of these examples."""
    types = {
        name.replace("input_ids", key): torch.from_numpy(ids == encoder.token_id).long()
        for name, ids in batch.items()
        for key in encoder.type_keys
        if name.endswith("input_ids")
    }
    rows = _by_row(examples, encoder.token_id)
    return _tensors(encoder, rows) | types if any(rows) else {}


def joined(parts: Sequence[ImageInputs], device: torch.device) -> dict[str, Tensor]:
    """Several images' inputs as one batch on the device. As in their processors, smaller ones are padded with zeros.

    >>> joined([{"pixels": torch.ones(1, 1)}, {"pixels": torch.ones(1, 2)}], torch.device("cpu"))
    {'pixels': tensor([[1., 0.],
            [1., 1.]])}
    """
    batch = {}
    for key in parts[0]:
        tensors = [part[key].to(device) for part in parts]
        shape = np.max([tensor.shape for tensor in tensors], axis=0)
        gaps = ([n for gap in (shape - tensor.shape)[:0:-1].tolist() for n in (0, gap)] for tensor in tensors)
        batch[key] = torch.cat([F.pad(t, gap) if any(gap) else t for t, gap in zip(tensors, gaps, strict=True)])
    return batch


def _by_row(examples: Sequence[TokenExample], token_id: int) -> list[tuple[PromptImage, ...]]:
    """A conversation that has lost its last turns has lost their images too."""
    rows = []
    for example, reply in batch_rows(examples):
        images = example.images[reply] if example.images else ()
        if images and example.kind is DataKind.SUPERVISED:
            images = images[: max(_seen(images, ids, token_id) for ids, _ in example.samples(reply))]
        rows.append(images)
    return rows


def _seen(images: Sequence[PromptImage | BatchImage], ids: np.ndarray, token_id: int) -> int:
    """How many of a reply's first images one of its samples has tokens for."""
    return int(np.searchsorted(np.cumsum([image.tokens for image in images]), (ids == token_id).sum(), side="right"))


def _tensors(encoder: ImageEncoder, rows: Sequence[Sequence[PromptImage]]) -> dict[str, Tensor]:
    opened = cache(lambda image: encoder.pixels(image.file))
    return encoder.tensors([list(map(opened, row)) for row in rows])
