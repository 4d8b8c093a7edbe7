"""A trainer's saves, in which a failure leaves the previous model whole, and the start of its runs."""

import copy
import json
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate.utils import extract_model_from_parallel, is_peft_model
from torch import Tensor
from transformers import Trainer

from prefpad import ranks
from prefpad.atomic import atomic_path, staged, writing_to
from prefpad.encode.saved import RunSettings
from prefpad.errors import PrefPadError
from prefpad.guard import FolderInUseError, only_writer, unused_name
from prefpad.models.loading import WEIGHT_FILES, run_settings
from prefpad.models.sharding import uses_fsdp2
from prefpad.models.standalone import remove_base_copy
from prefpad.models.tokenizers import saving_stop_tokens
from prefpad.models.weights import base_model, is_partitioned, reshard, whole
from prefpad.notices import say, warn
from prefpad.trainers.config import Options
from prefpad.trainers.data import held_out_seed
from prefpad.trainers.record import Recorder
from prefpad.trainers.resuming import Continuity
from prefpad.trainers.run_folder import (
    RECORD,
    STATE,
    Checkpoint,
    find_checkpoint,
    other_checkpoints,
    set_aside_checkpoints,
    unfinished_after,
)

KIND = "prefpad run"
VERSION = 3


@dataclass
class Checkpoints:
    trainer: Trainer
    recorder: Recorder
    options: Options
    resumed: Checkpoint | None = None  # where the latest call of `train` began
    _run_id: str = ""
    _continuity: Continuity | None = None
    _has_made_way: bool = False
    _being_saved: RunSettings | None = None

    def gathered_state(self, *, final: bool) -> dict[str, Tensor] | None:
        """Gather a sharded model's adapter, or all its weights for the `final` save. None leaves it to transformers.

        Beside the trained weights, peft saves the adapter that training started from, and resized embeddings.
        """
        trainer = self.trainer
        model = self.trainer.model
        if not uses_fsdp2(trainer) and not is_partitioned(model):
            return None
        reshard(model)
        adapters = set(model.peft_config) if is_peft_model(model) else set()
        if not adapters and not final:
            return None
        state = {}
        gathered = dict[int, Tensor]()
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
        try:
            with only_writer(target, self.trainer) if self.trainer.is_world_process_zero() else nullcontext():
                self._save_whole(write, target, record)
        except FolderInUseError:
            kept = unused_name(target, "_unsaved-")
            self._save_whole(write, kept, record)
            raise PrefPadError(f"Another run is writing {target}, so this model is saved in {kept} instead.") from None

    def _save_whole(self, write: Callable[[str | None], None], target: Path, record: RunSettings) -> None:
        remove_base_copy(target, keep=self.trainer.model.config.name_or_path)
        with writing_to(target), staged(target, ".partial", replaces=WEIGHT_FILES) as stage:
            if (target / "README.md").exists():  # peft adds to the model card that it finds
                shutil.copy(target / "README.md", stage)
            model = self.trainer.model
            processor = self.trainer.processing_class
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
        self._make_way(Path(run_dir))
        with writing_to(folder):
            if self.trainer.args.should_save:  # a step that is saved twice is not whole again until this save ends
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

    def find(self, wanted: str | Path | bool | None) -> Checkpoint | None:
        if not wanted:
            return None
        with ranks.failing_together():
            return find_checkpoint(wanted, Path(self.trainer.args.output_dir))

    def begin_run(self, resumed: Checkpoint | None) -> None:
        self.resumed = resumed
        self._run_id = uuid.uuid4().hex if resumed is None else resumed.run
        self._continuity = Continuity(self.trainer, self.recorder, self.options)
        self._has_made_way = False
        with ranks.failing_together():
            if resumed is not None:
                saved = run_settings(str(resumed.folder))
                self._continuity.take_over_beta(resumed, saved)
                self._continuity.check(resumed, saved)
            self._check_other_checkpoints()
        if resumed is None:
            return
        for path in unfinished_after(resumed):
            warn(f"{path} was not written to the end, and is passed over.")
        if not self.trainer.is_deepspeed_enabled and not (resumed.folder / "scheduler.pt").exists():
            warn(f"{resumed.folder} holds no optimizer, so that and the learning rate's schedule start anew.")
        say(f"Resuming from {resumed.folder}.")

    def check_restored(self) -> None:
        """Called before the first step, when the checkpoint's weights are in the model."""
        if self.resumed is None:
            return
        folder = self.resumed.folder
        problem = self.recorder.mismatch(run_settings(str(folder)))
        problem = problem and f"Resumed from {folder}, this is not the model that was trained: {problem}"
        if self.options.self_check:
            ranks.raise_together(problem and f"{problem} To go on all the same, set `self_check=False`.")
        elif problem:
            warn(problem)
        if self.resumed.state.get("best_global_step"):  # the Trainer may delete all others as it ends, with no save
            self._make_way(Path(self.trainer.args.output_dir))

    def _check_other_checkpoints(self) -> None:
        args = self.trainer.args
        others = other_checkpoints(Path(args.output_dir), self.resumed)
        if not others or not args.should_save or args.save_strategy == "no":
            return
        for model in filter(None, [self.recorder.base.name, self.recorder.reference]):
            if Path(model).is_dir() and any(map(Path(model).samefile, others)):
                raise PrefPadError(
                    f"This run's checkpoints could replace its model, {model}. Choose another `output_dir`."
                )
        if self.resumed is None:
            warn(
                f"{args.output_dir} has an earlier run's checkpoints. They move to a subfolder when this run first "
                "saves. To go on from them instead, set `resume_from_checkpoint`."
            )

    def _make_way(self, run_dir: Path) -> None:
        if not self._has_made_way:
            set_aside_checkpoints(self.trainer.args, run_dir, self.resumed)
            self._has_made_way = True

    def _write_record(self, folder: Path) -> None:
        batches = self._continuity or Continuity(self.trainer, self.recorder, self.options)
        record = {"format": KIND, "version": VERSION, "run": self._run_id, "written": time.time()}
        record["held_out_seed"] = held_out_seed(self.trainer.args, self.resumed)
        with atomic_path(folder / RECORD) as path:
            path.write_text(json.dumps({**record, "order": batches.data_order(), "split": batches.split()}, indent=2))
