"""What a merged model takes from its base's files, because loading and saving the base would lose it."""

import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerBase
from transformers.utils import cached_file

from prefpad.models.loading import INDEX, weight_files
from prefpad.notices import say, warn

_PROCESSOR = "*processor_config.json"
_COMPANIONS = [
    *("*.model", "*.spm", "*.tiktoken", "tokenizer.model.*", "tekken.json", "vocab.*", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.json", "*.py", "LICENSE*", "NOTICE*"),
]


def local_folder(name: str, revision: str | None, config: str = "config.json") -> Path:
    """For a Hub model whose weights have been loaded, its snapshot, with the files that loading did not need."""
    if Path(name).is_dir():
        return Path(name)
    folder = Path(cached_file(name, config, revision=revision)).parent
    try:
        snapshot_download(name, revision=folder.name, allow_patterns=[*_COMPANIONS, _PROCESSOR], ignore_patterns="*/*")
    except OSError:
        warn(f"The Hub cannot be reached, so only those files of {name} are copied that are in its cache.")
    return folder


def copy_companions(
    base: Path, adapter: Path, folder: Path, tokenizer: PreTrainedTokenizerBase, *, processor: bool
) -> None:
    """Copy the tokenizer's and processor's files, the model's code and its licence, where `folder` lacks them."""
    paths = [*adapter.glob(_PROCESSOR), *base.glob(_PROCESSOR)] if processor else []
    for path in (*paths, *(path for pattern in _COMPANIONS for path in base.glob(pattern))):
        if not path.is_file() or (folder / path.name).exists():
            continue
        if path.name == "special_tokens_map.json":  # this one and the next would overrule the trained tokenizer
            (folder / path.name).write_text(json.dumps(tokenizer.special_tokens_map, indent=2))
        elif path.name != "chat_template.json" or tokenizer.chat_template in (None, _own_template(base)):
            shutil.copyfile(path, folder / path.name)


def _own_template(base: Path) -> object:
    """Beside a processor's `chat_template.json`, the tokenizer may have a template that knows no images."""
    settings = base / "tokenizer_config.json"
    return json.loads(settings.read_bytes()).get("chat_template") if settings.exists() else None


def complete_weights(base: Path, folder: Path, *, layers: set[str], prefix: str, keep_fp32: bool) -> None:
    """Add the base's weights that the model has no layer for, such as those for multi-token prediction.

    `layers` names the model's modules, and older checkpoints leave `prefix` out of such names. With `keep_fp32`, a
    weight that the base stores in fp32 gets its exact values back, if rounding is all that has changed it.
    """
    theirs = weight_files(base)
    ours = weight_files(folder)

    def layer(key: str) -> str:
        return key.removeprefix(f"{prefix}.").rpartition(".")[0]

    known = {*map(layer, ours), *(name.removeprefix(f"{prefix}.") for name in layers)}
    extra = [key for key in theirs if layer(key) not in known]
    if extra and set(map(layer, ours)) - set(map(layer, theirs)) - {"lm_head"}:
        say(f"{base} names its layers otherwise than transformers does, so only the weights that it loads are kept.")
        extra = []
    wanted = {max(ours.values()): extra}
    for key in theirs.keys() & ours.keys() if keep_fp32 else ():
        with safe_open(theirs[key], "pt") as old, safe_open(ours[key], "pt") as new:
            if old.get_slice(key).get_dtype() == "F32" != new.get_slice(key).get_dtype():
                rounded = new.get_tensor(key)
                if torch.equal(old.get_tensor(key).to(rounded.dtype), rounded):
                    wanted.setdefault(ours[key], []).append(key)
    grown = 0
    for path, keys in ((path, keys) for path, keys in wanted.items() if keys):
        tensors = load_file(path)
        for key in keys:
            with safe_open(theirs[key], "pt") as old:
                grown -= tensors[key].nbytes if key in tensors else 0
                tensors[key] = old.get_tensor(key)
                ours[key] = path
                grown += tensors[key].nbytes
        save_file(tensors, rewritten := path.with_suffix(".new"), metadata={"format": "pt"})
        rewritten.replace(path)
    if (folder / INDEX).exists():
        index = json.loads((folder / INDEX).read_bytes())
        index["metadata"]["total_size"] += grown
        index["weight_map"] = {key: path.name for key, path in ours.items()}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    if extra:
        say(f"{len(extra):,} weights that training does not load, such as {extra[0]}, are copied as they are.")
