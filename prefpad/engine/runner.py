"""A model that is ready to score any number of sequences: checked, measured, and run in passes that fit."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedTokenizerBase

from prefpad import compat, ranks
from prefpad.core.groups import Sample
from prefpad.core.tree import Size, Slots
from prefpad.engine.check.layout import SelfCheck, Verdict
from prefpad.engine.check.probes import Probes
from prefpad.engine.check.support import unfamiliar_adapter
from prefpad.engine.check.training import perturbed, training_fault, without_a_trace
from prefpad.engine.fusions import compiled_layers
from prefpad.engine.memory.footprint import checkpointed_by_fsdp, measure_footprint
from prefpad.engine.memory.free import Machine, is_out_of_memory, release_memory
from prefpad.engine.memory.offload import HostMemory, pinned_bytes
from prefpad.engine.memory.plan import Footprint, Limits, Plan, Saving, make_plan, typical_size
from prefpad.engine.passes import Pass, Scores
from prefpad.engine.scorer import CallArguments, Layout, Scorer
from prefpad.errors import PrefPadError
from prefpad.notices import say, warn

T = TypeVar("T")


class Runner:
    """A runner has one plan for passes with gradients and one for those without, each made when it is needed."""

    footprint: Footprint
    rounding: float  # the mean difference between two scores of a token that rounding explains

    def __init__(
        self, scorer: Scorer, tokenizer: PreTrainedTokenizerBase, limits: Limits, *, sharded: bool = False
    ) -> None:
        """In a `sharded` model a pass is a series of collective calls, so every rank must make as many."""
        self.scorer = scorer
        self.tokenizer = tokenizer
        self.limits = limits
        self.sharded = sharded
        self.training_plan: Plan | None = None
        self.inference_plan: Plan | None = None
        self.tokens_trained = 0
        self.largest_estimate = 0.0  # the most bytes that the plan has expected of a training pass
        self._said = {(False, False)}  # whether offloaded and whether tiled, for each way that the log has told of
        self._compiled: dict[nn.Module, compat.Forward] = {}
        self._always_recomputed = np.zeros(len(scorer.layers), dtype=bool)
        self._has_host = False  # whether the device's memory is another than the host's
        # The latest pass and its number of kept layers. That pass is to blame when memory runs out.
        self.latest_pass: tuple[Pass, int] | None = None

    @property
    def packed(self) -> bool:
        return self.scorer.layout is Layout.PACKED

    @property
    def slots(self) -> Slots:
        return Slots(self.packed, self.limits.multiple)

    @property
    def _always_offloads(self) -> bool:
        return self.limits.offload and self._has_host

    def self_check(self, samples: Sequence[Sample] = ()) -> SelfCheck:
        return SelfCheck(self.scorer, samples or Probes(self.scorer, self.tokenizer).branching())

    def prepare(self, against_packing: str | None = None, examples: list[list[np.ndarray]] | None = None) -> Verdict:
        """Choose the layout and measure it. Every rank calls this before any of the methods below.

        A model that will be trained also takes a trial step, on the ids of some `examples`.
        """
        model = self.scorer.model
        unfamiliar = examples is not None and unfamiliar_adapter(model)
        with without_a_trace(model):
            with perturbed(model) if unfamiliar else nullcontext():  # so that a leak between rows shows in gradients
                check = self.self_check()
                verdict = check.choose(against_packing)
            self.rounding = verdict.difference.allowed
            if examples is not None and ranks.everywhere(verdict.difference.ok):
                rows = Probes(self.scorer, self.tokenizer).uneven(examples)
                verdict.training_fault = training_fault(self.scorer, rows, self.rounding, check.precision)
            if verdict.training_fault is None:
                with self.scorer.fusions.applied(self.packed):
                    probes = Probes(self.scorer, self.tokenizer)
                    self.footprint = measure_footprint(self.scorer, probes, max_length=self.limits.max_length)
        return verdict

    def compile(self, options: dict[str, object]) -> None:
        self._compiled = compiled_layers(self.scorer.layers, options)

    @contextmanager
    def fast(self) -> Iterator[None]:
        """Compiled layers or fused operations, for passes whose backward pass is also inside the block."""
        fusions = self.scorer.fusions.applied(self.packed and not self._compiled)
        with compat.with_forwards(self._compiled), fusions:
            yield

    def plan_training(self, reserved: int, machine: Machine | None = None) -> str:
        """Make the plan for a `machine`, or for the memory that is free now, and describe it."""
        if machine is not None:
            self.scorer.host = HostMemory(machine.host)
        self._always_recomputed = checkpointed_by_fsdp(self.scorer)
        machine = machine or Machine.of(self.scorer.device)
        marks = (self._always_recomputed, self.recomputed(Saving()))
        self._has_host = machine.can_offload
        if self.limits.offload and machine.shares_host:
            say("`activation_offloading` is ignored: this GPU shares the host's memory, so it would free nothing.")
        self.training_plan = plan = make_plan(self.footprint, self.limits, machine, reserved, marks)
        saving = self.saving(typical_size(plan.merge, self.limits.max_length)) if plan.merge else Saving()
        recomputed = f"{self.recomputed(saving).sum()} of {len(self._always_recomputed)} layers recomputed"
        if plan.merge is None:
            size = "no more tokens than the step's largest micro-batch"
            return f"a pass takes {size}{f' or {plan.split:,}' if plan.split else ''}, with {recomputed}"
        free = f"{max(plan.room, 0) / 2**30:.1f} GiB"
        return f"a pass takes up to {plan.merge:,} tokens, with at most {recomputed}, to fit {free} of spare memory"

    def plan_inference(self) -> Plan:
        if self.inference_plan is None:
            self.inference_plan = make_plan(self.footprint, self.limits, Machine.of(self.scorer.device))
        return self.inference_plan

    def plan_for_one_graph(self, samples: Sequence[Sample]) -> Plan:
        """Running every pass twice is slower than recomputing layers, so a batch is divided only if it must be."""
        plan = self.training_plan
        asked = self.limits.max_batch_tokens
        least = self.estimate(self.slots.size(samples), Saving())
        if plan is not None and (plan.hit_oom or least > plan.room):
            return plan
        return Plan(split=asked if isinstance(asked, int) else None)

    def run(
        self,
        work: Pass,
        *,
        through: nn.Module | None = None,
        given: CallArguments | None = None,
        statistics: bool = False,
        recompute: bool = False,
    ) -> Scores:
        """One pass. It saves as much memory as the plan needs, and with `recompute` is checkpointed as a whole."""
        size = self.slots.size(work.samples)
        if torch.is_grad_enabled():
            saving = self._agreed(self.saving(size))
            self.latest_pass = work, saving.kept
            self.tokens_trained += size.tokens
            self.largest_estimate = max(self.largest_estimate, self.estimate(size, saving))
            self._tell(size, saving)
        else:
            saving = Saving(tiled=len(work.groups) == 1 and self._too_long_for_inference(size))
        if given is None:
            run = partial(self.scorer.run, work, through=through, saving=saving, statistics=statistics)
        else:
            run = partial(self.scorer.run_inside, work, given=given, saving=saving, statistics=statistics)
        return checkpoint(run, use_reentrant=False) if recompute else run()

    def retrying(
        self,
        attempt: Callable[[], T],
        *,
        training: bool,
        divisible: bool = True,
        undo: Callable[[], None] = lambda: None,
    ) -> T:
        """Repeat `attempt` with a smaller plan while memory runs out. `divisible` says whether a batch may be split.

        With several ranks it cannot: the others are already waiting in a collective call that this one has left.
        """
        while True:
            self.latest_pass = None
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or ranks.several() or not self._shrink(training, divisible):
                    raise
            undo()  # outside the handler, whose traceback holds the failed pass's tensors
            release_memory()

    def recomputed(self, saving: Saving) -> np.ndarray:
        """Marks the layers that a pass recomputes."""
        checkpointed = np.array([layer.gradient_checkpointing for layer in self.scorer.layers], dtype=bool)
        return self._always_recomputed | (checkpointed & (checkpointed.cumsum() <= checkpointed.sum() - saving.kept))

    def estimate(self, size: Size, saving: Saving) -> float:
        return self.footprint.peak(size, self.recomputed(saving), saving.offloaded, saving.tiled)

    def saving(self, size: Size) -> Saving:
        """The fastest way for a training pass to fit, or else the one that comes closest."""
        if (plan := self.training_plan) is None:
            return Saving()
        if not self._always_offloads and self.estimate(size, Saving()) <= plan.limit:
            counts = range(1, sum(layer.gradient_checkpointing for layer in self.scorer.layers) + 1)
            return Saving(bisect_right(counts, plan.room, key=lambda kept: self.estimate(size, Saving(kept))))
        ways = self._memory_saving_options(size)
        for group in ([way for way in ways if way.tiled == tiled] for tiled in (False, True)):
            if (first := bisect_left(group, True, key=lambda way: self.estimate(size, way) <= plan.limit)) < len(group):
                return group[first]
        return ways[-1]

    def _agreed(self, saving: Saving) -> Saving:
        """Recomputing a sharded layer may gather its weights again, so all ranks recompute the same ones."""
        return saving._replace(kept=int(ranks.gather(saving.kept).min())) if self.sharded else saving

    def _memory_saving_options(self, size: Size) -> list[Saving]:
        """With every layer recomputed, fastest first. Copies to the host overlap with the work; tiles add to it."""
        if not self.recomputed(Saving()).any():
            return [Saving()]
        pinned = np.cumsum([pinned_bytes(each) for each in self.footprint.inputs @ size.terms])
        most = int((pinned <= self.scorer.host.room()).sum()) if self._has_host else 0
        counts = range(most if self.limits.offload else 0, most + 1)
        return [Saving(0, offloaded, tiled) for tiled in (False, True) for offloaded in counts]

    def _too_long_for_inference(self, size: Size) -> bool:
        """A separate reference has no plan, and making one would be a collective call."""
        limits = [plan.limit for plan in (self.training_plan, self.inference_plan) if plan is not None]
        return self.footprint.peak(size, None) > min(limits or [Machine.of(self.scorer.device).free or np.inf])

    def _tell(self, size: Size, saving: Saving) -> None:
        if (saving.offloaded > 0, saving.tiled) in self._said:
            return
        self._said.add((saving.offloaded > 0, saving.tiled))
        means = [f"the inputs of {saving.offloaded} of {len(self.scorer.layers)} layers wait in host memory"]
        means = means * (saving.offloaded > 0) + ["MLPs and norms run in tiles of tokens"] * saving.tiled
        asked = self._always_offloads and not saving.tiled
        cause = "`activation_offloading` is on" if asked else f"A pass of {size.tokens:,} tokens is too large to fit"
        say(f"{cause}, so {', and '.join(means)}. Gradients stay the same.")

    def _shrink(self, training: bool, divisible: bool) -> bool:
        """Make the plan smaller than the pass that failed. False if nothing can be."""
        plan = self.training_plan if training else self.inference_plan
        if self.latest_pass is None or plan is None:
            return False
        work, kept = self.latest_pass
        size = self.slots.size(work.samples)
        alone = len(work.groups) == 1 and len(work.samples) <= 2  # a larger group can be cut
        saving = self.saving(size)._replace(kept=kept) if training else Saving()
        estimate = self.estimate(size, saving) if training else self.footprint.peak(size, None)
        smaller = plan.halved(size.tokens, estimate)
        change = f"up to {smaller.split}{', and less memory for activations' if kept else ''}"
        if not kept and (alone or (not divisible and plan.hit_oom and size.tokens > (plan.split or 0))):
            if saving == self._memory_saving_options(size)[-1] if training else estimate > plan.limit:
                if alone:
                    raise self._too_long(work, saving, training) from None
                return False
            smaller = replace(smaller, limit=min(plan.limit, estimate / 2))
            change = "less memory for activations"
        if training:
            self.training_plan = smaller
        else:
            self.inference_plan = smaller
        warn(f"Out of memory at {size.tokens} tokens in a pass. Trying again with {change}.")
        return True

    def _too_long(self, work: Pass, saving: Saving, training: bool) -> PrefPadError:
        """The advice names only what the run does not do yet."""
        (group,) = work.groups
        model = self.scorer.base
        layers = len(self.scorer.layers)
        quantized = getattr(model, "is_quantized", False)
        unused = {
            "activation checkpointing": training and not self.recomputed(Saving()).any(),
            "LoRA": training and not self.scorer.adapted,
            "half-precision weights": model.dtype == torch.float32 and not quantized,
            "4-bit weights": not quantized,
        }
        means = " or ".join(name for name, would_help in unused.items() if would_help)
        message = (
            f"{group.origin}: out of memory on this one {group.noun} of {Slots(packed=True).count(work.samples)} "
            f"tokens, whose longest sequence has {max(len(row.ids) for row in work.samples)}. Lower `max_length`, or "
            f"{f'free memory with {means}' if means else 'use a device with more memory'}."
        )
        if training and saving.tiled and self._has_host and saving.offloaded < layers:
            held = f"{saving.offloaded} of {layers} layers"
            message += f" The host had room for the inputs of {held}, so more RAM would help too."
        return PrefPadError(message)
