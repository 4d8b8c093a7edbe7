"""A decoded image in the eight-bit colours that a processor expects, as a viewer would show it."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

_WHITE = (255, 255, 255, 255)


def in_colour(image: "Image") -> "Image":
    """RGB, or RGBA if the image has any transparency."""
    shown = _in_eight_bits(image).convert("RGBA" if image.has_transparency_data else "RGB")
    if image.has_transparency_data and _is_deep(image):
        from PIL import Image

        opaque = np.asarray(image) != image.info["transparency"]
        shown.putalpha(Image.fromarray(opaque))
    return shown


def on_white(image: "Image") -> "Image":
    """RGB, with white behind whatever is transparent."""
    from PIL import Image

    image = in_colour(image)
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image).convert("RGB")


def _is_deep(image: "Image") -> bool:
    """Whether it is grey with 16 or 32 bits a pixel."""
    return image.mode.startswith(("I", "F"))


def _in_eight_bits(image: "Image") -> "Image":
    """Pillow clips deep grey, which turns 16-bit values white and floats from 0 to 1 black. Only those are scaled."""
    if not _is_deep(image):
        return image
    from PIL import Image

    values: np.ndarray = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if values.max() >= 256:
        values = values / 256
    elif image.mode == "F" and values.max() <= 1:
        values = np.rint(values * 255)
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))
