"""PEFT's LoRA layers in fewer operations. Matrix products scale and add in place, and layers share an input's product.

Layers that read one input, such as q, k and v, are all computed when the first is called. The others find their outputs
in a record that belongs to one call of their parent on one thread. Any layer that is not plain LoRA runs as it is.
"""

import sys
import threading
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from prefpad.compat import Forward

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class _Adapter(NamedTuple):
    """A plain LoRA layer, taken apart. `dropout` is None if it does nothing, and `dtype` is that of the products."""

    base: nn.Module
    a: Tensor
    b: Tensor
    scale: float
    dropout: nn.Module | None
    dtype: torch.dtype
    frozen: bool  # whether the base layer multiplies the adapter's own input by a constant, in that dtype

    @property
    def form(self) -> tuple[object, ...]:
        return self.a.shape, self.a.dtype, self.a.device, self.dtype, self.frozen


class _ParentCall(threading.local):
    def __init__(self) -> None:
        self.uncalled: list[nn.Module] = []
        self.ready: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # a layer's input and output


_CALL = _ParentCall()


def is_lora(module: object) -> bool:
    """PEFT's own layers around a linear or a 4-bit one."""
    return _is(module, "peft.tuners.lora.layer", "Linear") or _is(module, "peft.tuners.lora.bnb", "Linear4bit")


def is_bare(linear: nn.Module) -> bool:
    """Whether calling it would do nothing but multiply."""
    return type(linear) is nn.Linear and _runs_as_it_is(linear)


def is_hooked(module: nn.Module) -> bool:
    """FSDP, ZeRO and offloading all work through hooks."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def siblings(parent: nn.Module) -> list[nn.Module]:
    """The LoRA layers of a module that are named as those that read one input."""
    parts = {name: part for name, part in parent.named_children() if is_lora(part)}
    found = ([parts[name] for name in names if name in parts] for names in _SIBLINGS)
    return next((layers for layers in found if len(layers) > 1), [])


def sharing_inputs(parent: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Call the parent's `forward`, with its `siblings` computed together."""
    before = _CALL.uncalled, _CALL.ready
    _CALL.uncalled = [layer for layer in siblings(parent) if not is_hooked(layer)]
    _CALL.ready = {}
    try:
        return forward(parent, *args, **kwargs)
    finally:
        _CALL.uncalled, _CALL.ready = before


def lora_forward(layer: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    adapter = None if args or kwargs else _taken_apart(layer, x)
    given, output = _CALL.ready.pop(layer, (None, x))
    if adapter is None:
        return type(layer).forward(layer, x, *args, **kwargs)
    if given is x:
        return output
    group = {layer: adapter}
    if layer in _CALL.uncalled and _can_share(adapter):
        found = ((other, _taken_apart(other, x)) for other in _CALL.uncalled if other is not layer)
        group |= {other: its for other, its in found if its and _can_share(its) and its.form == adapter.form}
    _CALL.uncalled = [other for other in _CALL.uncalled if other not in group]
    output, *others = _adapted(x, list(group.values()))
    _CALL.ready.update({other: (x, its) for other, its in zip(list(group)[1:], others, strict=True)})
    return output


def _is(module: object, home: str, name: str) -> bool:
    """A model that holds such a module has imported its class."""
    return type(module) is getattr(sys.modules.get(home), name, None)


def _runs_as_it_is(module: nn.Module) -> bool:
    return not is_hooked(module) and "forward" not in vars(module)


def _owns_output(base: nn.Module) -> bool:
    """Whether nothing else sees or keeps the base layer's output, so that we may add to it."""
    return (type(base) is nn.Linear or _is(base, "bitsandbytes.nn.modules", "Linear4bit")) and _runs_as_it_is(base)


def _can_share(adapter: _Adapter) -> bool:
    """With dropout, each layer has an input of its own."""
    return adapter.dropout is None and _owns_output(adapter.base)


def _taken_apart(layer: Any, x: Tensor) -> _Adapter | None:
    names = layer.active_adapters
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(names) != 1 or names[0] not in layer.lora_A:
        return None
    (name,) = names
    kind = x.device.type
    down = layer.lora_A[name]
    up = layer.lora_B[name]
    dropout = layer.lora_dropout[name]
    mixed = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if mixed else x.dtype
    # Without autocast, PEFT computes an fp32 adapter in fp32 whatever the model's dtype.
    if not (is_bare(down) and is_bare(up)) or up.bias is not None or not (mixed or down.weight.dtype == dtype):
        return None
    base = layer.base_layer
    dropout = dropout if dropout.training and getattr(dropout, "p", 0) else None
    frozen = dropout is None and _owns_output(base)
    frozen = frozen and not any(p is not None and p.requires_grad for p in (base.weight, base.bias))
    frozen = frozen and (type(base) is nn.Linear or base.compute_dtype == x.dtype == dtype)
    return _Adapter(base, down.weight, up.weight, layer.scaling[name], dropout, dtype, frozen)


def _adapted(x: Tensor, adapters: list[_Adapter]) -> list[Tensor]:
    """The outputs of layers of one `form`."""
    first = adapters[0]
    starts = []
    if not first.frozen:
        starts = [(base(x) if _owns_output(base) else base(x).clone()).flatten(0, -2) for base, *_ in adapters]
    rows = (x if first.dropout is None else first.dropout(x)).to(first.dtype).flatten(0, -2)
    weights = chain((adapter.a for adapter in adapters), (adapter.b for adapter in adapters))
    return [output.unflatten(0, x.shape[:-1]) for output in _WithLora.apply(rows, adapters, *weights, *starts)]


class _WithLora(torch.autograd.Function):
    """`base(x) + scale * x @ a.T @ b.T` for each of several layers. `tensors` holds each a, and then each b.

    Bases that are not `frozen` have run already. Their outputs follow in `tensors`, and are overwritten.
    The adapters are cast again in the backward pass, which is one launch, and so no copy of them is kept.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: list[_Adapter], *tensors: Tensor) -> tuple[Tensor, ...]:
        count = len(layers)
        ctx.scales = [layer.scale for layer in layers]
        adapters = tensors[: 2 * count]
        starts = tensors[2 * count :]
        frozen = [] if starts else [_base_product(layer.base, x) for layer in layers]
        outputs = [start.detach() for start in starts or [product for product, _, _ in frozen]]
        a, ups = _stacked(adapters, x.dtype)
        low = x @ a.T
        for output, part, b, scale in zip(outputs, low.chunk(count, 1), ups, ctx.scales, strict=True):
            if output.dtype == x.dtype:
                output.addmm_(part, b.T, alpha=scale)
            else:  # a 4-bit layer answers in its input's dtype, even under autocast
                output.add_(part @ b.T, alpha=scale)
        ctx.quantization = [state for _, _, state in frozen]
        ctx.save_for_backward(x, low, *adapters, *(weight for _, weight, _ in frozen))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        x, low, *saved = ctx.saved_tensors
        count = len(given)
        grads = [grad.to(x.dtype) for grad in given]
        adapters = saved[: 2 * count]
        weights = saved[2 * count :]
        a, ups = _stacked(adapters, x.dtype)
        d_low = torch.empty_like(low)
        d_ups = []
        d_x = None
        parts = zip(grads, ups, ctx.scales, low.chunk(count, 1), d_low.chunk(count, 1), strict=True)
        for grad, b, scale, part, d_part in parts:
            d_part.addmm_(grad, b, beta=0, alpha=scale)
            d_ups.append(torch.empty_like(b).addmm_(grad.T, part, beta=0, alpha=scale))
        if ctx.needs_input_grad[0]:
            d_x = d_low @ a
            for grad, weight, state in zip(grads, weights, ctx.quantization, strict=False):
                d_x.addmm_(grad, weight if state is None else _dequantized(weight, state).to(x.dtype))
        d_adapters = _cast([*(d_low.T @ x).chunk(count), *d_ups], adapters[0].dtype)
        return d_x, None, *d_adapters, *(() if weights else given)


def _base_product(base: Any, x: Tensor) -> tuple[Tensor, Tensor, object]:
    """A frozen layer's output, the weight that it multiplied by, and how that weight is quantized."""
    if type(base) is not nn.Linear:
        return base(x), base.weight, base.weight.quant_state  # under FSDP, the call gives the weight its state back
    weight = base.weight.to(x.dtype)
    return F.linear(x, weight, None if base.bias is None else base.bias.to(x.dtype)), weight, None


def _dequantized(weight: Tensor, state: object) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data.view(-1, 1), state)


def _stacked(adapters: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """Every a in one matrix, and each b."""
    cast = _cast(adapters, dtype)
    count = len(adapters) // 2
    return torch.cat(cast[:count]) if count > 1 else cast[0], cast[count:]


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """All of them in one launch."""
    if all(tensor.dtype == dtype for tensor in tensors):
        return list(tensors)
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies
