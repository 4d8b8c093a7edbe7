"""One batch through TRL's step: in one pass or several, in step with the other ranks, and with a finite loss."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from transformers import Trainer

from prefpad.modeling.memory import fit_token_budget, halved_budget, is_out_of_memory
from prefpad.modeling.work import WORK_KEY, Work
from prefpad.notices import say, warn
from prefpad.trainers import ranks
from prefpad.trainers.batches import ERROR_KEY, PLANNED_KEYS

Batch = dict[str, Any]


class Steps(Trainer):
    """The part of both trainers that runs batches. See `Work` for how several passes add up to one."""

    _total_train_tokens: int

    def _init_steps(self, max_batch_tokens: int | str | None) -> None:
        self._budget = max_batch_tokens
        self._loss_weight = 1.0
        self._accumulated: list[Batch] = []
        self._totals: Counter[str] = Counter()
        self._said_unplanned = False

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> torch.Tensor:
        step = partial(super().training_step, model, num_items_in_batch=num_items_in_batch)
        if self._with_images:
            return step(inputs)
        inputs, again = self._planned(inputs), list[Batch]()
        while True:
            totals, restore_metrics = self._totals.copy(), self._metrics_snapshot()
            current = inputs
            try:
                for current in [*again, inputs]:
                    self._totals = totals.copy()
                    restore_metrics()
                    loss = self._in_passes(step, current, model, training=True)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or not self._can_retry(current):
                    raise
            # Part of a gradient may have been added, so the whole optimizer step starts over.
            self._budget = halved_budget(current[WORK_KEY], self._packed)
            self._totals, again = totals, self._accumulated
            restore_metrics()
            model.zero_grad(set_to_none=True)
        self._accumulated = [] if self.accelerator.sync_gradients else [*self._accumulated, inputs]
        ranks.raise_together(None if loss.isfinite() else self._describe_bad_loss(loss, inputs))
        return loss

    def prediction_step(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        predict = super().prediction_step
        if self._with_images:
            return predict(model, inputs, *args, **kwargs)
        return self._without_gradients(lambda batch: predict(model, batch, *args, **kwargs), inputs)

    def compute_loss(self, model: Any, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        if not self._with_images:
            self._check_models()
            inputs = self._planned(inputs)
            if WORK_KEY in inputs:
                inputs[WORK_KEY].rewind()
        result = super().compute_loss(model, inputs, return_outputs, **kwargs)
        return result if return_outputs or self._loss_weight == 1 else result * self._loss_weight

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._totals)
        super().log(logs, start_time)

    def _without_gradients(self, run: Callable[[Batch], Any], inputs: Batch, *, check: bool = True) -> Any:
        inputs, restore_metrics = self._planned(inputs), self._metrics_snapshot()
        while True:
            try:
                return self._in_passes(run, inputs, None, training=False, check=check)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or not self._can_retry(inputs):
                    raise
            self._budget = halved_budget(inputs[WORK_KEY], self._packed)
            restore_metrics()

    def _in_passes(
        self, run: Callable[[Batch], Any], inputs: Batch, model: Any, *, training: bool, check: bool = True
    ) -> Any:
        if check:
            self._check_models()
        if training and self._budget == "auto":
            self._fit_budget()
        work: Work | None = inputs.get(WORK_KEY)
        budget = self._budget if isinstance(self._budget, int) else None
        parts = work.plan.split(budget, self._packed) if work else []
        own_pairs = 0 if work and work.filler else len(inputs["input_ids"]) // 2
        failed, needed, pairs = ranks.gather_counts(ERROR_KEY in inputs, len(parts), own_pairs)
        if any(failed):
            ranks.raise_together(inputs.get(ERROR_KEY))
        if work is None:
            return run(inputs)

        # Every rank makes as many passes as the one that needs most. One with too few pairs repeats some at no weight.
        parts = parts if len(parts) == max(needed) else work.plan.split(budget, self._packed, max(needed))
        weight = own_pairs * len(pairs) / sum(pairs) if training else 1.0
        passes = [(parts[0], 0.0)] * (max(needed) - len(parts)) + [(part, weight) for part in parts]
        restore_metrics, computed = self._metrics_snapshot(), 0
        uneven = training and len(set(pairs)) > 1
        try:
            with ranks.uneven_gathers(self.accelerator, contribute=not work.filler) if uneven else nullcontext():
                for number, (part, self._loss_weight) in enumerate(passes, 1):
                    restore_metrics()
                    work.begin(part)
                    computed += work.part.cost(self._packed)
                    # Under FSDP, not reducing would keep whole gradients on each rank.
                    quiet = training and number < len(passes) and not self.is_fsdp_enabled
                    with self.accelerator.no_sync(model) if quiet else nullcontext():
                        result = run(dict(inputs))
        finally:
            self._loss_weight = 1.0
        if training:
            counts = ranks.gather_counts(computed, work.plan.input_ids.size, own_pairs)
            self._totals.update(dict(zip(("tokens/computed", "tokens/padded", "pairs"), map(sum, counts), strict=True)))
        return result

    def _planned(self, inputs: Batch) -> Batch:
        """Batches from our loaders have a plan already. One that a caller made gets it here."""
        if WORK_KEY in inputs or ERROR_KEY in inputs:
            return inputs
        work = self._planner().plan(inputs)
        if work is None and not self._said_unplanned:
            self._said_unplanned = True
            warn(f"The collator adds {sorted(inputs.keys() - PLANNED_KEYS)}, so batches take TRL's own padded path.")
        return inputs if work is None else {**inputs, WORK_KEY: work}

    def _metrics_snapshot(self) -> Callable[[], None]:
        """A function that takes TRL's running metrics back to where they are now."""
        saved = {mode: {key: list(values) for key, values in kept.items()} for mode, kept in self._metrics.items()}
        tokens = self._total_train_tokens

        def restore() -> None:
            for mode, kept in saved.items():
                self._metrics[mode] = defaultdict(list, {key: list(values) for key, values in kept.items()})
            self._total_train_tokens = tokens

        return restore

    def _fit_budget(self) -> None:
        self.model.train()
        with self.accelerator.autocast():
            fitted = fit_token_budget(
                self._scorers[0], self.accelerator.device, self._settings.max_length, training=True
            )
        self._budget = min(ranks.gather_counts(fitted)[0])
        say(f"`max_batch_tokens` is {self._budget}, from the model's measured memory use and the memory that is free.")

    def _can_retry(self, inputs: Batch) -> bool:
        """With several ranks, the others are already waiting in a collective call that this one has abandoned."""
        return WORK_KEY in inputs and self.accelerator.num_processes == 1 and self._why_unsplittable() is None

    def _describe_bad_loss(self, loss: torch.Tensor, inputs: Batch) -> str:
        rows = "; ".join(map(str, inputs[WORK_KEY].suspects())) if WORK_KEY in inputs else "this batch"
        return (
            f"The loss is {loss.item()} at step {self.state.global_step + 1}, on {rows}. The step was not applied. "
            "Look at these rows; if they are sound, lower the learning rate, or use bf16 in place of fp16."
        )
