"""A copy of the base model beside a reward adapter, so that the folder loads right with no arguments.

An adapter has no config and gets its base model's: two labels, and that model's pad token. TRL takes the base model's
tokenizer too. So the copy has the config and the tokenizer of training, at the price of the base model's size on disk.
transformers finds it through an index in the adapter's folder, and peft through the adapter's config.
"""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prefpad.atomic import atomic_path, staged, writing_to
from prefpad.encode.saved import BaseWeights
from prefpad.encode.settings import vocabulary_size
from prefpad.models.loading import BASE_COPY, HEAD, INDEX, adapter_config, load_model, weight_files
from prefpad.models.weights import whole
from prefpad.notices import repeating

_ADAPTER = "adapter_config.json"


def head_weights(trained: PreTrainedModel) -> dict[str, Tensor]:
    """The head as a model without adapters names it. All ranks of a sharded model take part."""
    found = {}
    for name, weight in trained.named_parameters():
        if HEAD.search(name) and "original_module" not in name and "lora_" not in name and weight.is_floating_point():
            plain = name.replace(".modules_to_save.default", "").replace(".base_layer", "")
            found[plain] = whole(weight).detach().cpu()
    return found


def add_base_copy(
    folder: Path, trained: PreTrainedModel, head: dict[str, Tensor], source: BaseWeights, processor: Any, **options: Any
) -> None:
    """`folder` holds the adapter of `trained`. The base model is loaded anew from `source`, with the `options`."""
    config = copy.deepcopy(trained.config)
    options |= {"revision": source.commit, "dtype": "auto", "device_map": "cpu"}
    if getattr(trained, "is_quantized", False):  # the copy is stored quantized, and so is what the adapter learned on
        quantization = copy.deepcopy(config.quantization_config)
        options |= {"quantization_config": quantization, "dtype": config.dtype, "device_map": trained.device}
    with repeating(), torch.random.fork_rng(devices=[]):
        model = load_model(source.name, reward=True, **options)
        if vocabulary_size(model) != vocabulary_size(trained):
            model.resize_token_embeddings(vocabulary_size(trained), mean_resizing=False)
    for name, weight in model.named_parameters():
        if name in head and weight.shape == head[name].shape:
            weight.data = head[name]
    config.architectures = [type(model).__name__]
    with writing_to(folder), staged(folder, ".partial", last="config.json") as stage:
        model.save_pretrained(stage / BASE_COPY)
        processor.save_pretrained(stage / BASE_COPY)
        config.save_pretrained(stage / BASE_COPY)
        config.save_pretrained(stage)
        places = {key: f"{BASE_COPY}/{path.name}" for key, path in weight_files(stage / BASE_COPY).items()}
        (stage / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2), encoding="utf-8")
        (stage / _ADAPTER).write_text(_naming(folder / _ADAPTER, str(folder.resolve() / BASE_COPY)), encoding="utf-8")


def remove_base_copy(folder: Path, *, keep: str = "") -> None:
    """Leave the adapter as peft saved it. The copy's own files stay if they are the model `keep`."""
    base = folder / BASE_COPY
    if not base.is_dir():
        return
    with writing_to(folder):
        if (config := adapter_config(str(folder))) is not None:
            with atomic_path(folder / _ADAPTER) as path:
                path.write_text(_naming(folder / _ADAPTER, config.base_model_name_or_path), encoding="utf-8")
            (folder / "config.json").unlink(missing_ok=True)
            (folder / INDEX).unlink(missing_ok=True)
        if not keep or Path(keep).resolve() != base.resolve():
            shutil.rmtree(base)


def _naming(adapter_file: Path, base: str) -> str:
    """The text of an adapter's config, with another base model."""
    return json.dumps(json.loads(adapter_file.read_bytes()) | {"base_model_name_or_path": base}, indent=2)
