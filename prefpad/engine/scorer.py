"""One pass through a model, in the layout that the self-check has picked.

A pass enters through the model's outermost wrapper, so that PEFT, DDP and FSDP do their work, and carries a request
that the transformers model's own `forward` then hands over to. The model has no other trace of prefpad, and a copy of
it runs on its own weights.
"""

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from prefpad import compat
from prefpad.collate.images import IMAGES, BatchImages
from prefpad.encode.settings import position_limit
from prefpad.engine import route, structure
from prefpad.engine.attention import Kernels, TreeAttention
from prefpad.engine.fusions import Fusions
from prefpad.engine.heads import Head
from prefpad.engine.images import PlacedImages
from prefpad.engine.memory import tiles
from prefpad.engine.memory.offload import HostMemory, Offload
from prefpad.engine.memory.plan import Saving
from prefpad.engine.passes import Padding, Pass, Scores, gather_rows, pad_right, upload
from prefpad.engine.tower import Tower
from prefpad.engine.unfold import Paths, on_distinct_tokens, on_paths
from prefpad.models.precision import forbid_cudnn_attention
from prefpad.models.weights import base_model, is_adapted

if TYPE_CHECKING:
    from peft import PeftModel

CallArguments = dict[str, Any]  # the keyword arguments of a model's call
Answer = Callable[[tuple[Any, ...], CallArguments], ModelOutput | None]

_REQUEST = "prefpad_request"
_RECOMPUTING = Saving()
_MIXER_CALLS = 3  # how often a pass calls each mixer when all ranks must call it equally often
_ANSWERS: ContextVar[Mapping[nn.Module, Answer]] = ContextVar("answers", default=types.MappingProxyType({}))


class Layout(StrEnum):
    PACKED = "packed"  # the batch is one row, and the head reads only the hidden states that it scores
    UNFOLDED = "unfolded"  # as PADDED, but MLPs and projections run once for each distinct token
    PADDED = "padded"  # rows are padded on the right, and the head works as in PACKED
    NATIVE = "native"  # rows are padded on the right, and go through the model's own forward pass


class Staged(NamedTuple):
    """A pass on its device: the backbone's inputs, the head's indices, and the tokens of each router group."""

    inputs: dict[str, Tensor]
    indices: list[Tensor]
    routed: list[Tensor]
    attention: TreeAttention | None
    paths: Paths | None
    images: PlacedImages | None


@contextmanager
def answering(answers: Mapping[nn.Module, Answer]) -> Iterator[None]:
    """Inside the block, a call of one of these models goes to its `Answer`. If that gives None, the model runs."""
    token = _ANSWERS.set(held := dict(answers))
    try:
        yield
    finally:
        held.clear()  # a backward pass keeps a copy of the context, which would keep the trainer and its DDP alive
        _ANSWERS.reset(token)


class Scorer:
    def __init__(
        self,
        model: "PreTrainedModel | PeftModel",
        head: Head,
        pad_id: int,
        device: torch.device | None = None,
        autocast: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`model` is a transformers model, or a PEFT model around one. Inputs and scores lie on `device`."""
        forbid_cudnn_attention()
        self.model = model
        self.adapted = adapted = is_adapted(model)
        self.base: PreTrainedModel = base_model(model)
        self.config = self.base.config.get_text_config()
        self.head = head
        self.pad_id = pad_id
        self.autocast = autocast
        self.device: torch.device = device or self.base.device
        self.layout = Layout.NATIVE
        self.kernels = Kernels()
        self.fusions = Fusions(self.base)
        self.host = HostMemory()
        self.last_route: route.Route | None = None
        self.tower: Tower | None = None  # set where sequences may have images
        self.virtual_tokens: bool = adapted and self.model.active_peft_config.is_prompt_learning
        self.backbone = structure.backbone(self.base)
        self.text_layers = structure.text_layers(self.base)
        self.mixers = {mixer: structure.projections(mixer) for mixer in structure.mixers(self.text_layers)}
        self._shared: list[nn.Module] = []
        self._not_per_token: set[nn.Module] = set()
        self.layers = [layer for layer in self.base.modules() if isinstance(layer, GradientCheckpointingLayer)]
        self.own_forward = types.MethodType(_take_requests(self.base), self.base)

    def use(self, layout: Layout, kernels: Kernels | None = None) -> None:
        self.layout = layout
        self.kernels = kernels or Kernels()
        if layout is Layout.PACKED:
            route.add_hooks(structure.attention_modules(self.base))
            self.mixers = {mixer: structure.projections(mixer) for mixer in self.mixers}  # FSDP may have wrapped some
        if layout is Layout.UNFOLDED:
            finders = (structure.feed_forwards, structure.projections)
            parts = dict.fromkeys(part for layer in self.text_layers for find in finders for part in find(layer))
            self._shared = list(parts)
            self._not_per_token = set()

    def keep_shared(self) -> bool:
        """After an unfolded pass, stop sharing the modules whose input was not per token. True if any remain."""
        self._shared = [module for module in self._shared if module not in self._not_per_token]
        return bool(self._shared)

    def tileable(self) -> list[nn.Module]:
        return tiles.tileable(self.text_layers, self.layout is Layout.PACKED)

    def run(
        self, work: Pass, *, through: nn.Module | None = None, saving: Saving = _RECOMPUTING, statistics: bool = False
    ) -> Scores:
        """`through` is the model's outermost wrapper."""
        request = functools.partial(self.run_inside, work, saving=saving, statistics=statistics)
        inputs: CallArguments = {_REQUEST: request}
        if self.adapted and self.layout is not Layout.PACKED:  # PEFT reads them for prompt tuning and activated LoRA
            padded = self._padding(work)([row.model_ids for row in work.samples])
            inputs |= zip(("input_ids", "attention_mask"), upload(self.device, *padded), strict=True)
        return (self.model if through is None else through)(**inputs)

    def run_inside(
        self, work: Pass, given: CallArguments, *, saving: Saving = _RECOMPUTING, statistics: bool = False
    ) -> Scores:
        """Run a pass whose call has already come through the wrappers, with the keyword arguments `given`."""
        staged = None if self.base.config.is_encoder_decoder else self._stage(work, given)
        shown, zero = self._image_inputs(staged)
        self.last_route = taken = self._route(staged, saving)
        with self.autocast(), taken.taken():
            if staged is None:
                pad = self._padding(work)
                return self.head.through_decoder(self.base, self.own_forward, work.samples, pad, self.device)
            inputs: CallArguments = {**staged.inputs, **shown, "use_cache": False}
            if staged.routed:
                inputs["output_router_logits"] = True
            if self.layout is Layout.NATIVE:
                output = self.own_forward(**inputs)
                scores = self.head.from_logits(output.logits, staged.indices)
            else:
                output = self.backbone(**inputs, **({} if staged.attention is None else {route.ROUTE_KEY: taken}))
                states = output.last_hidden_state.flatten(0, 1)
                hidden = gather_rows(states, staged.indices[0])
                scores = self.head.read(self.base, hidden, staged.indices, statistics)
            scores = scores if zero is None else scores._replace(values=scores.values + zero.to(scores.values))
            return scores._replace(aux_loss=self._aux_losses(output, staged, saving.tiled)) if staged.routed else scores

    def _image_inputs(self, staged: Staged | None) -> tuple[CallArguments, Tensor | None]:
        """The tower runs before the pass takes its route, and so with its own attention."""
        if self.tower is None or staged is None:
            return {}, None
        with self.autocast():
            features, zero = self.tower.features(staged.images.images if staged.images else [], self.device)
        return staged.images.inputs(self.tower, features, staged.inputs["input_ids"]) if staged.images else {}, zero

    def _padding(self, work: Pass) -> Padding:
        return functools.partial(
            pad_right, pad_id=self.pad_id, multiple=work.multiple, limit=position_limit(self.config)
        )

    def _stage(self, work: Pass, given: CallArguments) -> Staged:
        """Send all of the pass's indices to the device at once. A reference with the same layout finds them there."""
        lockstep = bool(self.mixers) and structure.gathers_inside(next(iter(self.mixers)))
        key = (self.layout, self.kernels, self.device, self.pad_id, self.head.generates, bool(self.mixers), lockstep)
        if isinstance(staged := work.staged.get(key), Staged) and not self.virtual_tokens:
            return staged
        rows = [row.model_ids for row in work.samples]
        ready = {}
        gathers = []
        unfolding = []
        if self.layout is Layout.PACKED:
            ids = work.tree.input_ids[None]
            slots = work.tree.paths
            gathers = TreeAttention.arrays(work.tree)
            ids = ids if self.tower is None else np.where(ids < 0, self.tower.encoder.token_id, ids)
            # A mask of ones says that the row holds no padding; some models would otherwise scan it for the pad id.
            arrays = {"input_ids": ids, "position_ids": work.tree.position_ids[None], "attention_mask": ids * 0 + 1}
            if self.mixers:
                del arrays["attention_mask"]  # transformers would wait for the device, to see whether it is all ones
                unfolding = Paths.in_groups(work.tree, self.device, _MIXER_CALLS if lockstep else None)
        else:
            arrays = dict(zip(("input_ids", "attention_mask"), self._padding(work)(rows), strict=True))
            width = real = arrays["input_ids"].shape[1]
            if self.virtual_tokens:  # PEFT has put them in front, so its inputs must be used as they are
                names = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "past_key_values", "cache")
                arrays = {}
                ready = {name: given[name] for name in names if given.get(name) is not None}
                width = ready["inputs_embeds" if "inputs_embeds" in ready else "input_ids"].shape[1]
            slots = [(number + 1) * width - real + np.arange(len(ids)) for number, ids in enumerate(rows)]
            if self.layout is Layout.UNFOLDED:
                unfolding = Paths.in_rows(work.tree, width)
        groups = (
            list(arrays.values()),
            self.head.indices(self.config, work.samples, slots),
            work.routed_slots(slots),
            unfolding,
        )
        sent = iter(upload(self.device, *(array for group in (*groups, gathers) for array in group)))
        inputs, indices, routed, paths = ([next(sent) for _ in group] for group in groups)
        attention = TreeAttention(work.tree, self.device, self.kernels, list(sent)) if gathers else None
        named = {**dict(zip(arrays, inputs, strict=True)), **ready}
        images = None if self.tower is None else PlacedImages.of(work.samples, slots, packed=attention is not None)
        if images is not None and attention is not None:
            attention.both_ways = images.runs(self.base.config, self.device)
        work.staged[key] = staged = Staged(named, indices, routed, attention, Paths(paths) if paths else None, images)
        return staged

    def _route(self, staged: Staged | None, saving: Saving) -> route.Route:
        """The last layers are the ones to keep: the backward pass frees them before it recomputes any other."""
        attention, paths = (None, None) if staged is None else (staged.attention, staged.paths)
        bind = functools.partial
        inside = list[nn.Module]()
        detours: dict[nn.Module, compat.Forward]
        if paths is None:
            detours = {}
        elif attention is None:
            rows = paths.groups[0]
            detours = {
                part: bind(on_distinct_tokens, rows, bind(self._not_per_token.add, part)) for part in self._shared
            }
        else:
            detours = {mixer: bind(on_paths, paths, inner) for mixer, inner in self.mixers.items()}
            inside = [projection for inner in self.mixers.values() for projection in inner]
        if saving.tiled:
            detours |= {part: tiles.around(detours.get(part)) for part in self.tileable()}
        route.add_stand_ins([*detours, *inside], self.base.modules())
        checkpointed = [layer for layer in self.layers if layer.gradient_checkpointing]
        first = [part for layer in self.layers[: saving.offloaded] for part in layer.modules()]
        offloaded = dict.fromkeys(first, Offload(self.host)) if first else {}
        return route.Route(attention, detours, frozenset(checkpointed[::-1][: saving.kept]), offloaded)

    def _aux_losses(self, output: ModelOutput, staged: Staged, tiled: bool) -> Tensor:
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        groups = staged.routed
        if not getattr(output, "router_logits", None):
            return torch.zeros(len(groups), device=self.device)
        found = output.router_logits
        slots = staged.inputs["input_ids" if "input_ids" in staged.inputs else "inputs_embeds"]
        rows = staged.paths.groups[0] if self.layout is Layout.UNFOLDED and staged.paths is not None else None
        if tiled and len(found[0]) not in (slots.shape[:2].numel(), rows and len(rows.owners)):  # one for each tile
            found = [torch.cat(found[start : start + tiles.TILES]) for start in range(0, len(found), tiles.TILES)]
        if rows is not None and len(found[0]) == len(rows.owners):  # the routers saw the distinct tokens
            groups = [rows.sources[tokens] for tokens in groups]
        losses = []
        for tokens in groups:
            layers = tuple(logits[tokens.to(logits.device)] for logits in found)
            losses.append(load_balancing_loss_func(layers, layers[0].shape[-1], self.config.num_experts_per_tok))
        return torch.stack(losses).to(self.device)


@torch.compiler.disable(reason="a tree's shape changes with every batch", recursive=True)
def _uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    """Keeps the engine out of the graph of a model that the user has compiled as a whole."""
    return function(*args)


def _take_requests(model: PreTrainedModel) -> compat.Forward:
    """Wrap the model's `forward` once, and return what it wraps."""
    if (own := getattr(model.forward, compat.WRAPPED_FORWARD, None)) is not None:
        return own
    own = compat.unbound_forward(model)

    @functools.wraps(type(model).forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (request := kwargs.pop(_REQUEST, None)) is not None:
            return _uncompiled(request, kwargs)
        answer = _ANSWERS.get().get(module)
        output = None if answer is None else _uncompiled(answer, args, kwargs)
        if output is None and isinstance(kwargs.get(IMAGES), BatchImages):
            kwargs |= kwargs.pop(IMAGES).model_inputs(args[0] if args else kwargs["input_ids"])
        return own(module, *args, **kwargs) if output is None else output

    setattr(forward, compat.WRAPPED_FORWARD, own)
    model.forward = types.MethodType(forward, model)
    return own
