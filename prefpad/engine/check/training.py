"""One small training step, on the engine and by plain calls of the model with padded micro-batches.

A new adapter adds nothing and a new scale is 1, so an untrained model hides what the engine would get wrong later.
The trial step therefore runs on `perturbed` weights, and with the added layers in training mode.
`without_a_trace` puts back whatever else the checks change: the random generators, and the state of those layers.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from prefpad import compat, ranks
from prefpad.core.groups import Sample
from prefpad.engine.check.layout import GRADIENT_TOLERANCE, plain_call
from prefpad.engine.check.support import unfamiliar_adapter
from prefpad.engine.passes import Pass, RandomState
from prefpad.engine.scorer import Layout, Scorer
from prefpad.models.weights import is_managed, local_part, reshard

_NOISE = 0.01
_MOST_COPIED = 1 << 20  # a weight with more elements gets noise only if it is constant, and so needs no copy
_SAMPLES = 4099  # elements compared in each gradient; a prime, so that they do not fall in one column
_GROSS_ERROR = 0.7


def training_fault(scorer: Scorer, samples: list[Sample], allowed: float, dtype: torch.dtype) -> str | None:
    """Why the engine would not train this model as plain calls do, or None. All ranks run it, and agree on the result.

    `allowed` is the mean difference between scores that rounding to `dtype` explains.
    """
    model = scorer.model
    adapter = unfamiliar_adapter(scorer.model)
    if is_managed(model):
        return adapter and f"{adapter} cannot be checked under ZeRO-3 or FSDP1"

    def plain() -> Tensor:
        found = []
        for batch in (samples[:2], samples[2:]):
            if (scores := plain_call(scorer, batch)) is not None:
                found.append(scores)
                continue
            with scorer.autocast():
                found += [scorer.head.alone(model, row, scorer.device).values for row in batch]
        return torch.cat(found)

    def together() -> Tensor:
        return scorer.run(Pass.of(samples)).values

    added = _added_modules(model)
    with perturbed(model), compat.training_only(model, {*added, *scorer.mixers}):
        generators = RandomState.of(scorer.device)
        layers = _LayerState(added)
        expected, expected_gradients = _step(model, plain)
        if not ranks.everywhere(not layers.changed()):
            return f"{adapter or 'a layer'} keeps state from one batch to the next"
        draws = not ranks.everywhere(RandomState.of(scorer.device) == generators)  # a layer may not use what it draws
        if draws and not ranks.everywhere(torch.equal(_step(model, plain)[0], expected)):
            return f"{adapter or 'a layer'} adds noise in each call"
        with scorer.fusions.applied(scorer.layout is Layout.PACKED):
            found, gradients = _step(model, together)
    gap = (found - expected)[expected.isfinite()].abs().mean().item()
    # Rounding can send a token to another expert, so a familiar adapter's gradients are only checked for gross errors.
    fault = _gradient_fault(gradients, expected_gradients, GRADIENT_TOLERANCE[dtype] if adapter else _GROSS_ERROR)
    fault = f"scores differ by {gap:.2g}" if gap > 2 * allowed else fault
    if ranks.everywhere(fault is None):
        return None
    return f"a trial step on the engine differs from plain calls: {fault or 'another rank found that'}"


def _step(model: nn.Module, scores: Callable[[], Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """The scores, and a sample of each gradient that they give. No weight keeps one, and no optimizer's hook runs."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with torch.enable_grad():
        values = scores().float()
        loss = values @ torch.linspace(0.5, 1.5, len(values), device=values.device) / len(values)
    if not loss.requires_grad or not trained:
        gradients = []
    elif isinstance(model, FSDPModule):  # it makes the gradients of its shards only in a full backward pass
        loss.backward()
        gradients = [weight.grad for weight in trained.values()]
        model.zero_grad()
    else:
        gradients = list(torch.autograd.grad(loss, list(trained.values()), allow_unused=True))
    reshard(model)
    flat = {name: local_part(g).flatten() for name, g in zip(trained, gradients, strict=False) if g is not None}
    return values.detach().cpu(), {name: g[:: len(g) // _SAMPLES + 1].float().cpu() for name, g in flat.items()}


def _gradient_fault(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> str | None:
    usable = {name: gradient for name, gradient in expected.items() if 0 < gradient.norm() < torch.inf}
    if skipped := [name for name in usable if name not in found and "expert" not in name]:
        return f"{skipped[0]} gets no gradient"
    comparable = (name for name in usable if name in found and found[name].shape == usable[name].shape)
    errors = [((found[name] - usable[name]).norm() / usable[name].norm()).item() for name in comparable]
    error = np.quantile(errors, 0.75) if errors else 0.0  # a few gradients are all rounding, such as a key's bias
    return f"gradients differ by {error:.1%}" if error > tolerance else None


@contextmanager
def perturbed(model: nn.Module) -> Iterator[None]:
    """Seeded noise on the trainable weights. Afterwards each has exactly its own values again."""
    reshard(model)
    generator = torch.Generator().manual_seed(0)
    originals = list[tuple[Tensor, Tensor]]()
    try:
        trained = [] if is_managed(model) else [weight for weight in model.parameters() if weight.requires_grad]
        for weight in (local_part(weight).data for weight in trained):
            constant = weight.numel() > 0 and bool(weight.amin() == weight.amax())
            if constant or 0 < weight.numel() <= _MOST_COPIED:
                originals.append((weight, weight.amin() if constant else weight.to("cpu", copy=True)))
                noise = torch.randn(weight.shape, generator=generator).to(weight)
                weight += _NOISE * noise * (1 if constant else weight.std())
        yield
    finally:
        reshard(model)
        for weight, original in originals:
            weight.copy_(original)


def _added_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that an adapter or the user has added. Dropout and quantized layers are left out."""
    known = ("transformers.", "bitsandbytes.", "torch.nn.modules.dropout")
    return [module for module in model.modules() if not type(module).forward.__module__.startswith(known)]


class _LayerState:
    """A snapshot of some modules' buffers, counters, flags and generators."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._holders = [holder for module in modules for holder in _holders(module)]
        plain = int | float | list | Tensor | torch.Generator | None
        self._values = [{name: v for name, v in own.items() if isinstance(v, plain)} for own in self._holders]
        found = [value for own in self._values for value in own.values()]
        self._tensors = {tensor: tensor.detach().clone() for tensor in found if type(tensor) is Tensor}
        self._generators = {source: source.get_state() for source in found if isinstance(source, torch.Generator)}

    def changed(self) -> bool:
        def differs(now: object, before: object) -> bool:
            if type(before) is not Tensor or not isinstance(now, Tensor):
                return now is not before and not (isinstance(now, int | float) and now == before)
            return not torch.equal(now.to_dense().nan_to_num(), self._tensors[before].to_dense().nan_to_num())

        pairs = zip(self._holders, self._values, strict=True)
        return any(differs(holder.get(name), value) for holder, own in pairs for name, value in own.items())

    def restore(self) -> None:
        for holder, own in zip(self._holders, self._values, strict=True):
            holder.update(own)
        for tensor, values in self._tensors.items():
            tensor.data.copy_(values)
        for generator, state in self._generators.items():
            generator.set_state(state)


def _holders(module: nn.Module) -> Iterator[dict[str, object]]:
    """A module keeps state in its attributes, in dicts such as that of its buffers, or in a helper of its package."""
    yield vars(module)
    package = type(module).__module__.partition(".")[0]
    for name, value in vars(module).items():
        if type(value) is dict and name != "_parameters":
            yield value
        elif package != "torch" and type(value).__module__.partition(".")[0] == package:
            yield getattr(value, "__dict__", {})


@contextmanager
def without_a_trace(model: nn.Module) -> Iterator[None]:
    """Afterwards, every random generator and the state of the added modules are as they were."""
    layers = _LayerState(_added_modules(model))
    pythons = random.getstate()
    numpys = np.random.get_state()
    try:
        with torch.random.fork_rng({weight.device for weight in model.parameters() if weight.is_cuda}):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        layers.restore()
