"""The self-check: each layout against every sequence scored alone, on the user's own model and device.

It also compares one sequence's gradient by the input of the model's last layers. No weight gets a gradient, and only a
few layers need memory. However weakly one branch leaks into another, the gradient off the sequence's path is not 0.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from prefpad import compat, ranks
from prefpad.collate.pad import positions
from prefpad.core.groups import Sample
from prefpad.core.paths import lay_out
from prefpad.engine.attention import Kernels, products_are_faster
from prefpad.engine.check import support
from prefpad.engine.check.kernel import checked_kernels, checked_layer_kernels, head_fault
from prefpad.engine.flash import find_varlen
from prefpad.engine.fusions import KernelCall, KernelCase
from prefpad.engine.heads import Alone, TokenHead
from prefpad.engine.logprobs import chunked_head
from prefpad.engine.memory.free import is_out_of_memory
from prefpad.engine.passes import Pass, pad_right, upload
from prefpad.engine.scorer import Layout, Scorer
from prefpad.models.precision import compute_dtype, uses_tf32
from prefpad.models.weights import is_managed

T = TypeVar("T")

# The mean difference allowed: a share of the scores' own spread, plus a constant. Rounding grows with both.
_TOLERANCE = {torch.bfloat16: (0.06, 0.01), torch.float16: (0.015, 0.003), torch.float32: (5e-5, 1e-5)}
_NOISE_ALLOWED = 3  # as a multiple of how far one rounding of the embeddings moves this model's scores
LEAST_LAYERS = 4
_MOST_LAYERS = 8
# The relative error allowed at the median token, which a few tokens that rounding sends to another expert do not move.
GRADIENT_TOLERANCE = {torch.bfloat16: 0.3, torch.float16: 0.08, torch.float32: 2e-3}
_LEAK = 1e-5


@dataclass(frozen=True)
class Difference:
    """How far a layout's scores lie from those of the sequences alone, and what is wrong with its gradients."""

    largest: float
    mean: float
    allowed: float
    gradient_fault: str | None = None

    @property
    def ok(self) -> bool:
        return self.mean <= self.allowed and self.gradient_fault is None  # False for NaN


@dataclass
class Verdict:
    """The layout that will be used, why it is not the packed one, and how near it came.

    `detail` is a sentence on how the layout serves this model's layers, or is empty.
    """

    layout: Layout
    reason: str | None = None
    detail: str = ""
    difference: Difference = Difference(np.nan, np.nan, np.nan)  # a forecast measures nothing
    notes: list[str] = field(default_factory=list)
    training_fault: str | None = None  # why the engine must not train this model in any layout

    def __str__(self) -> str:
        return in_training(self.layout, self.reason, self.detail)


def in_training(layout: Layout, reason: str | None, detail: str) -> str:
    how = "packed" if layout is Layout.PACKED else f"padded on the right: {reason}"
    return f"Training will be {how}. {detail}".strip()


class SelfCheck:
    """Compares each layout with the sequences scored alone, without fused operations. All ranks run it, and agree."""

    def __init__(self, scorer: Scorer, samples: Sequence[Sample]) -> None:
        self.scorer = scorer
        self.samples = samples
        self.device = scorer.device
        with scorer.autocast():
            self.dtype = compute_dtype(scorer.base, self.device)
        tf32 = self.dtype == torch.float32 and self.device.type != "cpu" and uses_tf32()
        self.precision = torch.float16 if tf32 else self.dtype
        shares = not support.needs_own_forward(scorer) and not support.obstacle_to_sharing(scorer)
        self._layer = _watched_layer(scorer) if shares else None
        # The gradient is that of the row with the most ancestors, which a leak along the packed row would reach.
        paths = Pass.of(samples).tree.paths
        longest = max(map(len, paths))
        self._row = max(range(len(paths)), key=lambda row: (len(paths[row]) > longest // 2, paths[row][-1]))
        self._gradient: Tensor | None = None
        self._noise: float | None = None
        self._errors: dict[Layout, str] = {}
        with _without_dropout(scorer):
            alone = [
                self._alone_with_gradient(row) if number == self._row else self._alone(row)
                for number, row in enumerate(samples)
            ]
        self.alone = torch.cat([found.values.detach().cpu() for found in alone])
        self._logit_size = np.nan_to_num([found.logit_size for found in alone], posinf=0).max().item()

    def choose(self, against_packing: str | None = None) -> Verdict:
        """Set the scorer to the fastest layout that is right. If none is, the verdict's difference is not `ok`."""
        scorer = self.scorer
        notes = list[str]()
        triton_works = self._choose_head(notes)
        native = support.needs_own_forward(scorer)
        unshared = native or against_packing or support.obstacle_to_sharing(scorer)
        reason = unshared or support.obstacle_to_packing(scorer)
        if reason is None:
            with scorer.fusions.kernels.observed() as calls:
                difference, reason = self._try(Layout.PACKED)
            if difference is not None:
                difference = self._choose_kernels(difference, notes)
                difference = self._choose_layer_kernels(calls if triton_works else {}, difference, notes)
                return Verdict(Layout.PACKED, None, support.packed_detail(scorer), difference, notes)
        if unshared is None and (difference := self._try(Layout.UNFOLDED)[0]) is not None and scorer.keep_shared():
            return Verdict(Layout.UNFOLDED, reason, support.UNFOLDED_DETAIL, difference, notes)
        if native is None and (difference := self._try(Layout.PADDED)[0]) is not None:
            return Verdict(Layout.PADDED, reason, difference=difference, notes=notes)
        difference = self._allow_for_noise(self.measure(Layout.NATIVE))
        if native is None and difference.ok:
            cause = self._errors.get(Layout.PADDED, support.OWN_HEAD)
            reason = unshared or cause
            notes.append(f"{cause[0].upper()}{cause[1:]}, so whole logits are kept, which takes more memory.")
        return Verdict(Layout.NATIVE, reason, difference=difference, notes=notes)

    def measure(self, layout: Layout, kernels: Kernels | None = None) -> Difference:
        self.scorer.use(layout, kernels)
        work = Pass.of(self.samples)
        with _without_dropout(self.scorer), self.scorer.fusions.applied(layout is Layout.PACKED):
            run = partial(self.scorer.run, work)
            if self._layer is None or self._gradient is None or layout not in (Layout.PACKED, Layout.UNFOLDED):
                return self._compare(run().values)
            sizes = self.scorer.head.sizes(self.samples).tolist()
            scores, gradient = _with_gradient(self._layer, run, lambda scores: scores.values.split(sizes)[self._row])
        difference = self._compare(scores.values.detach())
        tree = work.tree
        size = len(tree.input_ids)
        slots = np.arange(size)[None] if layout is Layout.PACKED else lay_out([tree.paths])[0][0].slots
        if gradient is None or (found := _by_token(gradient, slots.shape)) is None:
            return difference
        found = found.new_zeros(size, found.shape[1]).index_add_(0, torch.from_numpy(slots).view(-1), found)
        fault = _gradient_fault(found, self._gradient, tree.paths[self._row], self.precision)
        return replace(difference, gradient_fault=fault)

    def measure_left(self) -> Difference | None:
        """The model's own forward pass on a batch padded on the left, as `PrefPadCollator` would make it."""
        if any(sample.images for sample in self.samples):  # the collator pads such a batch on the right
            return None
        with _without_dropout(self.scorer):
            found = plain_call(self.scorer, self.samples, left=True)
        return None if found is None else self._compare(found)

    def _try(self, layout: Layout, kernels: Kernels | None = None) -> tuple[Difference | None, str | None]:
        """The layout's difference if it is right on every rank, or else the reason not to use it."""
        try:
            difference = self.measure(layout, kernels)
            reason = support.obstacle_seen(self.scorer) if layout is Layout.PACKED else None
        except Exception as error:  # whatever a model that is not built for this may raise
            if is_out_of_memory(error):
                raise
            reason = self._errors[layout] = f"a {layout} pass raised {type(error).__name__}: {error}"
        if ranks.everywhere(reason is None):
            difference = difference if kernels and kernels.products else self._allow_for_noise(difference)
            if not difference.mean <= difference.allowed:
                reason = f"{layout} scores differ from unpacked ones by up to {difference.largest:.3g}"
            elif difference.gradient_fault:
                reason = f"in a {layout} pass, {difference.gradient_fault}"
            if ranks.everywhere(reason is None):
                return difference, None
        return None, reason or f"the {layout} pass failed its check on another rank"

    def _choose_head(self, notes: list[str]) -> bool:
        """TRL's head is tried apart, or its error would be blamed on each layout in turn. False if it has failed."""
        head = self.scorer.head
        if not isinstance(head, TokenHead) or head.kernel is chunked_head or self.device.type == "cpu":
            return True
        if (fault := head_fault(head.kernel, self.device, self.dtype)) is not None:
            self.scorer.head = TokenHead(chunked_head)
            notes.append(f"TRL's Triton head {fault}. So prefpad's own head is used, and no other Triton kernel.")
        return fault is None

    def _choose_kernels(self, with_sdpa: Difference, notes: list[str]) -> Difference:
        """A faster kernel is taken on every rank or on none, because under FSDP a pass is made of collective calls."""
        kernels = Kernels()
        route = self.scorer.last_route
        if route and route.calls and (varlen := find_varlen(self.device, self.dtype)) is not None:
            kernels, faults = checked_kernels(varlen, (form for _, form in route.calls), self.device, self.dtype)
            notes += faults
        elif route and route.calls:
            kernels = Kernels(products=products_are_faster(self.device, self.dtype))
        if not ranks.everywhere(kernels != Kernels()):
            return with_sdpa
        difference, reason = self._try(Layout.PACKED, kernels)
        if difference is not None:
            return difference
        # Products round attention scores to bf16, which is too coarse for a model with very large scores.
        notes.append(f"With {kernels}, {reason}. The slower SDPA is used.")
        self.scorer.use(Layout.PACKED)
        return with_sdpa

    def _choose_layer_kernels(
        self, calls: dict[KernelCase, KernelCall], plain: Difference, notes: list[str]
    ) -> Difference:
        """RoPE and the gated activation: each alone on the `calls` that the model made, and then all in the model."""
        kernels = self.scorer.fusions.kernels
        kernels.trusted, faults = checked_layer_kernels(calls)
        notes += faults
        if ranks.everywhere(not kernels.trusted):
            return plain
        difference, reason = self._try(Layout.PACKED, self.scorer.kernels)
        if difference is not None:
            return difference
        notes.append(f"With Liger's kernels, {reason}. The plain layers are used.")
        kernels.trusted = {}
        return plain

    def _allow_for_noise(self, difference: Difference) -> Difference:
        """Some models magnify rounding, as when it sends a token to another expert. That is no fault of a layout."""
        if self._noise is not None or ranks.everywhere(difference.mean <= difference.allowed):
            return difference
        random = torch.Generator().manual_seed(0)
        step = torch.finfo(self.precision).eps

        def nudge(module: nn.Module, args: object, states: Tensor) -> Tensor:
            return (states * (1 + step * torch.randn(states.shape, generator=random)).to(states.device)).to(states)

        with _without_dropout(self.scorer), self.scorer.base.get_input_embeddings().register_forward_hook(nudge):
            nudged = torch.cat([self._alone(row).values.cpu() for row in self.samples])
        self._noise = (nudged - self.alone).abs().nan_to_num(posinf=0).mean().item()
        return replace(difference, allowed=max(difference.allowed, _NOISE_ALLOWED * self._noise))

    def _alone(self, row: Sample) -> Alone:
        with self.scorer.autocast():
            return self.scorer.head.alone(self.scorer.model, row, self.device)

    def _alone_with_gradient(self, row: Sample) -> Alone:
        """Where the model itself has no usable gradient, as with kernels for inference, scores alone are compared."""
        if self._layer is None:
            return self._alone(row)
        try:
            alone, gradient = _with_gradient(self._layer, partial(self._alone, row), lambda alone: alone.values)
        except Exception:  # if the forward pass is at fault, it raises again
            alone = self._alone(row)
            gradient = None
        gradient = None if gradient is None else _by_token(gradient, (1, len(row.ids)))
        self._gradient = (
            gradient if ranks.everywhere(gradient is not None and bool(gradient.isfinite().all())) else None
        )
        return alone

    def _compare(self, values: Tensor) -> Difference:
        """A score that overflows even alone, as random tokens can make it in fp16, says nothing of the layout."""
        finite = self.alone.isfinite() if self.alone.isfinite().sum() > 1 else torch.ones_like(self.alone).bool()
        gaps = (values.float().cpu() - self.alone)[finite].abs()
        share, constant = _TOLERANCE[self.precision]
        # GPT-2's logits lie near -100, where bf16 takes steps of 0.5.
        constant += torch.finfo(self.dtype).eps / 4 * self._logit_size
        allowed = max(
            share * self.scorer.head.spread(self.alone[finite]) + constant, _NOISE_ALLOWED * (self._noise or 0)
        )
        return Difference(gaps.max().item(), gaps.mean().item(), allowed)


def plain_call(scorer: Scorer, samples: Sequence[Sample], *, left: bool = False) -> Tensor | None:
    """The scores from an ordinary call with a padded batch. None for a model whose logits do not line up with it."""
    if scorer.base.config.is_encoder_decoder or scorer.virtual_tokens:
        return None
    step = -1 if left else 1
    ids, real = (array[:, ::step] for array in pad_right([sample.ids[::step] for sample in samples], scorer.pad_id))
    slots = [number * len(row) + np.flatnonzero(row) for number, row in enumerate(real)]
    arrays = (ids, real, positions(real), *scorer.head.indices(scorer.config, samples, slots))
    input_ids, mask, position_ids, *indices = upload(scorer.device, *arrays)
    shifted = {"position_ids": position_ids} if left else {}
    with scorer.autocast():
        output = scorer.model(input_ids=input_ids, attention_mask=mask, use_cache=False, **shifted)
        return scorer.head.from_logits(output.logits, indices).values


@contextmanager
def _without_dropout(scorer: Scorer) -> Iterator[None]:
    """Turns off dropout and gradients. A mixer keeps its mode, because the mode decides which kernel it uses."""
    with compat.training_only(scorer.model, scorer.mixers), torch.no_grad():
        yield


def _watched_layer(scorer: Scorer) -> nn.Module | None:
    """A late layer from which on every kind of layer still occurs. None if we may not run a backward pass."""
    layers = scorer.text_layers
    if is_managed(scorer.base) or not layers or torch.is_inference_mode_enabled():
        return None
    kinds = list(getattr(scorer.config, "layer_types", None) or [None])[::-1]
    count = min(max(LEAST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)), _MOST_LAYERS)
    return layers[-count:][0]


def _with_gradient(layer: nn.Module, run: Callable[[], T], score: Callable[[T], Tensor]) -> tuple[T, Tensor | None]:
    """What `run` returns, and the gradient of its `score` by the hidden states that enter `layer`, token by token."""
    leaves: list[Tensor] = []

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        states = args[0] if args else kwargs.get("hidden_states")
        if leaves or not isinstance(states, Tensor):
            return None
        torch.set_grad_enabled(True)
        leaves.append(states.detach().requires_grad_())
        states = leaves[0].clone()
        return ((states, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": states})

    with torch.no_grad():
        with layer.register_forward_pre_hook(enter, with_kwargs=True):
            result = run()
        if not leaves:
            return result, None
        (gradient,) = torch.autograd.grad(score(result).sum(), leaves)
    return result, gradient.float().cpu()


def _by_token(gradient: Tensor, shape: tuple[int, int]) -> Tensor | None:
    """A row for each slot of a batch of that `shape`. Gemma 3n stacks several streams in front of the batch."""
    if gradient.shape[:2] != shape and gradient.shape[1:3] == shape:
        gradient = gradient.movedim(0, 2)
    return gradient.flatten(0, 1).flatten(1) if gradient.shape[:2] == shape else None


def _gradient_fault(found: Tensor, alone: Tensor, path: np.ndarray, dtype: torch.dtype) -> str | None:
    """`found` has a row for each of the tree's slots, and `alone` one for each slot of the sequence's `path`."""
    slots = torch.from_numpy(path)
    sizes = alone.norm(dim=1)
    if not found.index_fill(0, slots, 0).norm() <= _LEAK * alone.norm():
        return "a sequence's gradient reaches tokens of other sequences"
    errors = ((found[slots] - alone).norm(dim=1) / sizes)[sizes > 1e-3 * sizes.max()]
    error = errors.median().item() if len(errors) else 0.0
    return (
        None
        if error <= GRADIENT_TOLERANCE[dtype]
        else f"gradients differ from those of a sequence alone by {error:.1%}"
    )
