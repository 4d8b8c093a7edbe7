"""Every method of TRL's and transformers' trainers that we override. Each hands its work to one part of prefpad."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from prefpad import compat
from prefpad.compat import Forward
from prefpad.models.precision import keeping_tf32
from prefpad.trainers.batches import Batch
from prefpad.trainers.checkpoints import Checkpoints
from prefpad.trainers.data import DataLike, Encoded, TrainerData
from prefpad.trainers.encoding import RunEncoding
from prefpad.trainers.engines import Engines
from prefpad.trainers.evaluation import Evaluation, Prediction
from prefpad.trainers.loaders import Loaders
from prefpad.trainers.precompute import Precompute
from prefpad.trainers.restore import restore_weights, without_idle_weights
from prefpad.trainers.resuming import take_up
from prefpad.trainers.run_folder import holding_output
from prefpad.trainers.steps import Steps


@dataclass
class Parts:
    """What a trainer owns. They stand under one attribute so that no name clashes with a subclass's own."""

    data: TrainerData
    loaders: Loaders
    engines: Engines
    steps: Steps
    evaluation: Evaluation
    precompute: Precompute
    checkpoints: Checkpoints
    ops_per_token: int | None = None
    encoding: RunEncoding = field(init=False)

    def __post_init__(self) -> None:
        self.encoding = RunEncoding(self.checkpoints.trainer, self.data, self.checkpoints.recorder, self.precompute)


class Overrides(Trainer):
    """Goes before a TRL trainer among the base classes, so that `super()` is TRL's code."""

    _parts: Parts

    def _on_accelerator(self) -> None:
        """Called when the accelerator has been made."""

    def _set_up(self) -> None:
        """Called when TRL has built the models."""

    def _loss_of_calls(self, model: nn.Module, batch: Batch, return_outputs: bool) -> Any:
        """One micro-batch's loss by calling the model, for code that must see each micro-batch."""
        raise NotImplementedError

    @property
    def _trl_loss(self) -> Forward:
        """TRL's own `_compute_loss`, as a function that takes the trainer."""
        return super()._compute_loss.__func__

    def create_accelerator_and_postprocess(self) -> None:
        with keeping_tf32():
            super().create_accelerator_and_postprocess()
        self._on_accelerator()

    def _prepare_dataset(
        self, dataset: DataLike, processing_class: object, args: TrainingArguments, dataset_name: str
    ) -> Encoded:
        return self._parts.encoding.prepare(dataset, dataset_name)

    def _precompute_ref_logps(self, dataset: Encoded, name: str, batch_size: int) -> Dataset:
        self._set_up()
        self._parts.checkpoints.recorder.describe_reference(untrained=True)
        return self._parts.encoding.with_reference(dataset, name, batch_size)

    def _remove_unused_columns(self, dataset: Dataset, description: str | None = None) -> Dataset:
        if not self._parts.loaders.uses_own_collator:
            return super()._remove_unused_columns(dataset, description)
        return self._parts.loaders.needed_columns(dataset)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        return self._parts.loaders.adapted(super()._get_dataloader(*args, **kwargs))

    def get_train_dataloader(self) -> DataLoader[Any]:
        parts = self._parts
        keep_rounds = parts.engines.objective().spans_ranks
        ours = parts.loaders.for_training(may_balance=parts.steps.may_move_examples(), keep_rounds=keep_rounds)
        return super().get_train_dataloader() if ours is None else ours

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        parts = self._parts
        with holding_output(self):
            if (found := parts.checkpoints.find(resume_from_checkpoint)) is not None:
                parts.encoding.resume(found)
            parts.checkpoints.begin_run(found)
            parts.steps.begin_run()
            parts.ops_per_token = None
            return super().train(None if found is None else str(found.folder), *args, **kwargs)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        start = super()._init_training_state(*args, **kwargs)
        found = self._parts.checkpoints.resumed
        return start if found is None else take_up(self, found, start)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        stock = partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        restore_weights(self, Path(resume_from_checkpoint), stock, _never_saved(self.model))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            with without_idle_weights(self, Path(checkpoint)):
                super()._load_optimizer_and_scheduler(checkpoint)
            self._parts.checkpoints.check_restored()  # only now has every kind of model got its weights

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        restore_weights(
            self, Path(self.state.best_model_checkpoint), super()._load_best_model, _never_saved(self.model)
        )

    def _determine_best_metric(self, metrics: dict[str, float], trial: object) -> bool:
        """The Trainer can go back only to a step that was saved, and it may evaluate more often than it saves."""
        is_best = super()._determine_best_metric(metrics, trial)
        if is_best and self.args.load_best_model_at_end:
            self.control.should_save = True
        return is_best

    def _run_epoch(self, model: nn.Module, epoch: int, *args: Any, **kwargs: Any) -> None:
        self._parts.loaders.begin_epoch(epoch)
        self._parts.engines.begin_epoch()
        super()._run_epoch(model, epoch, *args, **kwargs)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | int | None]:
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._parts.steps.expect(batches)
        return batches, items

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        steps = self._parts.steps
        stock = super().training_step

        def one_batch(model: nn.Module, batch: Batch) -> Tensor:
            return stock(model, batch, num_items_in_batch=steps.tokens_in_step(num_items_in_batch))

        return steps.training_step(model, inputs, one_batch)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor | tuple[Tensor, Any]:
        with self._parts.engines.serving():
            if hasattr(super(), "_compute_loss") or self._parts.engines.objective().in_trl:
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            return self._loss_of_calls(model, inputs, return_outputs)

    def _compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool) -> Any:
        return self._loss_of_calls(model, inputs, return_outputs)

    def evaluation_loop(
        self,
        dataloader: DataLoader[Any],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        stock = super().evaluation_loop
        rest = (description, prediction_loss_only, ignore_keys, metric_key_prefix)
        return self._parts.evaluation.loop(lambda loader: stock(loader, *rest), dataloader, metric_key_prefix)

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Prediction:
        stock = partial(super().prediction_step, model, inputs, prediction_loss_only, ignore_keys=ignore_keys)
        return self._parts.evaluation.prediction_step(inputs, prediction_loss_only, stock)

    def floating_point_ops(self, inputs: Mapping[str, object]) -> int:
        """The Trainer's estimate. It would count the parameters anew for each micro-batch, while the GPU waits."""
        if not isinstance(ids := inputs.get("input_ids"), Tensor) or not ids.numel():
            return super().floating_point_ops(inputs)
        if self._parts.ops_per_token is None:
            self._parts.ops_per_token = super().floating_point_ops(inputs) // ids.numel()
        return self._parts.ops_per_token * ids.numel()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._parts.steps.totals)
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._parts.encoding.update_record()
        with self._parts.checkpoints.recording(output_dir if _internal_call else None):
            if (state := self._parts.checkpoints.gathered_state(final=not _internal_call)) is None:
                super().save_model(output_dir, _internal_call)
                return
            self._save(output_dir, state_dict=state)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(self, model_name: str | None = None, *args: Any, **kwargs: Any) -> None:
        """The card's example loads the model by its name on the Hub. Until it has one, its folder serves."""
        name = self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).as_posix()
        with compat.swapped(self, hub_model_id=name):
            super().create_model_card(model_name or name.rpartition("/")[2], *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        self._parts.checkpoints.save(partial(super()._save, state_dict=state_dict), output_dir)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        with self._parts.checkpoints.saving(self._get_output_dir(trial)):
            super()._save_checkpoint(model, trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self._parts.checkpoints.follow_push(Path(checkpoint_folder))
        super()._push_from_checkpoint(checkpoint_folder)

    def _save_rng_state(self, output_dir: str) -> None:
        """This is the last thing that every rank writes, so all must be done before the first writes its state."""
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()

    def end(self) -> None:
        """Free DDP's wrapper before the process group is destroyed.

        If the wrapper goes last, it waits for gloo's threads while it holds the GIL. One of them may still need the
        GIL to free a tensor, and the rank then hangs with all its work done.
        """
        self.model_wrapped = self.model
        self.accelerator.free_memory()  # which also collects garbage, and so the wrappers of earlier trainers
        getattr(super(), "end", self.accelerator.end_training)()  # older Trainers have none


class SFTOverrides(Overrides):
    """TRL's SFT trainer prepares its data with other arguments, and has no `_compute_loss`."""

    @property
    def _trl_loss(self) -> Forward:
        return super(Overrides, self).compute_loss.__func__

    def _prepare_dataset(  # type: ignore[override]
        self,
        dataset: DataLike,
        processing_class: object,
        args: TrainingArguments,
        packing: bool,
        formatting_func: object,
        dataset_name: str,
    ) -> Encoded:
        encoded = self._parts.encoding.prepare(dataset, dataset_name)
        if not packing:
            return encoded
        return super(Overrides, self)._prepare_dataset(encoded, processing_class, args, packing, None, dataset_name)


def _never_saved(model: nn.Module) -> Container[str]:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()
