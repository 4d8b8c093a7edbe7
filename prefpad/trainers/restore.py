"""Putting a checkpoint's weights into the model that is being trained: all of them, or an error.

`save_pretrained` writes many families with the names and layout that they have on the Hub, which only `from_pretrained`
converts back. The Trainer loads the files as they are, and passes over every name that the model lacks.
"""

import copy
import functools
import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate.utils import broadcast_object_list, extract_model_from_parallel, is_peft_model
from peft import PeftModel
from peft.utils import load_peft_weights, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.checkpoint import CheckpointException, FileSystemReader
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer
from transformers.conversion_mapping import get_model_conversion_mapping

from prefpad import ranks
from prefpad.errors import PrefPadError
from prefpad.models.loading import WEIGHT_FILES
from prefpad.models.sharding import uses_fsdp2
from prefpad.models.weights import local_part, reshard

_ADVICE = "Name another checkpoint, or use the model that this one was trained from."
_WRAPPERS = re.compile(r"(_checkpoint_wrapped_module|_orig_mod)\.")  # FSDP's files leave these out of a weight's name


def restore_weights(trainer: Trainer, folder: Path, stock: Callable[[], None], unsaved: Container[str]) -> None:
    """Every rank makes this call. `stock` is the Trainer's way, which is right for the files of a sharded model.

    `unsaved` names the fixed weights that the model's class never saves.
    """
    model = extract_model_from_parallel(trainer.model, keep_torch_compile=False)
    if trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not uses_fsdp2(trainer)):
        stock()  # these keep the weights in flat buffers, and store them under the model's own names
        return
    reshard(model)
    with _replacing_every_weight(model, folder, unsaved):
        if trainer.is_fsdp_enabled or any(isinstance(weight, DTensor) for weight in model.parameters()):
            with _reading(folder):
                stock()
        else:
            with ranks.failing_together(), _reading(folder):
                (_load_adapters if is_peft_model(model) else _load_model)(model, folder)


@contextmanager
def without_idle_weights(trainer: Trainer, folder: Path) -> Iterator[None]:
    """For loading FSDP2's optimizer, which demands a state for each trainable weight.

    A weight that has had no gradient has none, such as a vision tower's on text. It is frozen inside the block.
    """
    idle: list[Tensor] = []
    if uses_fsdp2(trainer):
        with ranks.failing_together(), _reading(folder):
            names = _names_with_a_state(folder) if trainer.is_world_process_zero() else set()
        (names,) = broadcast_object_list([names])
        weights = trainer.model.named_parameters(remove_duplicate=False)
        stepped = {id(weight) for name, weight in weights if _WRAPPERS.sub("", name) in names}
        if stepped:
            idle = [
                weight for weight in trainer.model.parameters() if weight.requires_grad and id(weight) not in stepped
            ]
    for weight in idle:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in idle:
            weight.requires_grad_(True)


def _names_with_a_state(folder: Path) -> set[str]:
    """accelerate saves the optimizer whole in one file, or in a folder of shards."""
    if (file := folder / "optimizer.bin").exists():
        return set(torch.load(file, map_location="cpu", weights_only=True, mmap=True)["state"])
    if (shards := folder / "optimizer_0").exists():
        keys = FileSystemReader(shards).read_metadata().state_dict_metadata
        return {key.removeprefix("optimizer.state.").rpartition(".")[0] for key in keys}
    return set()


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (PrefPadError, torch.OutOfMemoryError):
        raise
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError, CheckpointException) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise PrefPadError(f"Cannot restore the weights in {folder}: {cause}. {_ADVICE}") from error


@contextmanager
def _replacing_every_weight(model: nn.Module, folder: Path, unsaved: Container[str]) -> Iterator[None]:
    """Loaders differ in what they report as missing. So each weight gets one NaN, which the block must overwrite."""
    before = {name: value.clone() for name, value in _first_values(model, unsaved).items()}
    for value in _first_values(model, unsaved).values():
        value.fill_(torch.nan)
    try:
        yield
    finally:
        after = _first_values(model, unsaved)
        missing = {name: value for name, value in after.items() if name in before and value.isnan()}
        for name, value in missing.items():
            value.copy_(before[name])
    problem = f"{folder} lacks {len(missing)} of the model's weights, such as {min(missing, default='')}. {_ADVICE}"
    ranks.raise_together(problem if missing else None)


def _first_values(model: nn.Module, unsaved: Container[str]) -> dict[str, Tensor]:
    """A view of the first value, on this rank, of each weight that a checkpoint must hold."""
    values = {}
    for name, weight in model.named_parameters():
        part = local_part(weight).data
        saved = weight.requires_grad or not (is_peft_model(model) or name in unsaved)
        if saved and part.numel() and part.is_floating_point() and not part.is_meta:
            values[name] = part[(0,) * part.ndim]
    return values


def _load_adapters(model: PeftModel, folder: Path) -> None:
    """peft saves the adapter named "default" in the folder itself, and each other one in a subfolder of its name."""
    for config in (*folder.glob("adapter_config.json"), *folder.glob("*/adapter_config.json")):
        place = config.parent
        name = "default" if place == folder else place.name
        if not any(place.glob("adapter_model.*")):  # peft would look for it on the Hub
            raise PrefPadError(f"{place} lacks adapter_model.safetensors. {_ADVICE}")
        if name in model.peft_config:
            set_peft_model_state_dict(model, load_peft_weights(str(place), device="cpu"), adapter_name=name)
        else:
            model.load_adapter(str(place), name)


def _load_model(model: PreTrainedModel, folder: Path) -> None:
    own = model.state_dict().keys()
    state: dict[str, Tensor] = {}
    for path in folder.glob("*.safetensors"):
        if WEIGHT_FILES.fullmatch(path.name):
            state |= load_file(path)
    if not state or not state.keys() <= own or get_model_conversion_mapping(model, add_legacy=False):
        state = _converted(model, folder, state)
    if unknown := state.keys() - own:
        raise PrefPadError(
            f"{folder} has {len(unknown)} weights that this model lacks, such as {min(unknown)}. {_ADVICE}"
        )
    model.load_state_dict(state, strict=False)


def _converted(model: PreTrainedModel, folder: Path, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights as `from_pretrained` reads them, on the CPU, and those that a script has added to the model."""
    dtype = functools.reduce(torch.promote_types, {weight.dtype for weight in model.parameters()})
    loaded, keys = type(model).from_pretrained(
        folder, config=copy.deepcopy(model.config), dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    state = {name: tensor for name, tensor in loaded.state_dict().items() if name not in keys["missing_keys"]}
    return state | {name: stored.get(name, torch.empty(0)) for name in keys["unexpected_keys"]}
