"""The same arithmetic in fewer operations: fused LoRA, RMS norms, RoPE and gated MLPs, or else compiled layers.

A small batch on a GPU waits for the host to launch kernels, and on a CPU each elementwise operation is a pass over
memory. The faster methods are in place only while `applied`, which must span a forward pass and its backward pass, so
that a checkpointed layer is recomputed in the same way.
"""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from operator import add
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from prefpad import compat
from prefpad.compat import Forward, with_forwards
from prefpad.engine import liger, lora
from prefpad.engine.liger import Operation

_ROPE = "apply_rotary_pos_emb"
_GATES = {"SiLU": "SwiGLU", "SiLUActivation": "SwiGLU", "GELUTanh": "GeGLU"}  # kernels, by the activation's class
_MODES_WITHOUT_GRAPHS = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}


class KernelCase(NamedTuple):
    """All that decides whether a kernel is right: what it replaces, and its inputs apart from their number of tokens.

    `kind` is the model's RoPE function, or the class of its activation.
    """

    name: str
    kind: object
    sizes: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    device: torch.device


class KernelCall(NamedTuple):
    """A call that the model made. The kernels that may serve it give a gradient for the first two `inputs`."""

    plain: Operation
    inputs: tuple[Tensor, ...]
    candidates: list[Operation]


class LayerKernels:
    """A kernel stands in only for a case on which the self-check has compared it with the model's own code."""

    def __init__(self) -> None:
        self.trusted: dict[KernelCase, Operation] = {}
        self._seen: dict[KernelCase, KernelCall] | None = None

    @contextmanager
    def observed(self) -> Iterator[dict[KernelCase, KernelCall]]:
        """Forgets the trusted kernels, and yields the first call of each case that the model makes inside the block."""
        self.trusted = {}
        self._seen = {}
        try:
            yield self._seen
        finally:
            self._seen = None

    def rope(self, plain: Operation, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for `apply_rotary_pos_emb(q, k, cos, sin)` on one row."""
        if kwargs or [getattr(given, "ndim", None) for given in args] != [4, 4, 3, 3]:
            return plain(*args, **kwargs)
        q, k, cos, sin = args
        if len(cos) != 1 or cos.requires_grad or sin.requires_grad or not q.shape[2] == k.shape[2] == cos.shape[1]:
            return plain(*args)
        width = cos.shape[2]  # most families repeat the table of angles, and some do not
        candidates: list[Operation] = [partial(liger.rope, size) for size in (width, 2 * width) if size <= q.shape[3]]
        return self._run("RoPE", plain, (*q.shape[1::2], *k.shape[1::2], width), KernelCall(plain, args, candidates))

    def gated(self, activation: Operation, name: str, gate: Tensor, up: Tensor) -> Tensor:
        """`activation(gate) * up`. The kernel's backward pass overwrites both, so nothing else may keep them."""
        if compat.has_no_values(gate):  # so that a plan counts the memory that a card would use
            return liger.Gated.apply(lambda a, b: (a, b, torch.empty_like(a)), lambda a, b, grad: (a, b), gate, up)
        call = KernelCall(lambda a, b: activation(a) * b, (gate, up), [partial(liger.gated, name)])
        return self._run(name, type(activation), (gate.shape[-1], up.shape[-1]), call)

    def _run(self, name: str, kind: object, sizes: tuple[int, ...], call: KernelCall) -> Any:
        first = call.inputs[0]
        if first.is_cuda and all(type(tensor) is Tensor for tensor in call.inputs) and first.numel():
            case = KernelCase(name, kind, sizes, tuple(tensor.dtype for tensor in call.inputs), first.device)
            if case in self.trusted:
                return self.trusted[case](*call.inputs)
            if self._seen is not None and case not in self._seen:
                self._seen[case] = call._replace(inputs=tuple(tensor.detach() for tensor in call.inputs))
        return call.plain(*call.inputs)


class Fusions:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.kernels = LayerKernels()

    def applied(self, wanted: bool = True) -> AbstractContextManager[None]:
        return with_forwards(self._methods if wanted else {})

    @cached_property
    def _methods(self) -> dict[nn.Module, Forward]:
        methods: dict[nn.Module, Forward] = {}
        offsets: dict[type, float | None] = {}
        with_rope = {kind: self._with_fused_rope(kind) for kind in set(map(type, self.model.modules()))}
        for module in self.model.modules():
            if lora.is_lora(module):
                methods[module] = partial(lora.lora_forward, module)
            elif (epsilon := _epsilon(module)) is not None:
                if type(module) not in offsets:
                    offsets[type(module)] = _weight_offset(module, epsilon)
                if (offset := offsets[type(module)]) is not None:
                    methods[module] = partial(_rms_norm, module, epsilon, offset)
            elif _is_gated_mlp(module):
                methods[module] = partial(lora.sharing_inputs, module, partial(_gated_mlp, self.kernels))
            elif with_rope[type(module)] or lora.siblings(module):
                methods[module] = partial(lora.sharing_inputs, module, with_rope[type(module)] or type(module).forward)
        return methods

    def _with_fused_rope(self, kind: type) -> Forward | None:
        """The `forward` of an attention class, calling our RoPE."""
        inner = inspect.unwrap(forward := inspect.getattr_static(kind, "forward"))
        if not inspect.isfunction(inner) or _ROPE not in inner.__code__.co_names or _ROPE not in inner.__globals__:
            return None
        return compat.with_globals(forward, {_ROPE: partial(self.kernels.rope, inner.__globals__[_ROPE])})


def compiled_layers(layers: list[nn.Module], options: dict[str, object]) -> dict[nn.Module, Forward]:
    """A compiled `forward` for each layer, with the row's length as a dynamic size. `options` go to `torch.compile`.

    A whole model would be compiled anew for each tree. A layer sees only one row of tokens, since the tree's attention
    runs outside its graphs, and all layers of a class share those graphs.
    """
    settings: dict[str, Any] = {**options, "dynamic": True, "fullgraph": False}
    classes = {type(layer) for layer in layers}
    graphs = {kind: torch.compile(compat.forward_without_checkpointing(kind), **settings) for kind in classes}

    def run(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return graphs[type(layer)](layer, *args, **kwargs)

    return {layer: partial(_checkpointed, run, layer) for layer in layers}


def without_cuda_graphs(options: dict[str, Any]) -> dict[str, Any]:
    """The nearest options for `torch.compile` that record none. Each length of a row would need its own, too.

    >>> without_cuda_graphs({"backend": "inductor", "mode": "max-autotune"})
    {'backend': 'inductor', 'mode': 'max-autotune-no-cudagraphs'}
    """
    changed = dict(options)
    if options.get("backend") == "cudagraphs":
        changed["backend"] = "aot_eager"
    if options.get("mode") in _MODES_WITHOUT_GRAPHS:
        changed["mode"] = _MODES_WITHOUT_GRAPHS[options["mode"]]
    if options.get("options", {}).get("triton.cudagraphs"):
        changed["options"] = {**options["options"], "triton.cudagraphs": False}
    return changed


def _checkpointed(run: Forward, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The checkpoint stays outside the compiled code, which a break in its graph would otherwise send back to eager."""
    if kwargs.get("use_cache"):  # generation, whose shapes are its own
        return type(layer).forward(layer, *args, **kwargs)
    if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled() and compat.checkpoints_in_forward():
        return compat.checkpoint_function(layer)(partial(run, layer, **kwargs), *args)
    return run(layer, *args, **kwargs)


def _is_gated_mlp(module: nn.Module) -> bool:
    """Whether its `forward` is `down(act(gate(x)) * up(x))` and reads nothing else, found by trying it on integers."""
    if type(getattr(module, "act_fn", None)).__name__ not in _GATES:
        return False
    parts = SimpleNamespace(gate_proj=partial(add, 1), up_proj=partial(add, 3), down_proj=partial(add, 7))
    parts.act_fn = lambda x: x**2
    forward: Forward = type(module).forward
    try:
        return forward(parts, 10) == 11**2 * 13 + 7
    except (AttributeError, TypeError):
        return False


def _gated_mlp(kernels: LayerKernels, mlp: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    gate = mlp.gate_proj
    up = mlp.up_proj
    activation = mlp.act_fn
    # A hook or an adapter of another kind may keep the outputs that the kernel overwrites.
    known = all(lora.is_lora(layer) or lora.is_bare(layer) for layer in (gate, up))
    name = _GATES.get(type(activation).__name__)
    if kwargs or len(args) != 1 or name is None or not known or any(map(lora.is_hooked, (gate, up, activation))):
        return type(mlp).forward(mlp, *args, **kwargs)
    return mlp.down_proj(kernels.gated(activation, name, gate(*args), up(*args)))


def _epsilon(module: nn.Module) -> float | None:
    """None unless the module looks like an RMS norm with one weight for each channel."""
    shapes = {name: parameter.ndim for name, parameter in module.named_parameters(recurse=False)}
    if not type(module).__name__.endswith("RMSNorm") or shapes != {"weight": 1}:
        return None
    return getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)


def _weight_offset(module: Any, epsilon: float) -> float | None:
    """What the norm adds to its weight (Gemma adds 1), found by trying it. None if it does anything else."""
    random = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(*rows, module.weight.shape[0], generator=random) for rows in ((1, 2), ()))
    x[0, 0] *= epsilon**0.5  # so that epsilon counts
    stand_in = object.__new__(type(module))  # the real weight may be sharded
    vars(stand_in).update(vars(module), _parameters={"weight": weight})
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            found = type(module).forward(stand_in, x)
            fits = (k for k in (0.0, 1.0) if torch.allclose(found, F.rms_norm(x, weight.shape, weight + k, epsilon)))
            return next(fits, None)
    except (RuntimeError, TypeError):  # it takes a gate, or runs only on a GPU
        return None


def _rms_norm(module: Any, epsilon: float, offset: float, *args: Any, **kwargs: Any) -> Tensor:
    weight = module.weight
    # Adding 1 to a weight in half precision would round it, and families differ in the dtype of a mixed result.
    if kwargs or len(args) != 1 or args[0].dtype != weight.dtype or (offset and weight.dtype != torch.float32):
        return type(module).forward(module, *args, **kwargs)
    x = args[0]
    weight = weight + offset if offset else weight
    with torch.autocast(x.device.type, enabled=False):
        if x.device.type == "cpu" and x.dtype == torch.float32 and not weight.requires_grad:
            return _FrozenRmsNorm.apply(x, weight, epsilon)
        return F.rms_norm(x, weight.shape, weight, epsilon)


class _FrozenRmsNorm(torch.autograd.Function):
    """PyTorch fuses the norm on CUDA alone. This makes half as many passes over memory as autograd's version."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight, inverse = ctx.saved_tensors
        scaled = (grad * weight).mul_(inverse)
        along = torch.linalg.vecdot(scaled, x)[..., None].mul_(inverse.square())
        return scaled.addcmul_(x, along, value=-1 / x.shape[-1]), None, None
