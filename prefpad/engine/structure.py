"""The parts of a model, found by how it is built. No family is named here."""

import inspect
from collections.abc import Callable, Iterable, Iterator

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from prefpad.models.weights import is_partitioned

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, CheckpointWrapper, FullyShardedDataParallel)


def backbone(model: PreTrainedModel) -> nn.Module:
    """The part that turns token ids into last hidden states. Llama 4's `base_model` still holds the head."""
    head = model.get_output_embeddings()
    found = model.base_model
    while any(module is head for module in found.modules()):
        inner = found.get_decoder()
        inner = getattr(found, "model", found) if inner is found else inner
        if inner is found:
            break
        found = inner
    return found


def text_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The layers that text goes through, without those of a vision or audio tower."""
    holder = _text_model(model)
    towers = {part for part in holder.modules() if isinstance(part, PreTrainedModel) and part is not holder}
    parts = _outermost(holder, lambda part: isinstance(part, nn.ModuleList) or part in towers)
    stacks = [part for part in parts if isinstance(part, nn.ModuleList)]
    layers = [layer for stack in stacks for layer in _outermost(stack, _is_layer)]
    longest = max(stacks, key=len, default=nn.ModuleList())
    return layers or list(_outermost(holder, _is_layer)) or list(longest)


def counts_positions(model: PreTrainedModel) -> bool:
    """Whether it has a table of positions, but no way to be told them."""
    holder = _text_model(model)
    tables = [part for part in holder.children() if isinstance(part, nn.Embedding)]
    return len(tables) > 1 and "position_ids" not in _argument_names(holder)


def attention_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that look their attention function up in transformers' registry."""
    return [
        module
        for module in model.modules()
        if hasattr(module, "config") and "ALL_ATTENTION_FUNCTIONS" in _names_used(type(module).forward)
    ]


def mixers(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """The recurrent and convolution modules: those that hold a convolution along the tokens."""

    def mixes(module: nn.Module) -> bool:
        return not _is_container(module) and any(map(_is_convolution, module.children()))

    return list(dict.fromkeys(mixer for layer in layers for mixer in _outermost(layer, mixes)))


def projections(module: nn.Module) -> list[nn.Module]:
    """The linear layers inside a module, each with its adapter."""
    return list(_outermost(module, lambda part: isinstance(getattr(part, "base_layer", part), nn.Linear | Conv1D)))


def feed_forwards(layer: nn.Module) -> list[nn.Module]:
    """The parts of a layer that may be an MLP or a mixture of experts: they take no mask, cache or positions."""
    parts = (next(part.children()) if isinstance(part, CheckpointWrapper) else part for part in layer.children())
    return [
        part
        for part in parts
        if not _is_container(part)
        and any(part.children())
        and not mixers([part])
        and not any(word in name for name in _argument_names(part) for word in ("mask", "cache", "past", "position"))
    ]


def norms(layer: nn.Module) -> list[nn.Module]:
    """The norms that work along the last axis alone."""
    named = (part for part in layer.modules() if type(part).__name__.endswith(("RMSNorm", "LayerNorm")))
    return [norm for norm in named if all(weight.ndim == 1 for weight in norm.parameters())]


def gathers_inside(module: nn.Module) -> bool:
    """Whether calling one of its parts is a collective call, so that every rank must call it equally often."""
    inner = (part for part in module.modules() if part is not module)
    return is_partitioned(module) or any(isinstance(part, FSDPModule | FullyShardedDataParallel) for part in inner)


def _text_model(model: PreTrainedModel) -> nn.Module:
    """The innermost transformers model that holds the token embedding."""
    embedding = model.get_input_embeddings()
    return [model, *(p for p in model.modules() if isinstance(p, PreTrainedModel) and embedding in p.modules())][-1]


def _outermost(module: nn.Module, wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    if wanted(module):
        yield module
        return
    for child in module.children():
        yield from _outermost(child, wanted)


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def _is_container(module: nn.Module) -> bool:
    """A container, or a wrapper of PEFT's or FSDP's."""
    children = dict(module.named_children())
    return isinstance(module, _CONTAINERS) or "base_layer" in children or "original_module" in children


def _is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d) or (_is_container(module) and any(map(_is_convolution, module.children())))


def _argument_names(module: nn.Module) -> Iterable[str]:
    return inspect.signature(type(module).forward).parameters


def _names_used(function: Callable[..., object]) -> tuple[str, ...]:
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())
