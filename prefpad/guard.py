"""What an output may replace. A command calls `check_file` or `check_folder` first, and writes through `new_file`.

JSON Lines has no place for a signature, so a note in the cache records each file that a command wrote. A file with no
such note is never deleted: it is refused, or if it could be an earlier output, it is kept under another name.
"""

import errno
import filecmp
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from prefpad.atomic import atomic_path, writing_to
from prefpad.data.splits import parts_of
from prefpad.encode.store import cache_home, digest
from prefpad.errors import PrefPadError
from prefpad.notices import say, warn

Names = Iterable[str | Path | None]  # as the user gave them. None and Hub names are passed over

# The names that loaders give a meaning. A file such as vocab.txt may as well be the user's own.
MODEL_FILES = re.compile(
    r"(adapter_|pytorch_)?model(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?|training_args\.bin"
    r"|((adapter|generation|tokenizer|(video_)?(pre)?processor)_)?config\.json|tokenizer\.(json|model)"
    r"|(added_tokens|special_tokens_map|prefpad_settings)\.json|chat_template\.(jinja|json)"
)
_HUB_REPOSITORY = re.compile(r"(models|datasets|spaces)--.+")
_LIKE_AN_OUTPUT = re.compile(rb'PAR1|\x1f\x8b|\{"(prompt|chosen|source)":|.*<title>.* prefpad \w+</title>', re.DOTALL)
_NOTE_VERSION = 1
LOCK = "_prefpad.lock"  # `push_to_hub` leaves out names that start with an underscore
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_writers: dict[str, object] = {}  # the folders that this process has locked, and for whom


class FolderInUseError(PrefPadError):
    """Another writer holds the folder."""


def check_file(*outputs: Path | None, reads: Names) -> None:
    """Refuse files that a command must not write. `reads` names its data: files, folders and globs."""
    paths = [path for path in outputs if path is not None]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise PrefPadError(f"Two outputs both name {paths[-1]}. Give each a file of its own.")
    sources = ["/dev/stdin" if name == "-" else os.path.expanduser(name) for name in reads if name]
    for output in paths:
        with writing_to(output):
            _check_place(output)
            if not output.exists():
                continue
            for source in sources:
                if any(output.samefile(path) for path in _data_files(source)):
                    raise PrefPadError(f"{output} is also the input {source}, or part of it. Choose another name.")
            if not output.is_file():
                raise PrefPadError(f"{output} is a folder or a device. Name a file.")
            with output.open("rb") as file:
                if not _may_replace(output) and not _LIKE_AN_OUTPUT.match(file.read(4096)):
                    raise PrefPadError(f"{output} is not a file that prefpad wrote. Choose another name, or remove it.")


def check_folder(output: Path, *, models: Names = ()) -> None:
    """Refuse a folder that a command must not write into. `models` names the models and adapters that it needs."""
    with writing_to(output):
        _check_place(output)
        if output.exists() and not output.is_dir():
            raise PrefPadError(f"{output} is a file, and this output is a folder. Choose another name.")
        for model in (Path(name).expanduser() for name in models if name and output.exists()):
            homes = {model, *(path.resolve().parent for path in model_files(model))}  # its files may be links
            if any(home.exists() and output.samefile(home) for home in homes):
                raise PrefPadError(
                    f"{output} holds the model {model}, which is needed as it is. Choose another folder."
                )


@contextmanager
def only_writer(folder: Path, owner: object = None) -> Iterator[None]:
    """Refuse every other writer of `folder` for the length of the block. An `owner` may enter again.

    The lock lies in the folder, so that it holds for all machines that share it. The system frees that of a process
    that dies. Nothing is left behind: neither the lock, nor the folder if it was made here and is still empty.
    """
    place = os.path.realpath(folder)
    if owner is not None and _writers.get(place) is owner:
        yield
        return
    made = list(takewhile(lambda path: not path.exists(), (Path(place), *Path(place).parents)))
    lock = FileLock(Path(place, LOCK), timeout=0)
    with writing_to(folder):
        os.makedirs(place, exist_ok=True)
        _acquire(lock, folder)
    _writers[place] = owner
    try:
        yield
    finally:
        _writers.pop(place, None)
        with suppress(OSError):
            os.unlink(lock.lock_file)  # before the release, or it could be the next writer's
        lock.release()
        with suppress(OSError):
            for path in made:
                path.rmdir()


def _acquire(lock: BaseFileLock, folder: Path) -> None:
    try:
        lock.acquire()
    except Timeout:
        raise FolderInUseError(f"Another run is writing {folder}. Wait for it, or choose another folder.") from None
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise
        say(f"The file system of {folder} has no locks, so a second run that writes there would not be noticed.")


@contextmanager
def new_file(output: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `output` once the block has written it."""
    with atomic_path(output) as temporary:
        yield temporary
        if output.exists() and not _may_replace(output):
            set_aside(output)
    with suppress(OSError, PrefPadError), atomic_path(_note(output)) as note:  # with no note, the next run keeps a copy
        note.write_text(_stamp(output))


def make_way(folder: Path, stage: Path) -> None:
    """Set aside each file in `folder` that a new model's file would replace, unless it belongs to the old model."""
    for old in {folder / new.name for new in stage.iterdir()} - set(model_files(folder)):
        if old.is_file() and not filecmp.cmp(old, stage / old.name, shallow=False):
            set_aside(old)


def set_aside(path: Path) -> None:
    kept = unused_name(path.parent, f"{path.name}.bak")
    path.rename(kept)
    warn(f"{path} may be your own file, so it is kept as {kept}.")


def unused_name(folder: Path, stem: str) -> Path:
    return next(path for number in count(1) if not os.path.lexists(path := folder / f"{stem}{number}"))


def model_files(folder: Path) -> list[Path]:
    """The files of the model or adapter in `folder`. Where there are no weights, there is none."""
    found = [path for path in folder.glob("*") if MODEL_FILES.fullmatch(path.name)]
    return found if any(re.search(r"model.*\.(safetensors|bin)", path.name) for path in found) else []


def _check_place(output: Path) -> None:
    """A cache is known by its layout, wherever it is. Its files are links, so the folder is resolved apart too."""
    for path in (Path(os.path.realpath(each)) for each in (output, output.parent)):
        if any(_HUB_REPOSITORY.fullmatch(up.name) and (up / "snapshots").is_dir() for up in (path, *path.parents)):
            raise PrefPadError(
                f"{output} is in the Hub's cache, whose files must stay as they are. Choose another path."
            )


def _data_files(source: str) -> list[Path]:
    """The files of every split, as the next command may well read another. Beside a training split, no others count."""
    if os.path.exists(source) and not os.path.isdir(source):
        return [Path(source)]
    parts = parts_of(Path(source))
    if "train" in parts and parts["train"].files:
        parts.pop("", None)
    return [path for part in parts.values() for path in part.files]


def _may_replace(output: Path) -> bool:
    try:
        return not output.stat().st_size or _note(output).read_text() == _stamp(output)
    except (OSError, ValueError):
        return False


def _note(output: Path) -> Path:
    return cache_home() / "written" / digest([os.path.realpath(output)])


def _stamp(output: Path) -> str:
    status = output.stat()
    return f"{_NOTE_VERSION} {status.st_size} {status.st_mtime_ns}"
