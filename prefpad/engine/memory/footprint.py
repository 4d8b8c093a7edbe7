"""The memory curve of a model: what each layer keeps for the backward pass, by the size of a pass.

It is measured on five short forward passes. Whatever autograd would keep is counted and let go, so measuring needs
no more memory than inference, leaves no gradient, and works on any device.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from transformers.modeling_layers import GradientCheckpointingLayer

from prefpad.core.tree import Size, Slots
from prefpad.encode.settings import vocabulary_size
from prefpad.engine.check.probes import Probes
from prefpad.engine.heads import TokenHead
from prefpad.engine.liger import is_gated
from prefpad.engine.logprobs import MATMUL_ELEMENTS, chunked_head
from prefpad.engine.memory.plan import Footprint, Saving, TowerBytes
from prefpad.engine.memory.tiles import TILES, can_be_tiled
from prefpad.engine.passes import Pass
from prefpad.engine.scorer import Layout, Scorer
from prefpad.engine.tower import CALL_VALUES, Tower, pixel_values
from prefpad.models.precision import compute_dtype
from prefpad.models.weights import local_part

_PROBE_TOKENS = 64  # recurrent layers work in chunks of this many
# The logits that TRL's kernel holds at once.
_TILE_TOKENS = 4096
_TILE_COLUMNS = 32768
# Where the backward pass reaches a tensor that was kept, it holds up to three gradients of that size, as at the product
# of a gated MLP. It also holds a few hidden states throughout.
_GRADIENTS = 3
_STATES = 4
_TOWER_STATES = 8  # what a vision layer's norms, attention and residuals hold, in hidden states


@dataclass
class _SavedBytes:
    """What autograd would keep of one pass, for one layer or for everything outside the layers."""

    total: int = 0
    input: int = 0
    activations: int = 0  # the total without cast copies of weights
    in_backward: int = 0  # the most of those, and of their gradients, that the backward pass holds at once
    seen: WeakSet[torch.UntypedStorage] = field(default_factory=WeakSet)

    @property
    def growth(self) -> float:
        """What the backward pass adds, as a share of the activations."""
        return max(self.in_backward / max(self.activations, 1), 1) - 1


def measure_footprint(
    scorer: Scorer, probes: Probes, kind: str | None = None, max_length: int | None = None
) -> Footprint:
    """`kind` is the type of device to plan for, if the model is not on it."""
    half = max(min(_PROBE_TOKENS // 2, (probes.limit or _PROBE_TOKENS * 4) // 4 - 1), 1)
    a, b, c, d = (probes.draw(half) for _ in range(4))
    cases = [[([a], [b])], [([a], [b]), ([c], [d])], [([a, b], [c, d])], [([a], [b]), ([a], [c]), ([a], [d])]]
    cases.append([([a, b, c], [d])])
    with scorer.autocast():
        width = compute_dtype(scorer.base, scorer.device).itemsize
    sizes = []
    counts = []
    for samples in map(probes.of, cases):
        with _counting(scorer, width) as (saved, in_tiles, outside):
            scorer.run(Pass.of(samples), saving=Saving(kept=len(scorer.layers)), statistics=True)
        sizes.append(Slots(scorer.layout is Layout.PACKED, None).size(samples).terms)
        counts.append([*(n.total for n in (*saved, *in_tiles)), *(n.input for n in saved), outside.total])
    fitted = np.linalg.lstsq(np.array(sizes, dtype=float), np.array(counts, dtype=float), rcond=None)[0].T.clip(min=0)
    layers, tiled, inputs = np.split(fitted[:-1], 3)
    weights = [max(_weight_work(part, width) for part in layer.modules()) for layer in scorer.layers]

    states = inputs * min(width / scorer.base.dtype.itemsize, 1)
    backward = np.array([count.growth for count in saved])[:, None] * layers + _STATES * states
    # One tile's work takes the place of two hidden states, since it ends before the attention's backward pass begins.
    tiled = np.array([1 + count.growth for count in in_tiles])[:, None] * tiled + (_STATES - 2) * states
    tiled += (layers + backward) / TILES
    backward[:, 0] = weights
    tiled[:, 0] = layers[:, 0] + weights
    trained = [weight for layer in scorer.layers for weight in layer.parameters() if weight.requires_grad]
    casts = sum(weight.numel() * width for weight in trained if weight.itemsize > width)
    table = [weight for weight in scorer.base.get_input_embeddings().parameters() if weight.requires_grad]
    tied = any(weight is getattr(scorer.base.get_output_embeddings(), "weight", None) for weight in table)
    embedding = sum(weight.numel() * weight.itemsize for weight in table)
    gathered = gathered_bytes(scorer, lambda weight: local_part(weight) is not weight)
    fixed, each_slot, each_scored, logit_bytes, logit_tokens = _head_work(scorer, width, kind or scorer.device.type)
    rest = fitted[-1] + [fixed, *Size(each_slot, 0, 0, each_scored).terms[1:]]
    tower = TowerBytes() if scorer.tower is None else tower_bytes(scorer.tower, width, max_length)
    others = logit_bytes, logit_tokens, casts, embedding, tied, gathered
    deterministic = scorer.device.type == "cuda" and torch.are_deterministic_algorithms_enabled()
    multiprocessors = torch.cuda.get_device_properties(scorer.device).multi_processor_count if deterministic else 0
    return Footprint(layers, inputs, backward, tiled, _flash_layers(scorer), rest, *others, tower, multiprocessors)


def _flash_layers(scorer: Scorer) -> np.ndarray:
    """From the attention calls of the latest pass."""
    forms = dict(scorer.last_route.calls if scorer.last_route else [])
    found = np.zeros((len(scorer.layers), 3), dtype=np.int64)
    for row, layer in zip(found, scorer.layers, strict=True):
        for form in (forms[part] for part in layer.modules() if part in forms):
            if scorer.kernels.takes_varlen(form):
                row[:] = form.heads, form.key_heads, form.head_dim
    return found


def tower_bytes(tower: Tower, width: int, max_length: int | None) -> TowerBytes:
    """From the tower's sizes, and from how many patches a probe's tokens stand for. `width` is a number's bytes."""
    config = tower.config.vision_config
    (_, probe) = tower.probes[0]
    values = pixel_values(probe.inputs) / probe.tokens
    patches = values / (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
    state = config.hidden_size * max(width, tower.backbone.dtype.itemsize)
    layer = patches * (_TOWER_STATES * state + _GRADIENTS * config.intermediate_size * width) + 2 * 4 * values
    layers = [part for part in tower.parts.modules() if isinstance(part, GradientCheckpointingLayer)]
    tokens = max(int(CALL_VALUES / values), max_length or 0)
    if not tower.trained:  # some models return every layer's output, and then pick one
        picks = hasattr(tower.config, "vision_feature_layer")
        return TowerBytes(0, layer + picks * len(layers) * patches * state, tokens)
    kept = sum(patches * state if part.gradient_checkpointing else layer for part in layers)
    return TowerBytes(kept + _STATES * patches * state + 4 * values, 1.5 * layer, tokens)


def _weight_work(module: nn.Module, width: int) -> int:
    """A quantized weight is restored for its product. A trained one gets its gradient, which may then be cast."""
    if (state := getattr(module, "quant_state", None)) is not None:
        return state.shape.numel() * (state.dtype.itemsize + width * (state.dtype.itemsize != width))
    trained = (weight for weight in module.parameters(recurse=False) if weight.requires_grad)
    return sum(weight.numel() * (weight.itemsize + width * (weight.itemsize != width)) for weight in trained)


def _head_work(scorer: Scorer, width: int, kind: str) -> tuple[int, int, int, int, int]:
    """The head's working memory: fixed bytes, those for each slot and scored token, `logit_bytes` and `logit_tokens`.

    `width` is the size of a number in the matrix products.
    """
    table = scorer.base.get_input_embeddings()
    hidden = getattr(scorer.config, "hidden_size", None) or getattr(table, "embedding_dim", 0)
    states = 3 * hidden * max(width, scorer.base.dtype.itemsize)  # the last states, and the final norm's gradients
    if not isinstance(scorer.head, TokenHead):
        return 0, states, 0, 0, 0
    head = scorer.base.get_output_embeddings()
    vocabulary = vocabulary_size(scorer.base)
    trained = [weight for weight in (head or table).parameters() if weight.requires_grad]
    gradient = sum(weight.numel() * (4 + weight.itemsize * (weight.itemsize != 4)) for weight in trained)
    if scorer.layout is Layout.NATIVE or hasattr(head, "quant_state"):  # whole logits, and fp32 copies of some
        return gradient, states + vocabulary * (width + 4), vocabulary * 16, 0, 0
    if scorer.head.kernel is chunked_head or kind == "cpu" or hasattr(head, "unpadded_rows"):
        in_fp32 = 0 if kind == "cpu" else 16  # a CPU widens only a few rows at a time
        return 2 * gradient, states, 0, vocabulary * (2 * width + in_fp32), MATMUL_ELEMENTS // vocabulary + 1
    columns = min(vocabulary, _TILE_COLUMNS)
    cast = min(vocabulary, 2 * _TILE_COLUMNS) * hidden * width * (head.weight.itemsize != width)
    return gradient + cast, 0, hidden * (4 + 2 * width), columns * width, _TILE_TOKENS


def gathered_bytes(scorer: Scorer, is_sharded: Callable[[nn.Parameter], bool]) -> int:
    """FSDP and ZeRO hold the present layer, the next one and all weights outside the layers, with their gradients."""

    def whole(weights: Iterable[nn.Parameter]) -> int:
        divided = filter(is_sharded, weights)
        return sum(getattr(p, "ds_numel", p.numel()) * p.itemsize * (1 + p.requires_grad) for p in divided)

    layers = [whole(layer.parameters()) for layer in scorer.layers]
    return 3 * max(layers, default=0) + max(whole(scorer.base.parameters()) - sum(layers), 0)


def checkpointed_by_fsdp(scorer: Scorer) -> np.ndarray:
    """The layers inside FSDP's own checkpoint wrapper, which always recomputes them."""
    wrappers = [module for module in scorer.base.modules() if isinstance(module, CheckpointWrapper)]
    inside = {layer for wrapper in wrappers for layer in wrapper.modules()}
    return np.array([layer in inside for layer in scorer.layers], dtype=bool)


@contextmanager
def _counting(scorer: Scorer, width: int) -> Iterator[tuple[list[_SavedBytes], list[_SavedBytes], _SavedBytes]]:
    """Yields a count for each layer, another as if it ran in tiles, and one for the rest. The pass fills them."""
    seen = WeakSet[torch.UntypedStorage]()
    seen_in_tiles = WeakSet[torch.UntypedStorage]()
    saved = {layer: _SavedBytes(seen=seen) for layer in scorer.layers}
    in_tiles = {layer: _SavedBytes(seen=seen_in_tiles) for layer in scorer.layers}
    outside = _SavedBytes(seen=seen)
    shapes = {frozenset(weight.shape) for weight in scorer.base.parameters()}
    inside = ExitStack()
    counting: list[_SavedBytes] = []  # the present layer's counts

    def note(tensor: Tensor, counts: list[_SavedBytes]) -> None:
        if isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter):
            return
        storage = local_part(tensor).untyped_storage()
        for count in (count for count in counts if storage not in count.seen):
            count.seen.add(storage)
            count.total += storage.nbytes()
            if frozenset(tensor.shape) not in shapes:  # otherwise it is a cast copy of a weight
                count.activations += storage.nbytes()
                # Chains of fp32 operations under autocast hold one more, as does a LoRA that is not fused.
                unfused = tensor.itemsize > width or scorer.layout is not Layout.PACKED
                held = count.activations + ((1 if is_gated(storage) else _GRADIENTS) + unfused) * storage.nbytes()
                count.in_backward = max(count.in_backward, held)

    def counted_for(counts: list[_SavedBytes]) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(lambda tensor: note(tensor, counts), lambda nothing: nothing)

    def enter(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        states = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        saved[layer].input = states.nbytes
        counting[:] = (saved[layer], in_tiles[layer])
        inside.enter_context(counted_for(counting))

    def enter_tiled(part: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, object]) -> None:
        if can_be_tiled(args, kwargs):  # it would keep its input, and nothing else
            note(args[0], counting[1:])
            in_part.enter_context(counted_for(counting[:1]))

    with ExitStack() as stack, ExitStack() as in_part:
        for modules, before, after in ((scorer.layers, enter, inside), (scorer.tileable(), enter_tiled, in_part)):
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(lambda *_, to=after: to.close(), always_call=True))
        embedding = scorer.base.get_input_embeddings()  # so that a frozen model's layers are counted too
        stack.enter_context(embedding.register_forward_hook(lambda _, args, states: states.requires_grad_()))
        devices = [scorer.device] if scorer.device.type == "cuda" else []
        with torch.enable_grad(), torch.random.fork_rng(devices), counted_for([outside]):
            yield list(saved.values()), list(in_tiles.values()), outside
