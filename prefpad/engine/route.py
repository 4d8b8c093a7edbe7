"""What one pass does differently from the plain model: its attention, its detours and the layers that it keeps.

A `Route` is in force for one thread at a time. That matters because each device has a backward thread, and those
recompute layers of different passes at once. So a pass changes nothing on the model. Instead, a few modules get a
lasting stand-in that looks at its thread's route, and does what the module did before if there is none.
"""

import copy
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from transformers import AttentionInterface

from prefpad import compat
from prefpad.compat import Forward
from prefpad.engine.attention import Form, TreeAttention
from prefpad.engine.memory.offload import Offload

IMPLEMENTATION = "prefpad_tree"
ROUTE_KEY = "prefpad_route"  # the keyword argument under which a packed pass also hands its route down

_UNSUPPORTED = {"position_bias": "a position bias", "indices": "a key indexer"}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.route: Route | None = None
        self.selected_by: nn.Module | None = None


_THREAD = _Thread()


class Route:
    """With no `attention`, the model keeps its own. The layers in `kept` are not checkpointed.

    `offloaded` holds the checkpointed modules whose input waits on the host.
    Each of the `detours` is called in its module's place, with the module's `forward` as its first argument.
    `calls` and `unsupported` record what the layers ask of the attention, for the self-check.
    """

    def __init__(
        self,
        attention: TreeAttention | None,
        detours: Mapping[nn.Module, Forward],
        kept: Collection[nn.Module] = (),
        offloaded: Mapping[nn.Module, Offload] | None = None,
    ) -> None:
        # This is no dataclass, because FSDP would hand a layer a copy of one as it casts the layer's arguments.
        self.attention = attention
        self.detours = detours
        self.kept = kept
        self.offloaded = offloaded or {}
        self.calls: list[tuple[nn.Module, Form]] = []
        self.unsupported: set[str] = set()

    @contextmanager
    def taken(self) -> Iterator[None]:
        """transformers builds no mask for an attention implementation that it has no mask function for."""
        before = _THREAD.route
        _THREAD.route = self
        selected = compat.select_attention(None if self.attention is None else IMPLEMENTATION)
        try:
            yield
        finally:
            _THREAD.route = before
            compat.select_attention(selected)

    def replay(self, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with self.taken():
            return function(*args, **kwargs)


def with_detours(detours: Mapping[nn.Module, Forward]) -> Route:
    """This thread's route, with other detours."""
    route = copy.copy(_THREAD.route) or Route(None, {})
    route.detours = detours
    return route


def bound(function: Forward) -> Forward:
    """The function on this thread's present route, whichever thread calls it later."""
    return function if _THREAD.route is None else partial(_THREAD.route.replay, function)


class Detour:
    """Stands in a module's `forward`. It holds what stood there before, such as a fast kernel or a library's patch."""

    is_detour = True

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        if "forward" in vars(module):
            vars(self)["forward"] = module.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # If something has wrapped this stand-in since, there is a newer one around both.
        route = _THREAD.route if vars(self.module).get("forward") is self else None
        if route is None or self.module not in route.detours:
            return self.forward(*args, **kwargs)
        kwargs.pop(ROUTE_KEY, None)  # a mixer hands its keyword arguments to its kernels
        return route.detours[self.module](self.forward, *args, **kwargs)


class _Checkpoint(NamedTuple):
    """Stands in a module's checkpoint function, so that the backward pass recomputes it on the same route."""

    module: nn.Module
    stock: Forward

    def __call__(self, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if (route := _THREAD.route) is None:
            return self.stock(function, *args, **kwargs)
        if self.module in route.kept:
            return function(*args, **kwargs)
        offload = route.offloaded.get(function if isinstance(function, nn.Module) else self.module)
        states = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        with nullcontext() if offload is None or states is None else offload.of(states):
            return self.stock(bound(function), *args, **kwargs)


def add_stand_ins(detoured: Iterable[nn.Module], modules: Iterable[nn.Module]) -> None:
    """Called before each pass, because transformers replaces them when it sets up its kernels or checkpointing."""
    for module in detoured:
        if not isinstance(vars(module).get("forward"), Detour):
            vars(module)["forward"] = Detour(module)
    for module in modules:
        name = "checkpoint_fn" if isinstance(module, CheckpointWrapper) else compat.CHECKPOINT_FUNCTION
        if name in vars(module) and not isinstance(vars(module)[name], _Checkpoint):
            vars(module)[name] = _Checkpoint(module, vars(module)[name])


@torch.compiler.disable  # a compiled layer then depends on the row's length, and not on the tree's shape
def tree_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """An `AttentionInterface` function. It notes what it cannot do and carries on, which keeps FSDP's ranks in step."""
    route = kwargs.get(ROUTE_KEY) or _THREAD.route
    assert route is not None and route.attention is not None
    window = kwargs.get("sliding_window")
    softcap = kwargs.get("softcap")
    sinks = kwargs.get("s_aux", kwargs.get("sinks"))
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if sinks is not None and sinks.shape != query.shape[1:2]:
        route.unsupported.add("a sink for each token")
        sinks = None
    route.calls.append((module, Form.of(query, value, sinks, window, softcap)))
    route.unsupported.update(what for name, what in _UNSUPPORTED.items() if kwargs.get(name) is not None)
    if attention_mask is not None:
        route.unsupported.add("a mask of its own")
    if kwargs.get("is_causal") is False or not getattr(module, "is_causal", True):
        route.unsupported.add("both directions")
    options = {"scale": kwargs.get("scaling"), "dropout": kwargs.get("dropout", 0.0)}
    output = route.attention(query, key, value, sinks, window=window, softcap=softcap, **options)
    return output[None], None


AttentionInterface.register(IMPLEMENTATION, tree_attention)


def add_hooks(attention_modules: list[nn.Module]) -> None:
    """For checkpointing that we do not know of. It replays a call's arguments, and so the route that they carry."""
    for module in attention_modules:
        if _enter not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_enter, with_kwargs=True)
            module.register_forward_hook(_leave, with_kwargs=True, always_call=True)


def _enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if ROUTE_KEY in kwargs and compat.selected_attention() is None:
        compat.select_attention(IMPLEMENTATION)
        _THREAD.selected_by = module


def _leave(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> None:
    if _THREAD.selected_by is not None:
        compat.select_attention(None)
        _THREAD.selected_by = None
