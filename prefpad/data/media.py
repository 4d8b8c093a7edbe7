"""Giving an example the images of its row and its messages, each with a place in the prompt.

People store an image as a Pillow image, bytes, a struct of `datasets`, Base64, a path or a URL.
"""

import os
import re
from base64 import b64decode
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from xxhash import xxh3_128_hexdigest

from prefpad.data.counts import counted
from prefpad.data.images import IMAGE, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, ImageFile, decoded_size
from prefpad.data.layout import DataLayout
from prefpad.data.parts import IMAGES, NO_MEDIA
from prefpad.data.records import DataKind, MalformedError, Message, Origin, Text, TextExample, UnusableError
from prefpad.data.values import Cell, is_blank, leaves, structure

SUCH_AS = ", such as "  # in a reason for skipping, this stands between the fault and the file
_FETCH = "PREFPAD_FETCH_IMAGES"
_FOLDER = "PREFPAD_IMAGE_FOLDER"
_FETCH_SECONDS = 30
_BASE64 = re.compile(r"data:[^,]*;base64,|(?=/9j/|iVBORw0KGgo)")  # how a JPEG and a PNG begin


def with_images(example: TextExample, layout: DataLayout) -> TextExample:
    """The example as it is, if it has no image."""
    row = example.row
    prompt = example.prompt
    reply = example.replies[0] if layout.kind is DataKind.SUPERVISED and len(example.replies) == 1 else ""
    if isinstance(prompt, list) and isinstance(reply, list) and any(said["role"] == "user" for said in reply):
        # In a conversation to imitate, the user may show an image in any turn.
        answers = [said for said in reply if said["role"] != "user"]
        whole = with_images(replace(example, prompt=prompt + reply, replies=(answers,)), layout)
        return replace(whole, prompt=whole.prompt[: len(prompt)], replies=(whole.prompt[len(prompt) :],))
    for role in ("videos", "audios"):
        if cells := _items(layout.cell(row, role)):
            raise MalformedError(
                f'"{cells[0].column}" holds {role[:-1]}. {NO_MEDIA} To read the rest, add {role}= to `columns`.'
            )
    if any(map(_parts, example.replies)):
        raise MalformedError("a reply holds an image, which a model cannot write. Move it to the prompt.")
    cells = _items(layout.cell(row, "images"))
    parts = _parts(prompt)
    others = _items(layout.cell(row, "rejected_images"))
    if not (cells or parts or others):
        if layout.has("images") and _marks(prompt):
            raise UnusableError(f"{IMAGE} mark with no image")
        return example
    if parts and len(parts) != len(cells):  # the column has only those images that the parts do not hold themselves
        spare = iter(cells)
        cells = [next(spare, part) if part.value is None else part for part in parts] + list(spare)
    if others and (len(others) != len(cells) or example.label is not None):
        raise UnusableError("rejected images that do not match the chosen ones in number")
    if _marks(list(example.replies)):
        raise UnusableError(f"reply with an {IMAGE} mark")
    if isinstance(prompt, list):
        prompt = _marked(prompt, len(cells))
        if _marks(prompt) != len(cells):
            raise MalformedError(
                f"the row has {counted(len(cells), 'image')}, and its prompt has {_marks(prompt)} {IMAGE} marks or "
                "image parts. Give each image one place."
            )
    images, rejected = (tuple(image_file(cell, example.origin) for cell in side) for side in (cells, others))
    differ = rejected and [image.key for image in rejected] != [image.key for image in images]
    return replace(example, prompt=prompt, images=images, rejected_images=rejected if differ else None)


def as_parts(prompt: Text) -> Text:
    """A prompt with its marks as TRL's image parts. TRL would add images of its own to a user's turn that is text.

    >>> as_parts([{"role": "user", "content": "<image>Why?"}])
    [{'role': 'user', 'content': [{'type': 'image'}, {'type': 'text', 'text': 'Why?'}]}]
    """

    def parts(text: str) -> list[dict[str, str]]:
        pieces = filter(None, re.split(f"({IMAGE})", text))
        return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]

    if isinstance(prompt, str):
        return prompt
    return [said | {"content": parts(said["content"])} if said["role"] == "user" else said for said in prompt]


def _items(cell: Cell | None) -> list[Cell]:
    if cell is None or is_blank(cell.value):
        return []
    value = cell.value
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = structure(cell, list) or []
    return [Cell(cell.column, item) for item in (value if isinstance(value, list | tuple) else [value])]


def _parts(text: Text) -> list[Cell]:
    """The images inside messages. A part that only marks a place has the value None."""
    held = [] if isinstance(text, str) else [message[IMAGES] for message in text if IMAGES in message]
    return [cell for value in held for cell in _items(Cell("content", value))]


def _marks(texts: object) -> int:
    return sum(leaf.count(IMAGE) for leaf in leaves([texts]) if isinstance(leaf, str))


def _marked(prompt: list[Message], count: int) -> list[Message]:
    """Images with no mark open the message that lists them, or else the first user turn."""
    marked = [{key: value for key, value in message.items() if key != IMAGES} for message in prompt]
    for message, original in zip(marked, prompt, strict=True):
        if IMAGE not in message["content"]:
            message["content"] = IMAGE * len(_parts([original])) + message["content"]
    if not _marks(marked) and (first := next((each for each in marked if each["role"] == "user"), None)):
        first["content"] = IMAGE * count + first["content"]
    return marked


def image_file(cell: Cell, origin: Origin) -> ImageFile:
    """Raises `UnusableError` for an image that is missing, broken or enormous."""
    value = cell.value
    while isinstance(value, dict):
        value = next((value[key] for key in ("bytes", "data", "path", "url") if value.get(key)), None)
    try:
        if hasattr(value, "getpixel"):
            if value.width * value.height > MAX_IMAGE_PIXELS:
                raise _fault("enormous", f'in "{cell.column}"')
            return ImageFile.of(value)
        if isinstance(value, bytes):
            return _checked(value, f'in "{cell.column}"')
        if isinstance(value, str) and (opening := _BASE64.match(value)):
            return _checked(_from_base64(value[opening.end() :]), f'in "{cell.column}"')
    except OSError:  # a Pillow image reads its file only now
        raise _fault("broken", f'in "{cell.column}"') from None
    if is_blank(value):
        raise _fault("missing", f'in "{cell.column}"')
    if not isinstance(value, str | os.PathLike):
        raise cell.unexpected(
            "an image, its bytes, a path or a data URL. To read the text alone, add images= to `columns`"
        )
    name = os.fspath(value).strip()
    schemes = set(re.findall(r"(?:^|::)(\w+)://", name.lower()))
    if schemes <= {"file"}:
        return _local(unquote(name.removeprefix("file://")) if schemes else name, origin)
    # A streamed folder of images names its own files like this: in an archive, or on the Hub.
    is_streamed_file = schemes <= {"zip", "hf"} and not os.path.isfile(origin.source)
    if not is_streamed_file and os.environ.get(_FETCH) != "1":
        raise MalformedError(
            f'"{cell.column}" names the remote image {name[:200]}. Download it, or set {_FETCH}=1 in the environment '
            "to have it fetched. To read the text alone, add images= to `columns`."
        )
    return _fetched(name)


def _fault(kind: str, name: str) -> UnusableError:
    return UnusableError(f"{kind} image{SUCH_AS}{name[:300]}")


def _from_base64(text: str) -> bytes:
    try:
        return b64decode(text)
    except ValueError:
        return b""


@lru_cache(maxsize=8)  # the pairs of one prompt are neighbours
def _checked(data: bytes, name: str) -> ImageFile:
    if len(data) > MAX_IMAGE_BYTES:
        raise _fault("enormous", name)
    try:
        size = decoded_size(data)
    except OverflowError:
        raise _fault("enormous", name) from None
    if size is None:
        raise _fault("broken", name)
    return ImageFile(xxh3_128_hexdigest(data), size, None, data)


def _local(name: str, origin: Origin) -> ImageFile:
    beside = os.path.dirname(origin.source) if os.path.isfile(origin.source) else ""
    folders = [os.environ.get(_FOLDER, beside), beside, ""]
    paths = [os.path.join(os.getcwd(), folder, os.path.expanduser(name)) for folder in folders]
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        raise _fault("missing", paths[0])
    try:
        status = os.stat(path)
        return _read(Path(path), status.st_size, status.st_ctime_ns)
    except OSError:
        raise _fault("unreadable", path) from None


@lru_cache(maxsize=1 << 16)
def _read(path: Path, size: int, changed: int) -> ImageFile:
    """The time at which the file `changed` keeps the cache fresh."""
    if size > MAX_IMAGE_BYTES:
        raise _fault("enormous", str(path))
    image = _checked(path.read_bytes(), str(path))
    return ImageFile(image.key, image.size, str(path))


@lru_cache(maxsize=8)
def _fetched(url: str) -> ImageFile:
    from urllib.request import urlopen

    from fsspec import open as open_stored

    try:
        with urlopen(url, timeout=_FETCH_SECONDS) if url.lower().startswith("http") else open_stored(url) as response:
            data = response.read(MAX_IMAGE_BYTES + 1)
    except Exception:  # each protocol has its own errors
        raise _fault("unreachable", url) from None
    return _checked(data, url)
