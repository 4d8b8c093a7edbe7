"""What a report says and shows of the data's images."""

from array import array
from base64 import b64encode
from io import BytesIO

import numpy as np

from prefpad.data.counts import Notices
from prefpad.data.images import ImageFile
from prefpad.data.records import TextExample
from prefpad.encode.pixels import on_white
from prefpad.encode.tokens import TokenExample
from prefpad.report.records import Finding, ImageCounts, ShownImage

MOST_SHOWN = 8
_THUMBNAIL = 256  # pixels on the longer side
_NO_ROOM = "the prompt with its images fills max_length"


class ImageTally:
    """Keeps a hash and a number for each image, and only the first few images themselves."""

    def __init__(self, most_places: int | None) -> None:
        self._keys, self._tokens, self._examples = array("Q"), array("I"), 0
        self._first: dict[str, ShownImage] = {}
        self._no_room = Notices(most_places=most_places)

    def add(self, example: TextExample | TokenExample, *, has_room: bool = True) -> None:
        self._examples += bool(example.images)
        for image in shown_images(example):
            self._keys.append(int(image.file.key[:16], 16))
            self._tokens.append(image.tokens or 0)
            if len(self._first) < MOST_SHOWN:
                self._first.setdefault(image.file.key, image)
        if not has_room:
            self._no_room.add(_NO_ROOM, example.origin)

    def counts(self) -> ImageCounts | None:
        if not self._examples:
            return None
        return ImageCounts(
            self._examples,
            len(self._keys),
            len(np.unique(self._keys)),
            sum(self._tokens) or None,
            max(self._tokens) or None,
            Finding(_NO_ROOM, self._no_room.counts[_NO_ROOM], self._no_room.places.get(_NO_ROOM, [])),
            list(self._first.values()),
        )


def shown_images(example: TextExample | TokenExample) -> list[ShownImage]:
    """The prompt's images, and then those that the rejected reply sees in their place."""
    sides: list[list[tuple[ImageFile, int | None]]]
    if isinstance(example, TokenExample):
        sides = [list(side) for side in dict.fromkeys(example.images)]
    else:
        sides = [[(file, None) for file in side or ()] for side in (example.images, example.rejected_images)]
    return [
        ShownImage(example.origin, file.path, *file.size, tokens, rejected=bool(number), file=file)
        for number, side in enumerate(sides)
        for file, tokens in side
    ]


def part_lengths(example: TokenExample) -> list[int]:
    """Of the prompt and each reply. With images of two sizes, the replies' ids open with the rest of the prompt."""
    parted = len({tuple(image.file.size for image in side) for side in example.images}) > 1
    starts = [int(mask.argmax()) if parted and mask is not None else 0 for mask in example.masks]
    replies = [len(reply) - start for reply, start in zip(example.replies, starts, strict=True)]
    return [example.length - max(replies), *replies]


def thumbnail(file: ImageFile) -> str:
    """A data URL of new pixels alone, so that nothing else in the user's file gets onto a page."""
    image, buffer = on_white(file.open()), BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.info.clear()
    image.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"
