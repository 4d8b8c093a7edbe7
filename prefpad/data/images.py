"""An image as its encoded bytes, or as the file that holds them. Pixels are decoded on demand and never kept."""

from __future__ import annotations

import warnings
from base64 import b64encode
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from xxhash import xxh3_128_hexdigest

from prefpad.errors import PrefPadError

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE = "<image>"  # an image's place in a prompt's text

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # for some others, Pillow starts a program
_ORIENTATION = 0x0112
_SIDEWAYS = (5, 6, 7, 8)
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 64_000_000


@dataclass(frozen=True, slots=True)
class ImageFile:
    """Exactly one of `path` and `data` is set."""

    key: str  # a hash of the encoded bytes
    size: tuple[int, int]  # width and height, after EXIF rotation
    path: str | None = None  # absolute
    data: bytes | None = field(default=None, repr=False)

    @classmethod
    def of(cls, image: Image) -> ImageFile:
        """A Pillow image, without loss. It is not compressed, because a collator does this in every step."""
        image = _pillow().ImageOps.exif_transpose(image)
        buffer = BytesIO()
        if not image.mode.startswith(("I", "F")):  # grey of 16 or 32 bits stays as it is
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.save(buffer, {"RGB": "BMP", "RGBA": "PNG", "I;16": "PNG"}.get(image.mode, "TIFF"), compress_level=0)
        return cls(xxh3_128_hexdigest(data := buffer.getvalue()), image.size, None, data)

    def open(self) -> Image:
        """The pixels, upright and in the file's own mode."""
        return _pillow().ImageOps.exif_transpose(_pillow().Image.open(BytesIO(self._bytes())))

    def address(self, folder: Path | None = None) -> str:
        """A data URL, or the path. That is relative to `folder` if the file is inside it."""
        if self.data is not None:
            return self.data_url()
        path = Path(str(self.path))
        return str(path.relative_to(folder) if folder and path.is_relative_to(folder) else path)

    def data_url(self) -> str:
        kind = _pillow().Image.open(BytesIO(data := self._bytes())).get_format_mimetype()
        return f"data:{kind};base64,{b64encode(data).decode()}"

    def unchanged(self) -> bool:
        return self._content() is not None

    def _bytes(self) -> bytes:
        if (data := self._content()) is None:
            raise PrefPadError(f"The image {self.path} has changed or gone since the data was read. Read it again.")
        return data

    def _content(self) -> bytes | None:
        if self.path is None:
            return self.data
        try:
            data = Path(self.path).read_bytes()
        except OSError:
            return None
        return data if xxh3_128_hexdigest(data) == self.key else None


def decoded_size(data: bytes) -> tuple[int, int] | None:
    """The upright size of an image that decodes to its end, or else None. Too many pixels are an `OverflowError`."""
    pillow = _pillow().Image
    formats = [name for name in _FORMATS if name in pillow.registered_extensions().values()]
    try:
        with warnings.catch_warnings(action="ignore"), pillow.open(BytesIO(data), formats=formats) as image:
            width, height = image.size
            if width * height > MAX_IMAGE_PIXELS:
                raise pillow.DecompressionBombError
            image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            image.load()
            return (height, width) if image.getexif().get(_ORIENTATION) in _SIDEWAYS else (width, height)
    except pillow.DecompressionBombError:
        raise OverflowError from None
    except Exception:  # each decoder has its own errors
        return None


def _pillow() -> ModuleType:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise PrefPadError("The data has images, which need Pillow. Run `pip install 'prefpad[vision]'`.") from None
    return PIL
