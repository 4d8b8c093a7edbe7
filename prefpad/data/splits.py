"""Which files a folder or glob means, which split each belongs to, and which are left out.

`datasets` has patterns for this, but they merge `trainset` with `testset`, and importing it takes seconds.
"""

import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from prefpad.data.files import FORMATS, format_of, unpacked

_NOT_DATA = re.compile(r"(?i)(dataset_(infos?|dict)|state)\.json|~\$.*")  # the last is Excel's lock file
# These come with data, and nobody expects them to be read.
_COMPANION = re.compile(
    r"(?i)(readme|licen[cs]e)(\.\w+)?|.*\.(md|pdf|html|png|jpe?g|webp|gif|bmp|tiff?|avif|svg|py|ipynb|sh|ya?ml|log)"
)
_SHARD = re.compile(r"-\d{5}-of-(\d{5})")
_SHARDED_SPLIT = re.compile(rf"((?:train|test|val|dev|eval)\w*|filtered|raw){_SHARD.pattern}")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT_WORD = re.compile(
    r"((?P<train>train(ing)?)|(?P<test>(dev)?test(ing)?|h[eo]ldout)"
    r"|(?P<validation>val(id(ation)?)?|dev|eval(uation)?))(set|data|dataset|split|pairs)?"
)
_FORMAT_FOLDERS = {"data", *(ending[1:] for ending in FORMATS)}


@dataclass
class Part:
    """The files of one split, and the reason for each that is left out."""

    files: list[Path] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)


def parts_of(path: Path) -> dict[str, Part]:
    """The files of a folder, at any depth, or of a glob, by split. Those that name no split come under ""."""
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    paths = [Path(match) for match in glob.glob(pattern, recursive=True)]
    paths = [each for each in paths if not _NOT_DATA.fullmatch(each.name) and not _can_list(each)]
    paths = sorted(set(paths), key=lambda each: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(each)), each))
    kinds = {format_of(each) for each in paths if each.is_file()}
    if kinds - {None, "sheet"}:  # beside other data, a spreadsheet is more often a note about it
        kinds.discard("sheet")
    if len(kinds) > 1 or path.is_dir():  # a glob may ask for files of any ending
        kinds.discard(None)
        paths = [each for each in paths if format_of(each) or not _COMPANION.fullmatch(each.name)]

    parts: dict[str, Part] = {}
    for each, split in zip(paths, splits_of(paths), strict=True):
        part = parts.setdefault(split, Part())
        if not each.is_file():
            part.left_out[each] = "it cannot be opened"
        elif (kind := format_of(each)) not in kinds:
            part.left_out[each] = "a spreadsheet beside other data" if kind else "not a known format"
        else:
            part.files.append(each)
    for part in parts.values():
        part.left_out |= _copies(part.files)
        part.files = [each for each in part.files if each not in part.left_out]
    return parts


def splits_of(paths: list[Path]) -> list[str]:
    """The split that each file's name or subfolder gives.

    >>> splits_of([Path("test/hh_trainset.jsonl"), Path("test/dev/0.jsonl"), Path("test/latest.jsonl")])
    ['train', 'validation', '']
    """
    root = os.path.commonpath([path.parent for path in paths] or [Path()]) or "."
    sharded = [match[1] if (match := _SHARDED_SPLIT.match(path.name)) else "" for path in paths]
    if not {"filtered", "raw"} <= set(sharded):  # RewardBench's two splits; either word alone is just a name
        sharded = ["" if name in ("filtered", "raw") else name for name in sharded]
    return [name or split_named(os.path.relpath(path, root)) for name, path in zip(sharded, paths, strict=True)]


def split_named(name: str) -> str:
    """`train`, `test` or `validation`, by the last word in the name that means one of them."""
    for word in reversed(_WORD.findall(re.sub(r"(?i)(h[eo]ld)[-_ ]?out", "Heldout", name))):
        if match := _SPLIT_WORD.fullmatch(word.lower()):
            return next(split for split, text in match.groupdict().items() if text)
    return ""


def _can_list(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.R_OK | os.X_OK)


def _copies(paths: list[Path]) -> dict[Path, str]:
    """The files that differ from another only by format, compression, or being cut into shards."""
    copies, endings = {}, list(FORMATS)
    first: dict[tuple[str, ...], tuple[Path, str, str]] = {}
    shards: dict[tuple[str, ...], Path] = {}
    known = [(path, unpacked(path).suffix.lower()) for path in paths if format_of(path)]
    for path, ending in sorted(known, key=lambda found: endings.index(found[1])):
        stem = unpacked(path).stem
        count = match[1] if (match := _SHARD.search(stem)) else ""
        whole = (*(name for name in path.parent.parts if name.lower() not in _FORMAT_FOLDERS), _SHARD.sub("", stem))
        leader, its_ending, its_count = first.setdefault(whole, (path, ending, count))
        original = leader if ending != its_ending and count != its_count else shards.setdefault((*whole, stem), path)
        if original.name != path.name:
            copies[path] = f"another form of {original}"
    return copies
