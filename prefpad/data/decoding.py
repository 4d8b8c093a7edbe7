"""A text file's characters, whatever its compression, encoding and line ends, in one pass."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from prefpad.data.records import Origin, Remarks
from prefpad.errors import PrefPadError

BLOCK_BYTES = 1 << 20

_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_NOT_TEXT = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it with `zstd -d`",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}
_HIGH_RUN = re.compile(rb"[\x80-\xff]{5}")
_ESCAPED = re.compile("[\udc80-\udcff]")


def read_text(path: Path, remarks: Remarks) -> Generator[str, None, None]:
    r"""Yield the file's text in pieces, with every line end as `\n`.

    A file is taken for Windows-1252 when its first bytes outside ASCII are not UTF-8. A file that is partly each,
    or that looks like another code page, is refused.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    encoding, line, only_ascii = "", 1, True
    for block in _blocks(path):
        if not encoding:
            encoding = _encoding(block, path)
            decoder = codecs.getincrementaldecoder(encoding)()
        data = decoder.getstate()[0] + block
        if encoding == "utf-8" and only_ascii and not data.isascii() and _is_western(data, final=not block):
            encoding, block = "cp1252", data
            decoder = codecs.getincrementaldecoder(encoding)()
            remarks.warn(f"encoding of {path}", f"{path} is not UTF-8, so it is read as Windows-1252.")
        try:
            if encoding == "cp1252" and not data.isascii() and not _is_western(data, final=True):
                start = next(index for index, byte in enumerate(data) if byte > 0x7F)
                raise UnicodeDecodeError(encoding, data, start, start + 1, "another encoding")
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            line += (
                error.object[: error.start].decode(error.encoding.replace("charmap", "cp1252"), "replace").count("\n")
            )
            raise PrefPadError(
                f"{Origin(str(path), line)}: byte {error.object[error.start]:#04x} does not fit the file's encoding. "
                "The file is damaged, mixes encodings, or uses a local code page. Save it as UTF-8."
            ) from None
        only_ascii = only_ascii and text.isascii()
        line += text.count("\n")
        if text:
            yield text


def _blocks(path: Path) -> Iterator[bytes]:
    """The file's bytes, decompressed, and then one empty block to mark the end."""
    try:
        with path.open("rb") as raw:
            magic = raw.peek(8)
            opener = next((opener for mark, opener in _OPENERS.items() if magic.startswith(mark)), None)
            with opener(raw) if opener else raw as stream:
                while block := stream.read(BLOCK_BYTES):
                    yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise unreadable(path, error) from error
    yield b""


def unreadable(path: Path, error: Exception) -> PrefPadError:
    cause = str(getattr(error, "strerror", None) or error).rstrip(".")
    return PrefPadError(f"Cannot read {path}: {cause}. Check that the file is whole and that you may read it.")


def _encoding(head: bytes, path: Path) -> str:
    for mark, complaint in _NOT_TEXT.items():
        if head.startswith(mark):
            raise PrefPadError(f"{path} {complaint}.")
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    even, odd = head[0:64:2].count(0), head[1:64:2].count(0)  # a header or a first key is mostly ASCII
    if max(even, odd) > 2 * min(even, odd) + 1:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _is_western(data: bytes, *, final: bool) -> bool:
    """Whether bytes outside ASCII are mostly not UTF-8, and stand apart as accents and quotation marks do."""
    text = codecs.utf_8_decode(data, "surrogateescape", final)[0]
    invalid = len(_ESCAPED.findall(text))
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    return invalid > 10 * valid and not _HIGH_RUN.search(data)
