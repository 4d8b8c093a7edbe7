"""What a processor makes of an image: the text that stands for it in a prompt, and the tensors for the vision tower.

That text depends only on the image's size. So prompts are tokenized with no image decoded, and a stored row holds the
images themselves beside its ids.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from prefpad.data.images import ImageFile
from prefpad.encode.backend import Tokenizer, text_ids
from prefpad.encode.fingerprint import digest
from prefpad.encode.pixels import in_colour, on_white
from prefpad.encode.settings import EARLIER_REVISION, REVISION

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor
    from transformers import ProcessorMixin

IMAGE_COLUMNS = ("prompt_images", "rejected_prompt_images")  # the second is filled only where it differs
_FIELDS = {"key": pa.string(), "size": pa.list_(pa.int32()), "path": pa.string(), "data": pa.large_binary()}
IMAGE_COLUMN_TYPE = pa.list_(pa.struct({**_FIELDS, "tokens": pa.int32()}))

_TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")
_PROBE_SIZES = (96, 64), (64, 128)


class PromptImage(NamedTuple):
    file: ImageFile
    tokens: int  # the places in the prompt that the vision tower fills

    def stored(self) -> dict[str, object]:
        return {name: getattr(self.file, name) for name in _FIELDS} | {"tokens": self.tokens}

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "PromptImage":
        return cls(ImageFile(stored["key"], tuple(stored["size"]), stored["path"], stored["data"]), stored["tokens"])


SideImages = tuple[tuple[PromptImage, ...], ...]  # for each of an example's replies, the images that it is given


def images_of(row: Mapping[str, Any], replies: int) -> SideImages:
    """Those of an encoded row. Empty if it has none."""
    own, others = (tuple(map(PromptImage.read, row.get(name) or ())) for name in IMAGE_COLUMNS)
    return (own, others or own)[:replies] if own else ()


class ImageEncoder:
    def __init__(self, processor: "ProcessorMixin") -> None:
        self.processor: Any = processor
        self.tokenizer: Tokenizer = self.processor.tokenizer
        self.placeholder = str(getattr(processor, "image_token", ""))  # what a chat template writes for an image
        self.revision = REVISION  # a resumed run sets the one that it recorded
        self._texts: dict[tuple[int, int], tuple[str, int]] = {}

    @classmethod
    def of(cls, processor: Any) -> "ImageEncoder | None":
        """None for a tokenizer, and for a processor that takes no images."""
        if isinstance(processor, cls):
            return processor
        return cls(processor) if hasattr(processor, "image_processor") and hasattr(processor, "tokenizer") else None

    @cached_property
    def token_id(self) -> int:
        """The token whose embedding the tower's output replaces. In Gemma 3, that is not the placeholder."""
        own = getattr(self.tokenizer, "image_token_id", None) if hasattr(self.processor, "boi_token") else None
        return self.tokenizer.convert_tokens_to_ids(self.placeholder) if own is None else own

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.processor.to_json_string(), self.processor.chat_template])

    @property
    def pixel_fingerprint(self) -> str:
        """Also covers what changes the pixels and no id: the revision, and the backend, as each resizes its own way."""
        return digest([self.fingerprint, self.revision, type(self.processor.image_processor).__name__])

    @cached_property
    def type_keys(self) -> tuple[str, ...]:
        """The model's inputs that mark an image's tokens with a 1."""
        return tuple(key for key in _TYPE_KEYS if key in self._probe)

    @cached_property
    def fault(self) -> str | None:
        """Why prompts that are built here would not be the processor's own, or None."""
        name = type(self.processor).__name__
        try:
            found = {key: np.asarray(value) for key, value in self._probe.items() if key != "attention_mask"}
            ids = found.pop("input_ids")
            ours = text_ids(self.tokenizer, ["a{}{}b".format(*(self.text(size)[0] for size in _PROBE_SIZES))])[0]
        except Exception as error:  # each processor has its own ways to refuse
            return f"{name} raised {type(error).__name__} on a prompt with two images: {str(error)[:200].rstrip('.')}"
        if not np.array_equal(ids[0], ours) or self.token_id not in ours:
            return f"{name} does more to a prompt than to put tokens in each image's place"
        for key, value in found.items():
            if value.shape[:2] == ids.shape and not (key in _TYPE_KEYS and (value == (ids == self.token_id)).all()):
                return f"{name} gives each token a `{key}` that prefpad does not know"
        return None

    def text(self, size: tuple[int, int], **options: object) -> tuple[str, int]:
        """What takes the placeholder's place for an image of this size, and how many of its tokens the tower fills."""
        if not options and size in self._texts:
            return self._texts[size]
        ids = self._call([self.placeholder], [[_blank(size)]], **options)["input_ids"][0].tolist()
        found = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False), ids.count(self.token_id)
        return found if options else self._texts.setdefault(size, found)

    def pixels(self, file: ImageFile) -> "Image":
        """The image to give the processor. One that cannot handle transparency gets white in its place."""
        image = file.open()
        if self.revision == EARLIER_REVISION:
            return image.convert("RGB")
        return in_colour(image) if image.has_transparency_data and self._fills_transparency else on_white(image)

    def tensors(self, rows: Sequence[Sequence["Image"]], **options: object) -> dict[str, "Tensor"]:
        """The pixels of these rows' images, and whatever else the model needs of them."""
        rows = [row for row in rows if row]
        found = self._call([self.placeholder * len(row) for row in rows], rows, **options)
        return {key: found[key] for key in found if key not in ("input_ids", "attention_mask", *_TYPE_KEYS)}

    @cached_property
    def _fills_transparency(self) -> bool:
        """Whether the processor puts a background behind an image, so that the colour of a clear pixel is not seen."""
        from PIL import Image

        clear = [Image.new("RGBA", _PROBE_SIZES[0], (shade, shade, shade, 0)) for shade in (0, 255)]
        try:
            dark, light, opaque = (self.tensors([[image]]) for image in (*clear, _blank(_PROBE_SIZES[0])))
        except Exception:  # each processor has its own ways to refuse a fourth channel
            return False
        return all(
            np.array_equal(dark[key], light[key]) and np.shape(dark[key]) == np.shape(opaque[key]) for key in opaque
        )

    @cached_property
    def _probe(self) -> Mapping[str, "Tensor"]:
        return self._call([f"a{self.placeholder * 2}b"], [list(map(_blank, _PROBE_SIZES))])

    def _call(self, texts: list[str], rows: Sequence[Sequence["Image"]], **options: object) -> Mapping[str, "Tensor"]:
        options |= {"padding": True} if len(texts) > 1 else {}
        images = [list(row) for row in rows]
        return self.processor(text=texts, images=images, add_special_tokens=False, return_tensors="pt", **options)


def _blank(size: tuple[int, int]) -> "Image":
    from PIL import Image

    return Image.new("RGB", size)
