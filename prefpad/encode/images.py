"""What a processor makes of an image: the text that stands for it in a prompt, and the tensors for the vision tower.

That text depends only on the image's size. So prompts are tokenized with no image decoded, and a stored row holds the
images themselves beside its ids.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from prefpad.data.images import IMAGE, ImageFile
from prefpad.data.records import DataKind, Message, Text, TextExample
from prefpad.encode.backend import Tokenizer, text_ids
from prefpad.encode.chat.forms import IMAGE_MARK
from prefpad.encode.chat.template import TemplateRefusedError
from prefpad.encode.chat.writer import Draft, as_messages
from prefpad.encode.settings import EARLIER_REVISION, REVISION
from prefpad.encode.store import digest
from prefpad.encode.tokens import PromptImage, SideImages, TokenExample, shared_length

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor
    from transformers import ProcessorMixin

_TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")
_PROBE_SIZES = (96, 64), (64, 128)
_WHITE = (255, 255, 255, 255)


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

    def with_marks(self, example: TextExample) -> TextExample:
        """Users mark an image's place with `IMAGE`, or with their model's token. With neither, the images open it."""

        def marked(text: str) -> str:
            return text.replace(IMAGE, IMAGE_MARK).replace(self.placeholder, IMAGE_MARK)

        def in_turns(text: Text, *, but: str = "") -> list[Message]:
            turns = as_messages(text)
            return [said if said["role"] == but else {**said, "content": marked(said["content"])} for said in turns]

        if not isinstance(example.prompt, str):
            if example.kind is DataKind.SUPERVISED:  # a conversation may show an image in any of the user's turns
                example = replace(example, replies=(in_turns(example.replies[0], but="assistant"),))
            return replace(example, prompt=in_turns(example.prompt))
        prompt = marked(example.prompt)
        return replace(example, prompt=prompt if IMAGE_MARK in prompt else IMAGE_MARK * len(example.images) + prompt)

    def sides(self, example: TextExample) -> SideImages:
        sides = example.shown or (example.images,)  # a prompt alone counts as one side
        return tuple(tuple(PromptImage(file, self._text_of(file)[1]) for file in side) for side in sides if side)

    def filled(self, draft: Draft, example: TextExample) -> Draft:
        """The draft with each image's tokens in place. A template writes its placeholder for a mark, or the mark."""

        def fill(text: str, files: tuple[ImageFile, ...]) -> str:
            first, *rest = text.replace(IMAGE_MARK, self.placeholder).split(self.placeholder)
            if len(rest) != len(files):
                raise TemplateRefusedError("its text, as the model reads it, does not have one place for each image")
            return first + "".join(self._text_of(file)[0] + after for file, after in zip(files, rest, strict=True))

        sides = [fill(side, files) for side, files in zip(draft.sides, example.shown, strict=True)]
        scored = [  # only the prompt grows, so each mask keeps its distance from the end
            None if mask is None else np.pad(mask, (len(side) - len(mask), 0))
            for mask, side in zip(draft.scored, sides, strict=False)
        ]
        return replace(draft, prompt=fill(draft.prompt, example.images), sides=sides, scored=scored)

    def masks_after_prompts(
        self, prompt: np.ndarray, sides: list[np.ndarray], masks: list[np.ndarray | None], at: int
    ) -> list[np.ndarray | None]:
        """Where the sides' images differ in size, their ids part inside the prompt, whose rest must not be scored."""
        after = len(prompt) - np.flatnonzero(prompt == self.token_id)[-1]
        found: list[np.ndarray | None] = []
        for side, mask in zip(sides, masks, strict=True):
            last = np.flatnonzero(side == self.token_id)[-1]
            reply = np.arange(at, len(side)) >= last + shared_length(prompt[-after:], side[last:])
            found.append(reply if mask is None else reply & mask)
        return found

    def accounts_for(self, tokens: TokenExample) -> bool:
        """Whether each image token has its image. One that has none would take the features of another row's."""
        if not self.placeholder:
            return True
        prompt, *replies = ((part == self.token_id).sum() for part in (tokens.prompt, *tokens.replies))
        wanted = [sum(image.tokens for image in side) for side in tokens.images] or [0] * len(replies)
        return [prompt + reply for reply in replies] == wanted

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
        return _in_colour(image) if image.has_transparency_data and self._fills_transparency else on_white(image)

    def tensors(self, rows: Sequence[Sequence["Image"]], **options: object) -> dict[str, "Tensor"]:
        """The pixels of these rows' images, and whatever else the model needs of them."""
        rows = [row for row in rows if row]
        found = self._call([self.placeholder * len(row) for row in rows], rows, **options)
        return {key: found[key] for key in found if key not in ("input_ids", "attention_mask", *_TYPE_KEYS)}

    def _text_of(self, file: ImageFile) -> tuple[str, int]:
        try:
            return self.text(file.size)
        except ValueError as error:  # as for an image that is 200 times as wide as it is high
            raise TemplateRefusedError(f"the processor refuses its image: {str(error)[:80].rstrip('.')}") from None

    @cached_property
    def _fills_transparency(self) -> bool:
        """Whether the processor puts a background behind an image, so that the colour of a clear pixel is not seen."""
        clear = [_blank(_PROBE_SIZES[0], "RGBA", (shade, shade, shade, 0)) for shade in (0, 255)]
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


def on_white(image: "Image") -> "Image":
    """RGB, with white behind whatever is transparent."""
    image = _in_colour(image)
    if image.mode == "RGB":
        return image
    background = _blank(image.size, "RGBA", _WHITE)
    background.alpha_composite(image)
    return background.convert("RGB")


def _in_colour(image: "Image") -> "Image":
    """RGB, or RGBA if the image has any transparency, as a viewer would show it."""
    from PIL import Image

    mode = "RGBA" if image.has_transparency_data else "RGB"
    if not image.mode.startswith(("I", "F")):
        return image.convert(mode)
    # Pillow clips grey of 16 or 32 bits, which turns 16-bit values white and floats from 0 to 1 black.
    values: np.ndarray = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if values.max() >= 256:
        values = values / 256
    elif image.mode == "F" and values.max() <= 1:
        values = np.rint(values * 255)
    shown = Image.fromarray(values.clip(0, 255).astype(np.uint8)).convert(mode)
    if image.has_transparency_data:
        shown.putalpha(Image.fromarray(np.asarray(image) != image.info["transparency"]))
    return shown


def _blank(size: tuple[int, int], mode: str = "RGB", colour: int | tuple[int, ...] = 0) -> "Image":
    from PIL import Image

    return Image.new(mode, size, colour)
