"""Images as people store them: a Pillow image, bytes, a struct of `datasets`, Base64, a path or a URL."""

import os
import re
from base64 import b64decode
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from xxhash import xxh3_128_hexdigest

from prefpad.data.images import ImageFile, decoded_size
from prefpad.data.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from prefpad.data.records import MalformedError, Origin, UnusableError
from prefpad.data.values import Cell, is_blank

SUCH_AS = ", such as "  # in a reason for skipping, this stands between the fault and the file

_FETCH, _FOLDER = "PREFPAD_FETCH_IMAGES", "PREFPAD_IMAGE_FOLDER"
_FETCH_SECONDS = 30
_BASE64 = re.compile(r"data:[^,]*;base64,|(?=/9j/|iVBORw0KGgo)")  # how a JPEG and a PNG begin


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
