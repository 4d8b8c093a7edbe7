"""A run's outlook under the strategy that suits it, and the smallest change that makes it fit.

A change is a few flags, or more hardware. It is proposed only once the run has been planned again with it.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from prefpad.encode.images import ImageEncoder
from prefpad.models.sharding import FsdpSettings
from prefpad.notices import repeating
from prefpad.planning.cards import CARDS, Hardware
from prefpad.planning.outlook import Outlook, Planner
from prefpad.planning.run import Run, read_sample
from prefpad.stack import release

_MODEL_FLAGS = ("--use_peft", "--dtype", "--load_in_4bit")


class Change(NamedTuple):
    """Flags to add to the recipe's, and where to run it."""

    flags: list[str]
    strategy: str
    gpus: int
    gpu_memory: float


class Advisor:
    """With the strategy "auto", several GPUs use DDP if that fits, and FSDP otherwise."""

    def __init__(self, run: Run, hardware: Hardware, strategy: str) -> None:
        self.run = run
        self.hardware = hardware
        (self.tokenizer, images) = run.encoders()
        self.images: ImageEncoder | None = None  # set if the data has any
        self.strategy = "fsdp" if strategy == "auto" and FsdpSettings(run.args).wanted else strategy
        self._planners: dict[object, Planner] = {}
        first, last = (self._shardings(hardware, self.strategy)[end] for end in (0, -1))
        self.sample = read_sample(run, self.tokenizer, self._planner(run, [], first).scorer.base, images)
        if self.sample.has_images:
            self.images = images
            self._planners = {}
        fitting = next((found for found in self._outlooks([], hardware, self.strategy) if found.fits), None)
        self.outlook = fitting or self._planner(run, [], last).outlook(run, self.sample, hardware)

    def smallest_change(self) -> Change | None:
        """Changes that leave the training as it is come first, and more hardware comes last."""
        self.sample = replace(self.sample, usual=self.sample.usual[:1])
        hardware = self.hardware
        groups = list[list[str]]()
        for added in self._savings():
            if set(added) & set(_MODEL_FLAGS) and (cut := self._cut(groups, share=0.5)):
                return cut
            if self._fits(groups := [*groups, added], hardware):
                return self._without_needless(groups, hardware)
        if cut := self._cut(groups, share=0.125):
            return cut
        cards = sorted(
            {card.memory for card in CARDS.values() if card.memory > hardware.gpu_memory and not card.shares_host}
        )
        larger = [replace(hardware, gpus=hardware.gpus * times) for times in (2, 4, 8)]
        larger += [replace(one, gpu_memory=size) for one in (hardware, larger[-1]) for size in cards]
        return next((self._without_needless(groups, one) for one in larger if self._fits(groups, one)), None)

    def _savings(self) -> Iterator[list[str]]:
        run = self.run
        args = self.run.args
        several = self.hardware.gpus > 1
        if several and self.strategy == "ddp":
            yield []  # the plans that follow may use FSDP
        if not run.checkpoints:
            yield [f"--{'activation' if release('transformers') >= (5, 23) else 'gradient'}_checkpointing", "true"]
        if several and not run.objective.coupling and args.max_batch_tokens != "auto":
            yield ["--max_batch_tokens", "auto"]
        if run.objective.coupling and args.per_device_train_batch_size > (least := 2 if run.task == "kto" else 1):
            step = args.per_device_train_batch_size * args.gradient_accumulation_steps
            yield ["--per_device_train_batch_size", str(least), "--gradient_accumulation_steps", str(step // least)]
        if run.objective.needs_reference and not run.adapter and not args.sync_ref_model and self.sample.count:
            yield ["--precompute_ref_log_probs"]
        if not run.adapter:
            yield ["--use_peft"]
        if not run.mixed and not CARDS[run.card].bf16:
            yield ["--fp16", "true", "--dtype", "float16"]
        if run.mixed and run.loading.get("dtype", "float32") == "float32":
            yield ["--dtype", str(run.mixed).removeprefix("torch.")]
        if not run.quantization:
            yield ["--load_in_4bit", "--use_bnb_nested_quant"]

    def _cut(self, groups: list[list[str]], share: float) -> Change | None:
        """A lower `max_length`, if that keeps at least a `share` of the longest sequence."""
        if self.images:  # their prompts are never cut, so rows would be lost
            return None
        length = max((found.max_length_that_fits for found in self._outlooks(groups, self.hardware)), default=0)
        if not share * self.outlook.longest_in_data <= (length := length // 64 * 64) < self.outlook.longest_in_data:
            return None
        whole = self.sample
        self.sample = whole.cut(length)
        if self._fits(groups := [*groups, ["--max_length", str(length)]], self.hardware):
            return self._without_needless(groups, self.hardware)
        self.sample = whole
        return None

    def _without_needless(self, groups: list[list[str]], hardware: Hardware) -> Change:
        for group in groups[:-1]:
            fewer = [other for other in groups if other is not group]
            groups = fewer if not set(group) & set(_MODEL_FLAGS) and self._fits(fewer, hardware) else groups
        strategy = next(found.strategy for found in self._outlooks(groups, hardware) if found.fits)
        return Change(list(chain(*groups)), strategy, hardware.gpus, hardware.gpu_memory)

    def _fits(self, groups: list[list[str]], hardware: Hardware) -> bool:
        return any(found.fits for found in self._outlooks(groups, hardware))

    def _outlooks(self, groups: list[list[str]], hardware: Hardware, strategy: str = "auto") -> Iterator[Outlook]:
        """One for each strategy in turn, unless what lasts through the run already exceeds the card."""
        flags = list(chain(*groups))
        with repeating():
            run = Run(self.run.task, [*self.run.flags, *flags], self.run.card) if flags else self.run
        for sharded in self._shardings(hardware, "fsdp" if self.strategy == "fsdp" else strategy):
            if sum((planner := self._planner(run, flags, sharded)).lasting(run, hardware.gpus)) < hardware.usable:
                yield planner.outlook(run, self.sample, hardware)

    def _shardings(self, hardware: Hardware, strategy: str) -> list[bool]:
        return [False] if hardware.gpus == 1 else {"ddp": [False], "fsdp": [True], "auto": [False, True]}[strategy]

    def _planner(self, run: Run, flags: list[str], sharded: bool) -> Planner:
        if (key := (sharded, *(flag in flags for flag in _MODEL_FLAGS))) not in self._planners:
            self._planners[key] = Planner(run, self.tokenizer, sharded=sharded, images=self.images)
        return self._planners[key]
