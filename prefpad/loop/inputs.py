"""Hashes of what work was made from, so that it is reused exactly when that is the same."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from prefpad.data import source
from prefpad.data.files import file_bytes
from prefpad.data.records import TextExample
from prefpad.encode.store import digest

# A model's folder may also hold samples, notes and an optimizer's state.
_NO_PART_OF_A_MODEL = (".jsonl", ".gz", ".parquet", ".partial", ".html", ".md", ".lock", ".pt", ".pth")


def prompt_content(example: TextExample) -> list[object]:
    return [example.prompt, example.tools, example.chat_template_kwargs, [image.key for image in example.images]]


def prompt_keys(examples: Iterable[TextExample], made_from: object) -> list[str]:
    """A key for each prompt, whatever its place. Equal prompts are told apart by how many came before."""
    seen = Counter[str]()
    keys = []
    for example in examples:
        content = digest([made_from, prompt_content(example)])
        keys.append(f"{content}-{seen[content]}")
        seen[content] += 1
    return keys


def file_hash(name: str | Path | None) -> str | None:
    """Of a file's bytes, or of those of the model's files in a folder. None if the name is neither."""
    path = Path(os.path.expanduser(name or ""))
    if name and os.path.isdir(path):
        files = (file for file in path.iterdir() if file.is_file() and file.suffix not in _NO_PART_OF_A_MODEL)
        return digest({file.name: file_hash(file) for file in files if not file.name.startswith(".")})
    return source.digest(file_bytes(path)) if name and os.path.isfile(path) else None


def model_hash(name: str | None) -> str | None:
    """A folder's files or a Hub model's commit, and for an adapter those of its base model too."""
    if name is None:
        return None
    from prefpad.models.loading import adapter_config, find_file

    adapter = adapter_config(name)
    config = find_file(name, "config.json" if adapter is None else "adapter_config.json", None)
    own = file_hash(name) or (config.parent.name if config else None)
    if adapter is None:
        return own
    base = adapter.base_model_name_or_path
    return digest([own, file_hash(base) or adapter.revision or base])
