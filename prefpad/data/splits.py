"""Which split each file of a folder or glob belongs to, or each row by its `split` column, and which is read.

`datasets` has patterns for files, but they merge `trainset` with `testset`, and importing it takes seconds.
"""

import glob
import os
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from prefpad import notices
from prefpad.data.files import FORMATS, format_of, unpacked
from prefpad.data.layout import lookup
from prefpad.data.records import Row
from prefpad.data.values import Cell, quoted
from prefpad.errors import PrefPadError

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
HELD_OUT = "<held out>"  # as `split`: the first for testing or validation, or the default if there is none
_SPLIT_COLUMN = re.compile(r"(?i)(?P<own>(data(set)?)?.?split(.?name)?|partition)|(?P<inside>metadata)|(sub)?set|fold")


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
    copies = {}
    endings = list(FORMATS)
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


@lru_cache(maxsize=64)
def split_columns(names: tuple[str, ...], given: str | None) -> dict[str, bool]:
    """The columns that may name a row's split, and whether that is all they can name. A `subset` may be a topic."""
    if given is not None:
        return {given: True} if given else {}
    found = filter(None, map(_SPLIT_COLUMN.fullmatch, names))
    return {match[0] + (".split" if match["inside"] else ""): bool(match["own"] or match["inside"]) for match in found}


def split_files(
    name: str, parts: dict[str, Part], wanted: str | None
) -> tuple[tuple[Path, ...], list[str], str | None]:
    """The files of the wanted split, the names of all splits, and its own name."""
    unnamed = parts.pop("", Part())
    unreadable = {split: parts.pop(split) for split in list(parts) if not parts[split].files}
    may_be_training = unnamed.left_out or not all(map(is_held_out, unreadable))
    for part in unreadable.values():
        unnamed.left_out |= part.left_out
    if not parts:
        return _files(name, unnamed), [], None
    if unnamed.files and not any(split.startswith(("train", "filtered")) for split in parts):
        parts = {"train": unnamed, **parts}
        unnamed = Part()
    if wanted is None and may_be_training and all(map(is_held_out, parts)):
        raise PrefPadError(
            f"{name} has no training data that can be read, and holds {_listed(unnamed.left_out)}. "
            f"Give such a file by its own name, or set `split` to one of {quoted(parts)}."
        )
    split = pick_split(name, list(parts), wanted)
    part = parts[split]
    if not is_held_out(split) or all(map(is_held_out, parts)):  # a run that reads two splits hears of these once
        part.left_out |= unnamed.left_out | dict.fromkeys(unnamed.files, "its name gives no split")
    return _files(f"{name} ({split})", part), list(parts), split


def _files(name: str, part: Part) -> tuple[Path, ...]:
    if not part.files:
        hint = f"Left out: {_listed(part.left_out)}. Give such a file by its own name" if part.left_out else ""
        raise PrefPadError(
            f"Found no JSON Lines, JSON, CSV, Parquet, Arrow or spreadsheet file at {name}. {hint or 'Check the path'}."
        )
    notices.say(f"{name}: reading {quoted(map(str, part.files), width=None)}.")
    if part.left_out:
        notices.warn(f"{name}: left out {_listed(part.left_out)}.")
    return tuple(part.files)


def _listed(left_out: dict[Path, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for path, reason in left_out.items():
        by_reason.setdefault(reason, []).append(str(path))
    return "; ".join(f"{quoted(paths, width=None)} ({reason})" for reason, paths in by_reason.items())


def is_held_out(split: str) -> bool:
    """Whether a split is named as test or validation data."""
    return not split.startswith("train") and split_named(split) in ("test", "validation")


def pick_split(name: str, splits: list[str], wanted: str | None) -> str:
    """The wanted split, or else the default one, whose rows may have a column that names the wanted one."""
    if wanted == HELD_OUT:
        wanted = next(filter(is_held_out, splits), None)
    if wanted in splits:
        return wanted
    candidates = ["train"] if "train" in splits else [split for split in splits if split.startswith("train")] or splits
    if set(candidates) == {"raw", "filtered"}:  # RewardBench
        candidates = ["filtered"]
    if len(candidates) > 1:
        raise PrefPadError(f"{name} has several splits. Set `split` to one of {quoted(splits)}.")
    if len(splits) > 1 and not wanted:
        notices.say(f'{name} has the splits {quoted(splits)}; reading "{candidates[0]}".')
    elif is_held_out(candidates[0]) and not wanted:
        notices.warn(f'{name} has no training split; reading its only one, "{candidates[0]}".')
    return candidates[0]


def split_of(row: Row, given: str | None) -> str:
    """By the `split` column, or the `given` one. What is not named as test or validation data is for training."""
    for column, is_sure in split_columns(tuple(row.values), given).items():
        name = Cell(column, lookup(row.values, column)).meaning
        if isinstance(name, str) and is_held_out(name := name.strip().lower()) and (is_sure or name.isalpha()):
            return name
    return "train"


def has_split_column(head: list[Row], given: str | None) -> bool:
    """Only the first rows are searched for it."""
    return given is not None or any(
        isinstance(name := Cell(column, lookup(row.values, column)).meaning, str) and (is_sure or split_named(name))
        for row in head
        for column, is_sure in split_columns(tuple(row.values), None).items()
    )
