"""What a run would do on some hardware: the trainer's plan for that much memory, applied to the run's own batches."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.modeling_layers import GradientCheckpointingLayer

from prefpad.collate.pad import round_up
from prefpad.core.groups import COMPARISONS, Group, Sample, samples_of
from prefpad.core.tree import Size, Slots
from prefpad.encode.images import ImageEncoder
from prefpad.encode.settings import position_limit
from prefpad.engine.check.layout import LEAST_LAYERS
from prefpad.engine.check.probes import Probes
from prefpad.engine.memory.footprint import gathered_bytes, tower_bytes
from prefpad.engine.memory.free import Machine
from prefpad.engine.memory.plan import Footprint, Limits, Saving, parse_budget, reserved_bytes
from prefpad.engine.runner import Runner
from prefpad.engine.scorer import Layout, Scorer
from prefpad.engine.tower import Tower, pixel_values
from prefpad.planning import weightless
from prefpad.planning.cards import CARDS, GB, USED_SHARE, Hardware
from prefpad.planning.run import Run, TrainingSample
from prefpad.training.learner import Learner

_LONGEST = 1 << 22  # where the search for the longest pair ends
_BLOCK = 512  # PyTorch gives a tensor on a GPU a multiple of this many bytes
_SLOT_BYTES = 96  # for each of a step's padded slots: its id, masks, indices and scores


class Memory(NamedTuple):
    """Bytes on each GPU."""

    weights: int
    gradients: int
    optimizer: int
    reference: int
    activations: int


@dataclass(frozen=True)
class Outlook:
    """The figures of a pass are those of the largest, or of the smallest that the run cannot do without."""

    fits: bool
    recipe: str
    strategy: str
    layout: str
    usable: int
    peak: int
    needed: int  # the least with which the run can go on
    memory: Memory
    pass_tokens: int
    layers: int
    recomputed: int
    offloaded: int
    tiled: bool
    longest_in_data: int
    longest_that_fits: int
    max_length_that_fits: int
    steps: int
    tokens: int
    trl_tokens: int
    tflops: float  # the card's peak rate in the run's precision
    hours: tuple[float, float]
    tower: str | None = None  # "frozen" or "trained", if the data has images


class Planner:
    """A model is built and measured once, and can then be planned for any hardware."""

    def __init__(
        self, run: Run, tokenizer: PreTrainedTokenizerBase, *, sharded: bool, images: ImageEncoder | None = None
    ) -> None:
        self.run = run
        self.tokenizer = tokenizer
        self.sharded = sharded
        model = weightless.build(run, sharded=sharded)
        mixed = run.mixed
        self.scorer = weightless.scorer_for(run, model, tokenizer.pad_token_id, images)
        states = [state for module in model.modules() if (state := getattr(module, "quant_state", None))]
        scales = (part.absmax for state in states for part in (state, state.state2) if part)
        self.unsharded = _bytes(chain(model.buffers(), scales))
        self.loaded = _bytes(model.parameters())
        self.trained = [weight for weight in model.parameters() if weight.requires_grad]
        if sharded and mixed:  # FSDP stores trained weights in fp32, and casts every weight as it gathers it
            self.trained = [weight.detach().float().requires_grad_() for weight in self.trained]
        self.stored = _bytes(chain(self.trained, (p for p in model.parameters() if not p.requires_grad)))
        if sharded and mixed:
            weightless.cast_weights(model, mixed)

    @cached_property
    def footprint(self) -> Footprint:
        found = weightless.measure(self.scorer, self.tokenizer)
        gathered = gathered_bytes(self.scorer, lambda weight: self.sharded)
        return replace(found, gathered=gathered, tower=found.tower._replace(kept=0))  # as in the self-check

    def lasting(self, run: Run, gpus: int) -> Memory:
        """What a GPU holds throughout the run."""
        parts = gpus if self.sharded else 1
        gradients = _bytes(self.trained) // parts
        buckets = gradients * (gpus > 1 and not self.sharded)  # DDP's copy, in which it reduces them
        copied = run.objective.needs_reference and not self.scorer.adapted
        reference = copied * (self.loaded // parts + self.unsharded + self.sharded * _outside_layers(self.scorer))
        reference += run.objective.has_reference * bool(run.saved_adapter) * gradients
        optimizer = _state(self.trained, run.args.optim.value) // parts
        return Memory(self.stored // parts + self.unsharded, gradients + buckets, optimizer, reference, 0)

    def outlook(self, run: Run, sample: TrainingSample, hardware: Hardware) -> Outlook:
        """`run` may differ from the planner's own in settings that leave the model as it is."""
        args = run.args
        several = hardware.gpus > 1
        memory = self.lasting(run, hardware.gpus)
        runner = self._runner(run, hardware, memory)
        spare = hardware.usable - sum(memory)
        slots = runner.slots

        saving_for = cache(runner.saving)
        starved = self._runner(run, replace(hardware, gpu_memory=0), memory).saving

        padded = Slots(packed=False, multiple=slots.multiple)
        batch_bytes = _SLOT_BYTES * sum(padded.count(samples_of(batch)) for batch in sample.longest)
        in_place = any(word in args.optim.value for word in ("fused", "bit", "paged"))  # others copy a moment
        floor = max(self._self_check() - memory.optimizer - memory.gradients, 0 if in_place else memory.optimizer // 2)

        @cache
        def need(size: Size, way: Callable[[Size], Saving] = saving_for) -> float:
            return max(runner.estimate(size, way(size)) + batch_bytes, floor)

        def longest(prompt_share: float) -> int:
            def pair(length: int) -> Size:
                prompt = int(length * prompt_share)
                targets = np.arange(prompt, length * run.generates)
                return slots.size([Sample((np.arange(length) >= prompt) * side, targets) for side in (1, 2)])

            lengths = range(1, (position_limit(run.config) or _LONGEST) + 1)
            return bisect_right(lengths, float(spare), key=lambda length: need(pair(length)))

        count = len(sample.usual)
        accumulated = args.gradient_accumulation_steps
        steps = [_passes(runner, run, sample.usual[at : at + accumulated]) for at in range(0, count, accumulated)]
        trained, scored_only = (list(chain(*sizes)) for sizes in zip(*steps, strict=True))
        planned = [*trained, *_passes(runner, run, sample.longest)[0]]
        # One process that runs out of memory starts the step over with smaller passes. Several cannot.
        least = planned if several else _smallest_passes(runner, run, sample.longest)
        fits = need(hardest := max(least, key=need)) <= spare
        largest = max([hardest, *(size for size in planned if need(size) <= spare)], key=need)
        memory = memory._replace(activations=math.ceil(need(largest)))
        saving = runner.saving(largest)
        total_steps, examples = _length_of(run, sample, hardware.gpus)
        scale = examples / sum(len(batch) for batch in sample.usual)
        # In forward passes. The reference scores an example only when it first comes.
        forward = 1 + run.objective.has_reference * min((sample.count or examples) / examples, 1)
        again = [runner.recomputed(saving_for(size)).sum() / max(len(self.scorer.layers), 1) for size in trained]
        costs = [*(forward + 2 - self.scorer.adapted + share for share in again), *[forward] * len(scored_only)]
        work = float(
            costs
            @ np.array([size.terms[1:] for size in chain(trained, scored_only)], dtype=float)
            @ _operations(self.scorer)
        )
        if (tower := self.scorer.tower) is not None:  # a frozen one's features are computed once, and then kept
            first_epoch = min((sample.count or examples) / examples, 1)
            in_training = forward + 2 - self.scorer.adapted + run.checkpoints
            shown = sum(size.images for size in trained)
            work += _tower_operations(tower) * shown * (in_training if tower.trained else first_epoch)
        card = CARDS[hardware.card]
        tflops = card.half_rate if run.mixed or self.scorer.base.dtype.itemsize == 2 else card.fp32_rate
        seconds = work * scale / (tflops * 1e12 * hardware.gpus)
        as_in_trl = (part for batch in sample.usual for part in _padded_in_trl(batch))
        return Outlook(
            fits=bool(fits),
            recipe=run.task,
            strategy="fsdp" if self.sharded else "ddp" if several else "single",
            layout=str(self.scorer.layout),
            usable=hardware.usable,
            peak=sum(memory),
            needed=hardware.usable - spare + math.ceil(min(need(hardest), need(hardest, starved))),
            memory=memory,
            pass_tokens=max(size.tokens for size in [hardest, *planned] if need(size) <= max(spare, need(hardest))),
            layers=len(self.scorer.layers),
            recomputed=int(runner.recomputed(saving).sum()),
            offloaded=int(saving.offloaded),
            tiled=bool(saving.tiled),
            longest_in_data=max(len(row.ids) for batch in sample.longest for row in samples_of(batch)),
            longest_that_fits=longest(0.5),
            max_length_that_fits=longest(0),
            steps=total_steps,
            tokens=round(scale * sum(size.tokens for size in chain(trained, scored_only))),
            trl_tokens=round(scale * sum(padded.count(part) for part in as_in_trl if part)),
            tflops=tflops,
            hours=(seconds / 3600 / USED_SHARE[0], seconds / 3600 / USED_SHARE[1]),
            tower=None if tower is None else "trained" if tower.trained else "frozen",
        )

    def _self_check(self) -> float:
        """It comes before there are gradients or a state. Where tokens are shared, its last layers keep activations."""
        scorer = self.scorer
        layers = np.arange(len(self.scorer.layers))
        # A recurrent layer, unlike a plain convolution, has weights of its own. It pads the probe's many short paths.
        recurrent = any(list(mixer.parameters(recurse=False)) for mixer in scorer.mixers)
        size = Slots(scorer.layout is Layout.PACKED and not recurrent).size(Probes(scorer, self.tokenizer).branching())
        if scorer.layout in (Layout.PACKED, Layout.UNFOLDED):
            return self.footprint.peak(size, layers < len(layers) - LEAST_LAYERS)
        return replace(self.footprint, backward=0 * self.footprint.backward).peak(size, None)

    def _runner(self, run: Run, hardware: Hardware, lasting: Memory) -> Runner:
        """The trainer plans before its first step, when gradients and the optimizer's state are yet to come."""
        args = run.args
        parts = hardware.gpus if self.sharded else 1
        budget = parse_budget(args.max_batch_tokens)
        multiple = args.pad_to_multiple_of
        limits = Limits(budget, args.use_spare_memory, run.max_length, multiple, args.activation_offloading)
        runner = Runner(self.scorer, self.tokenizer, limits, sharded=self.sharded)
        runner.footprint = self.footprint
        gradients = _bytes(self.trained) // parts
        for layer in self.scorer.layers:  # only now that the model has been measured
            layer.gradient_checkpointing = run.checkpoints
        if self.scorer.tower is not None:  # what it keeps depends on that
            width = (run.mixed or self.scorer.base.dtype).itemsize
            runner.footprint = replace(self.footprint, tower=tower_bytes(self.scorer.tower, width, run.max_length))
        free = hardware.usable - sum(lasting) + gradients + lasting.optimizer
        card = CARDS[hardware.card]
        if args.full_determinism:
            runner.footprint = replace(runner.footprint, multiprocessors=card.multiprocessors)
        machine = Machine("cuda", free, int(hardware.host_memory * GB), hardware.gpus > 1, card.shares_host)
        runner.plan_training(reserved_bytes(self.trained, False) // parts, machine)
        return runner


def _passes(runner: Runner, run: Run, batches: list[list[Group]]) -> tuple[list[Size], list[Size]]:
    """The sizes of a step's passes with gradients, and of those that come ahead of them."""
    step = Learner(runner, run.objective).plan(batches)
    trained = [runner.slots.size(planned.work.samples) for planned in step.passes]
    return trained, [runner.slots.size(planned.work.samples) for planned in step.ahead]


def _smallest_passes(runner: Runner, run: Run, batches: list[list[Group]]) -> list[Size]:
    if not run.objective.coupling:
        batches = [[piece] for batch in batches for piece in runner.slots.pieces(batch, 0, indivisible=2)]
    return [runner.slots.size(samples) for batch in batches if (samples := _with_need(batch, True))]


def _padded_in_trl(batch: list[Group]) -> list[list[Sample]]:
    """The rows that TRL pads together. It takes a group as all its pairs, and scores KL rows apart."""
    if COMPARISONS not in batch[0].values:
        return [_with_need(batch, gradient=True), _with_need(batch, gradient=False)]
    pairs = ((group, pair[:2]) for group in batch for pair in group.values[COMPARISONS])
    return [[sample for group, replies in pairs for sample in group.samples if sample.reply in replies]]


def _with_need(batch: list[Group], gradient: bool) -> list[Sample]:
    return [sample for sample in samples_of(batch) if sample.needs_gradient == gradient]


def _length_of(run: Run, sample: TrainingSample, gpus: int) -> tuple[int, int]:
    """The run's optimizer steps, and the examples that they go through."""
    args = run.args
    batch = args.per_device_train_batch_size * gpus
    accumulated = args.gradient_accumulation_steps
    if sample.count is None:
        return args.max_steps, args.max_steps * batch * accumulated
    count = max(sample.count - sample.count % batch * args.dataloader_drop_last, 1)
    in_epoch = math.ceil(count / (batch * accumulated))
    steps = args.max_steps if args.max_steps > 0 else max(math.ceil(args.num_train_epochs * in_epoch), 1)
    return steps, steps // in_epoch * count + steps % in_epoch * batch * accumulated


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(round_up(tensor.nbytes, _BLOCK) for tensor in tensors)


def _state(trained: list[Tensor], optimizer: str) -> int:
    """Adam's two moments and step counts, whatever the optimizer."""
    numbers = sum(weight.numel() for weight in trained)
    counts = _BLOCK * len(trained)
    if "8bit" in optimizer or "4bit" in optimizer:
        return counts + math.ceil(2.04 * numbers)  # with a scale for each 256
    return counts + (8 * numbers if "paged" in optimizer else 2 * _bytes(trained))


def _outside_layers(scorer: Scorer) -> int:
    inside = {weight for layer in scorer.layers for weight in layer.parameters()}
    return _bytes(weight for weight in scorer.base.parameters() if weight not in inside)


def _tower_operations(tower: Tower) -> float:
    """The products with its layers' weights in a forward pass for each of an image's tokens."""
    config = tower.config.vision_config
    (_, probe) = tower.probes[0]
    patches = pixel_values(probe.inputs) / (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
    layers = nn.ModuleList(part for part in tower.parts.modules() if isinstance(part, GradientCheckpointingLayer))
    weights = sum(getattr(weight, "quant_state", weight).shape.numel() for weight in layers.parameters())
    return 2 * weights * patches / probe.tokens


def _operations(scorer: Scorer) -> np.ndarray:
    """A forward pass's arithmetic for each term of a `Size`. A token meets only some experts (3 axes)."""

    def used(weight: nn.Parameter) -> float:
        if weight.ndim == 3:
            return weight.numel() * min((getattr(scorer.config, "num_experts_per_tok", 0) or np.inf) / len(weight), 1)
        return getattr(weight, "quant_state", weight).shape.numel()

    in_layers = sum(used(weight) for layer in scorer.text_layers for weight in layer.parameters())
    table = scorer.base.get_input_embeddings().weight
    return 2 * np.array([in_layers, 0, table.shape[1] * len(scorer.text_layers), table.numel()], dtype=float)
