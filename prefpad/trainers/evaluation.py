"""Evaluation: neighbouring batches share passes, and each still gets its loss and metrics from its own scores."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from prefpad import compat, ranks
from prefpad.data.records import DataKind
from prefpad.objectives.base import Objective, Scored
from prefpad.trainers.batches import Batch, MicroBatch, raise_errors_of
from prefpad.trainers.loaders import Loaders
from prefpad.trainers.steps import Steps

Prediction = tuple[Tensor | None, Any, Any]  # the loss, the logits and the labels

WINDOW_PAIRS = 64  # planned together on each rank, here and for the reference's precompute


class Evaluation:
    def __init__(self, trainer: Trainer, steps: Steps, *, looks_ahead: bool) -> None:
        self.trainer = trainer
        self.steps = steps
        self.engines = steps.engines
        self.looks_ahead = looks_ahead
        self._window: list[Batch] = []  # batches that are scored together, when the first of them is asked for
        self._scores: list[Scored] | None = None
        self._last_batch: Any = {}
        self._last_loss: Tensor | None = None

    def loop(self, stock: Callable[[Any], EvalLoopOutput], loader: DataLoader[Any], prefix: str) -> EvalLoopOutput:
        trainer = self.trainer
        objective = self.engines.objective()
        for runner in self.engines.runners:  # training has changed how much memory is free
            if runner.inference_plan is not None and not runner.inference_plan.hit_oom:
                runner.inference_plan = None
        gathers = {DataKind.PAIRS: self._gather_both_sides, DataKind.SUPERVISED: self._gather_samples}
        if not trainer.args.eval_use_gather_object and objective.kind in gathers:
            # The loop puts the Trainer's own back as it ends.
            trainer.gather_function = partial(recursively_apply, gathers[objective.kind])
        self.engines.refresh_towers()
        watched = compat.overridden(trainer, *compat.BATCH_METHODS, "prediction_step")
        apart = watched or self.engines.uses_stock_trl or self.engines.why_trls_loss() or objective.aux_loss_enabled
        merges = not apart and ranks.data_parallel(trainer.accelerator)
        size = max(WINDOW_PAIRS // trainer.args.eval_batch_size, 1) if self.looks_ahead else 1
        output = stock(_LookingAhead(loader, size, self._set_window) if merges else loader)
        trainer.callback_handler.eval_dataloader = loader
        self._set_window([])
        if prefix.startswith("eval_"):  # TRL logs its own metrics under one name, whichever set they are of
            output.metrics.update({f"{prefix}_{k}": v for k, v in compat.evaluation_metrics(trainer).items()})
        return output

    def prediction_step(self, batch: Batch, loss_only: bool, stock: Callable[[], Prediction]) -> Prediction:
        raise_errors_of([batch])
        if loss_only and (scored := self._scores_of(batch)):
            prediction: Prediction = self.steps.loss_of(scored).detach(), None, None
        else:
            with self.engines.serving(fast=True):
                prediction = stock()
        self._last_batch = batch
        self._last_loss = prediction[0]
        return prediction

    def score_rows(self, dataset: Dataset, loaders: Loaders) -> list[dict[str, list[float]]]:
        """Empty where TRL's own collator encodes the rows."""
        if not loaders.uses_own_collator:
            return []
        trainer = self.trainer
        engines = self.engines
        objective = engines.objective()

        def read(batch: Batch) -> list[dict[str, list[float]]]:
            groups = (
                None if engines.uses_stock_trl or trainer.is_deepspeed_enabled else engines.read_everywhere([batch])
            )
            if groups is not None:
                (scored,) = engines.learner().score(groups)
            else:
                with engines.serving(fast=True), trainer.accelerator.autocast():
                    scored = engines.scored_by_calls(trainer.model, batch)
            rows = _by_group(scored, objective, generates=engines.head.generates)
            return rows if objective.kind is not DataKind.SUPERVISED else _with_turns_summed(rows, batch)

        engines.check()
        engines.refresh_towers()
        size = max(WINDOW_PAIRS if engines.packed and self.looks_ahead else 1, trainer.args.eval_batch_size)
        with torch.no_grad(), torch.random.fork_rng([]), compat.training_only(trainer.model, (), kernels=False):
            return loaders.for_each_row(dataset, range(len(dataset)), size, "Scoring held-out rows", read)

    def _set_window(self, batches: list[Batch]) -> None:
        self._window = batches
        self._scores = None

    def _scores_of(self, batch: Batch) -> Scored | None:
        numbers = [number for number, member in enumerate(self._window) if member is batch]
        self.engines.check()
        if not numbers or self.engines.uses_stock_trl:
            return None
        if self._scores is None:
            read = self.engines.read_everywhere(self._window)
            self._scores = [] if read is None else self.engines.learner().score(read, statistics=True)
        return self._scores[numbers[0]] if self._scores else None

    def _gather_both_sides(self, tensor: Tensor) -> Tensor:
        """accelerate trims a last batch to its number of pairs, but the batch has two rows for each."""
        accelerator = self.trainer.accelerator
        rows = len(self._last_batch.get("input_ids", ()))
        if not accelerator.gradient_state.end_of_dataloader or len(tensor) != rows or rows % 2 or self._is_loss(tensor):
            return accelerator.gather_for_metrics(tensor)
        pairs = accelerator.gather_for_metrics(torch.stack(tensor.chunk(2), dim=1))
        return torch.cat([batch.transpose(0, 1).flatten(0, 1) for batch in pairs.split(rows // 2)])

    def _gather_samples(self, tensor: Tensor) -> Tensor:
        """In SFT an example has any number of rows, so the ranks' batches differ in theirs."""
        accelerator = self.trainer.accelerator
        if not isinstance(self._last_batch, MicroBatch) or self._is_loss(tensor):
            return accelerator.gather_for_metrics(tensor)
        rows = _rows_of_examples(self._last_batch)
        state = accelerator.gradient_state
        if state.end_of_dataloader and state.remainder > 0:  # the rest are repeats, which fill the last batch up
            rows = rows[: max(state.remainder - accelerator.process_index * len(rows), 0)]
        parts = accelerator.gather(accelerator.pad_across_processes(tensor)).chunk(accelerator.num_processes)
        return torch.cat([part[:count] for part, count in zip(parts, ranks.gather(sum(rows)), strict=True)])

    def _is_loss(self, tensor: Tensor) -> bool:
        """The loop repeats a batch's loss for each example."""
        loss = self._last_loss
        return loss is not None and tensor.ndim == 1 and torch.allclose(tensor.to(loss), loss, 0, 0, equal_nan=True)


def _by_group(scored: Scored, objective: Objective, *, generates: bool) -> list[dict[str, list[float]]]:
    found: dict[str, Tensor | np.ndarray | None] = {
        "score": scored.logps if generates else scored.policy.values,
        "tokens": scored.lengths,
        "reward": objective.rewards(scored),
        "reference": scored.ref_logps if objective.has_reference else None,
    }
    columns = {name: values.tolist() for name, values in found.items() if values is not None}
    rows = []
    for first, group in zip(scored.firsts, scored.groups, strict=True):
        replies = len({sample.reply for sample in group.samples if sample.needs_gradient})
        rows.append({name: values[first : first + replies] for name, values in columns.items()})
    return rows


def _rows_of_examples(batch: MicroBatch) -> list[int]:
    """In SFT each sample has a row of its own, and those of one example share the very object that is their origin."""
    return [len(list(run)) for _, run in groupby(batch.origins, id)]


def _with_turns_summed(samples: list[dict[str, list[float]]], batch: Any) -> list[dict[str, list[float]]]:
    spans = pairwise(accumulate(_rows_of_examples(batch), initial=0))
    return [{name: [sum(turn[name][0] for turn in samples[a:b])] for name in samples[a]} for a, b in spans]


class _LookingAhead:
    """A loader that reads a window of batches before it hands out the first."""

    def __init__(self, loader: DataLoader[Any], size: int, set_window: Callable[[list[Batch]], None]) -> None:
        self.loader = loader
        self.size = size
        self.set_window = set_window

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        window: list[Batch] = []
        for batch in self.loader:
            window.append(batch)
            if len(window) == self.size or getattr(self.loader, "end_of_dataloader", False):
                yield from self._handed_out(window)
                window = []
        yield from self._handed_out(window)

    def _handed_out(self, batches: list[Batch]) -> Iterator[Batch]:
        """accelerate trims what is gathered while its loader says that it has ended, which is for the last batch."""
        self.set_window(batches if all(isinstance(batch, Mapping) for batch in batches) else [])
        ended = getattr(self.loader, "end_of_dataloader", False)
        for batch in batches:
            if ended:
                self.loader.end_of_dataloader = batch is batches[-1]
            yield batch
