"""Saving a model so that a failed save leaves the previous one whole, and choosing a checkpoint to resume from.

transformers writes `trainer_state.json` last. With a barrier before it, a checkpoint is whole when that file is.
"""

import copy
import json
import math
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import extract_model_from_parallel, is_peft_model
from datasets import Dataset
from torch import Tensor
from transformers import Trainer

from prefpad import compat, ranks
from prefpad.atomic import atomic_path, staged, writing_to
from prefpad.encode.saved import RunSettings, differences
from prefpad.encode.table import id_columns, ids_fingerprint
from prefpad.errors import PrefPadError
from prefpad.models.identity import adapter_settings
from prefpad.models.loading import WEIGHT_FILES, adapter_config, run_settings
from prefpad.models.sharding import uses_fsdp2
from prefpad.models.stopping import saving_stop_tokens
from prefpad.models.weights import is_partitioned, reshard, whole
from prefpad.notices import say, warn
from prefpad.trainers.config import Options
from prefpad.trainers.data import data_seed
from prefpad.trainers.record import Recorder
from prefpad.trainers.setup import base_model

STATE, RECORD = "trainer_state.json", "prefpad_run.json"
KIND, VERSION = "prefpad run", 2
_FINGERPRINT, _RANKS, _ON_A_RANK = "the data's fingerprint", "the number of ranks", "the batch size on each rank"


class Checkpoint(NamedTuple):
    """`record` names the run that wrote it, and its batches. It is empty if TRL or an older prefpad did."""

    folder: Path
    state: dict[str, Any]
    record: dict[str, Any]


@dataclass
class Checkpoints:
    trainer: Trainer
    recorder: Recorder
    options: Options
    _run_id: str = ""
    _order: dict[str, object] | None = None
    _being_saved: RunSettings | None = None
    _unchecked: Path | None = None  # the checkpoint that is being restored

    def gathered_state(self, *, final: bool) -> dict[str, Tensor] | None:
        """Gather a sharded model's adapter, or all its weights for the `final` save. None leaves it to transformers.

        Beside the trained weights, peft saves the adapter that training started from, and resized embeddings.
        """
        trainer, model = self.trainer, self.trainer.model
        if not uses_fsdp2(trainer) and not is_partitioned(model):
            return None
        reshard(model)
        adapters = set(model.peft_config) if is_peft_model(model) else set()
        if not adapters and not final:
            return None
        state, gathered = {}, dict[int, Tensor]()
        for name, part in model.state_dict(keep_vars=True).items():
            words = name.split(".")
            in_layer = any(word.isdigit() for word in words)
            if adapters and in_layer and not part.requires_grad and adapters.isdisjoint(words):
                continue
            if id(part) not in gathered:  # tied weights stay one tensor
                values = whole(part)
                gathered[id(part)] = values.cpu() if trainer.args.should_save else torch.empty(0)
            state[name] = gathered[id(part)]
        return state

    @contextmanager
    def recording(self, checkpoint: str | None) -> Iterator[None]:
        """Around a save, on every rank. Only some ranks go on to write, but all must score a sharded model's probes."""
        self._being_saved = record = self.recorder.record(probed=True)
        try:
            if checkpoint is not None and self.trainer.args.should_save:
                self._describe_shards(Path(checkpoint), record)
            yield
        finally:
            self._being_saved = None

    def follow_push(self, checkpoint: Path) -> None:
        """transformers copies a checkpoint's weights to `output_dir` to push them, so their record goes with them."""
        args = self.trainer.args
        if self.trainer.is_world_process_zero() and args.hub_strategy != "end":
            run_settings(str(checkpoint)).write(Path(args.output_dir))

    def save(self, write: Callable[[str | None], None], output_dir: str | None) -> None:
        target = Path(output_dir or self.trainer.args.output_dir)
        record = self._being_saved or self.recorder.record(probed=False)
        if not self.trainer.args.should_save or getattr(self.trainer, "is_distributed_loading_by_transformers", False):
            write(output_dir)
            if self.trainer.args.should_save:
                record.write(target)
            return
        with writing_to(target), staged(target, ".partial", replaces=WEIGHT_FILES) as stage:
            if (target / "README.md").exists():  # peft adds to the model card that it finds
                shutil.copy(target / "README.md", stage)
            model, processor = self.trainer.model, self.trainer.processing_class
            with saving_stop_tokens(
                base_model(extract_model_from_parallel(model, keep_torch_compile=False)),
                getattr(processor, "tokenizer", processor),
                stage,
            ):
                write(str(stage))
            record.write(stage)

    @contextmanager
    def saving(self, run_dir: str) -> Iterator[None]:
        folder = Path(run_dir, f"checkpoint-{self.trainer.state.global_step}")
        with writing_to(folder):
            if self.trainer.args.should_save:  # a folder from an earlier run is not whole again until this save ends
                (folder / STATE).unlink(missing_ok=True)
                self._write_record(folder)
            self.trainer.accelerator.wait_for_everyone()
            yield

    def _describe_shards(self, folder: Path, record: RunSettings) -> None:
        """With SHARDED_STATE_DICT, transformers saves only weights. A loader also needs the config and tokenizer."""
        trainer = self.trainer
        if uses_fsdp2(trainer) and not is_peft_model(trainer.model):
            config = copy.deepcopy(trainer.model.config)
            config.architectures = [type(trainer.model).__name__.removeprefix("FSDP")]
            config.save_pretrained(folder)
            trainer.processing_class.save_pretrained(folder)
            record.write(folder)

    def begin_run(self, wanted: str | Path | bool | None) -> str | None:
        """The checkpoint that was named, or for True (or "true" on a command line) the latest whole one."""
        self._run_id, self._order, self._unchecked = uuid.uuid4().hex, None, None
        if not wanted:
            return None
        with ranks.failing_together():
            latest = str(wanted).lower() == "true"
            found = _latest(Path(self.trainer.args.output_dir)) if latest else _named(Path(str(wanted)))
            self._check_resumable(found, run_settings(str(found.folder)))
        self._run_id, self._unchecked = found.record.get("run", ""), found.folder
        say(f"Resuming from {found.folder}.")
        return str(found.folder)

    def check_restored(self) -> None:
        """Called before the first step, when the checkpoint's weights are in the model."""
        folder, self._unchecked = self._unchecked, None
        if folder is None:
            return
        problem = self.recorder.mismatch(run_settings(str(folder)))
        problem = problem and f"Resumed from {folder}, this is not the model that was trained: {problem}"
        if self.options.self_check:
            ranks.raise_together(problem and f"{problem} To go on all the same, set `self_check=False`.")
        elif problem:
            warn(problem)

    def _write_record(self, folder: Path) -> None:
        record = {"format": KIND, "version": VERSION, "run": self._run_id, "written": time.time()}
        with atomic_path(folder / RECORD) as path:
            path.write_text(json.dumps({**record, "order": self._data_order(), "split": self._split()}, indent=2))

    def _split(self) -> dict[str, object]:
        return {_ON_A_RANK: compat.train_batch_size(self.trainer), _RANKS: self.trainer.args.world_size}

    def _split_differences(self, found: Checkpoint) -> str:
        """An older checkpoint has only the batch size, in the Trainer's state."""
        stored = found.record.get("split") or {_ON_A_RANK: found.state.get("train_batch_size")}
        return "" if self.trainer.args.auto_find_batch_size else differences(stored, self._split())

    def _data_order(self) -> dict[str, object]:
        """Everything that decides which pairs a step holds."""
        if self._order is None:
            args, data = self.trainer.args, self.trainer.train_dataset
            stored = isinstance(data, Dataset)
            self._order = {
                "the number of pairs": len(data) if stored else None,
                _FINGERPRINT: ids_fingerprint(data) if stored and id_columns(data.column_names) else None,
                "the pairs in a step": self._batch_size() * args.gradient_accumulation_steps,
                "the seed": data_seed(args),
                "`train_sampling_strategy`": args.train_sampling_strategy,
                "`group_by_prompt`": self.options.group_by_prompt,
            }
        return self._order

    def _batch_size(self) -> int:
        args = self.trainer.args
        return compat.train_batch_size(self.trainer) * (1 if args.accelerator_config.split_batches else args.world_size)

    def _steps_per_epoch(self) -> int | None:
        args, data = self.trainer.args, self.trainer.train_dataset
        if not isinstance(data, Dataset) or compat.overridden(self.trainer, *compat.LOADER_METHODS):
            return None
        batches = (math.floor if args.dataloader_drop_last else math.ceil)(len(data) / self._batch_size())
        return max(math.ceil(batches / args.gradient_accumulation_steps), 1)

    def _check_restorable(self, found: Checkpoint, saved: RunSettings) -> None:
        """Whether the checkpoint's weights and optimizer fit this run. No setting overrules that."""
        trainer, config = self.trainer, None if saved.adapter else adapter_config(str(found.folder))
        stored = saved.adapter or (adapter_settings(config) if config else {})
        if changed := differences(stored, adapter_settings(getattr(trainer.model, "active_peft_config", None))):
            raise PrefPadError(
                f"{found.folder} has another adapter: {changed}. Use that run's settings, or start anew in another "
                "`output_dir`."
            )
        if not trainer.is_fsdp_enabled and any(found.folder.glob("pytorch_model_fsdp*")):
            raise PrefPadError(
                f"{found.folder} holds the optimizer in FSDP's form. Resume with FSDP, or start a new run with that "
                "folder as its model."
            )
        zero = trainer.args.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else {}
        divided = zero.get("zero_optimization", {}).get("stage") and not zero.get("checkpoint", {}).get(
            "load_universal"
        )
        if divided and (changed := differences(found.record.get("split", {}), {_RANKS: trainer.args.world_size})):
            raise PrefPadError(
                f"{found.folder} holds DeepSpeed's optimizer state in one part for each rank, and {changed}. Resume "
                "on as many ranks, or start a new run with that folder as its model."
            )

    def _check_resumable(self, found: Checkpoint, saved: RunSettings) -> None:
        self._check_restorable(found, saved)
        args, step, per_epoch = self.trainer.args, found.state["global_step"], self._steps_per_epoch()
        order, stored = self._data_order(), dict(found.record.get("order", {}))
        stored = {key: value for key, value in stored.items() if key != _FINGERPRINT or value}  # rows may be unencoded
        if args.auto_find_batch_size:  # the checkpoint's batch size is taken over
            stored.pop("the pairs in a step", None)
        settings, resplit = _settings_of(found, saved), self._split_differences(found)
        if resplit and getattr(self.recorder.method(), "with_kl", False):
            stored.pop(_FINGERPRINT, None)  # it covers the KL rows, which follow the batch size
            moved = differences(stored, order) or f"{resplit}, and KTO takes its KL term from each batch"
        else:
            moved = differences(stored, order)
        syncs = settings.get("sync_ref_model", getattr(args, "sync_ref_model", False))
        if syncs and step >= args.ref_model_sync_steps and not args.ignore_data_skip:
            raise PrefPadError(
                f"{found.folder} does not hold its reference, which `sync_ref_model` has moved. Start a new run with "
                "that folder as its model. To go on against the first reference, set `ignore_data_skip`."
            )
        # Without a record, the checkpoint's own count of epochs shows whether a step was as large.
        epochs, checkable = found.state.get("epoch"), per_epoch and not args.auto_find_batch_size
        if not found.record and epochs and checkable and abs(epochs * per_epoch - step) > 1 + 1e-6:
            moved = f"an epoch has about {step / epochs:.0f} steps there and {per_epoch} here"
        if moved and not args.ignore_data_skip:
            raise PrefPadError(
                f"{found.folder} belongs to a run with other data or batches: {moved}. Use that run's settings, or "
                "start anew in another `output_dir`. To go on from its weights all the same, set `ignore_data_skip`."
            )
        now = {**self.recorder.settings(), "the model": self.recorder.base.name}
        resplit = "" if self.recorder.method().movable else resplit
        changed = "; ".join(filter(None, [moved or resplit, differences(settings, now)]))
        planned = args.max_steps if args.max_steps > 0 else per_epoch and math.ceil(args.num_train_epochs * per_epoch)
        if planned and (step > planned or (step == planned and changed)):
            raise PrefPadError(
                f"{found.folder} belongs to another run, and would be returned untrained: it is at step {step}, and "
                f"this run ends at {planned}{f'; {changed}' if changed else ''}. Start anew in another `output_dir`."
            )
        if step == planned:
            warn(f"{found.folder} is at this run's last step, so nothing is left to train.")
        elif changed:
            warn(f"{found.folder} was trained otherwise: {changed}.")


def _settings_of(found: Checkpoint, saved: RunSettings) -> dict[str, object]:
    if saved.method and saved.base:
        return {**saved.method.settings, "the model": saved.base.name}
    return {key.strip("`"): value for key, value in found.record.get("settings", {}).items()}  # as in version 1


def _named(folder: Path) -> Checkpoint:
    if (found := _read_if_whole(folder)) is None:
        raise PrefPadError(
            f"{folder} is not a whole checkpoint: it has no readable {STATE}. Name another, or set "
            "`resume_from_checkpoint` to true for the latest whole one."
        )
    return found


def _latest(output_dir: Path) -> Checkpoint:
    steps = {int(step): path for path in output_dir.glob("checkpoint-*") if (step := path.name[11:]).isdigit()}
    whole: list[Checkpoint] = []
    for _, path in sorted(steps.items(), reverse=True):
        if found := _read_if_whole(path):
            whole.append(found)
        elif not whole:
            warn(f"{path} was not written to the end, and is passed over.")
    if not whole:
        raise PrefPadError(
            f"There is no whole checkpoint in {output_dir}. Leave out `resume_from_checkpoint` to start anew."
        )
    furthest, newest = whole[0], max(whole, key=lambda found: found.record.get("written", 0))
    if newest.record.get("run", "") != furthest.record.get("run", ""):
        raise PrefPadError(
            f"{output_dir} holds checkpoints of two runs: {newest.folder.name} was written last, but "
            f"{furthest.folder.name} is further on. Name the one to resume in `resume_from_checkpoint`."
        )
    return furthest


def _read_if_whole(folder: Path) -> Checkpoint | None:
    try:
        state = json.loads((folder / STATE).read_text(encoding="utf-8"))
        record = json.loads((folder / RECORD).read_text(encoding="utf-8")) if (folder / RECORD).exists() else {}
    except (OSError, ValueError):
        return None
    return Checkpoint(folder, state, record) if "global_step" in state else None
