"""Whether a run can go on from a checkpoint as the unbroken run would, and from where in its data."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

from datasets import Dataset
from transformers import Trainer
from transformers.trainer_utils import has_length

from prefpad import compat
from prefpad.encode.saved import BaseWeights, RunSettings, differences
from prefpad.encode.table import id_columns, ids_fingerprint
from prefpad.errors import PrefPadError
from prefpad.models.identity import adapter_settings, base_weights
from prefpad.models.loading import adapter_config
from prefpad.notices import say, warn
from prefpad.trainers.config import Options
from prefpad.trainers.data import data_seed
from prefpad.trainers.record import Recorder
from prefpad.trainers.run_folder import STATE, Checkpoint, best_checkpoint

_FINGERPRINT = "the data's fingerprint"
_RANKS = "the number of ranks"
_ON_A_RANK = "the batch size on each rank"


def take_up(trainer: Trainer, found: Checkpoint, start: tuple[int, int]) -> tuple[int, int]:
    """Mend the state that the Trainer has read. Returns the epoch to start in, and the micro-batches to skip in it.

    `start` is the Trainer's own answer. It puts every step of a stream into the first pass, and it takes one more step
    from a checkpoint that is at the run's end.
    """
    state = trainer.state
    _take_up_best(trainer, found)
    if state.global_step >= state.max_steps:
        return state.num_train_epochs, 0
    if has_length(trainer.train_dataset) or trainer.args.ignore_data_skip or not state.epoch:
        return start
    # A stream's `epoch` is its whole passes, plus the steps of this pass as a share of `max_steps`.
    passes = math.ceil(state.epoch) - 1
    steps = math.ceil((state.epoch - passes) * found.state["max_steps"] - 1e-4)
    state.epoch = passes + steps / state.max_steps
    return passes, steps * trainer.args.gradient_accumulation_steps


def _take_up_best(trainer: Trainer, found: Checkpoint) -> None:
    state = trainer.state
    best = best_checkpoint(found)
    state.best_model_checkpoint = None if best is None else str(best)
    if best is None and state.best_global_step and trainer.args.load_best_model_at_end:
        warn(f"Step {state.best_global_step} was the best, but was not saved. The best of the later ones is kept.")
        state.best_metric = None
        state.best_global_step = None


@dataclass
class Continuity:
    """Describes one run's batches for its checkpoints, and refuses a checkpoint that they do not continue."""

    trainer: Trainer
    recorder: Recorder
    options: Options
    _order: dict[str, object] | None = None

    def split(self) -> dict[str, object]:
        return {_ON_A_RANK: compat.train_batch_size(self.trainer), _RANKS: self.trainer.args.world_size}

    def _split_differences(self, found: Checkpoint) -> str:
        """An older checkpoint has only the batch size, in the Trainer's state."""
        stored = found.record.get("split") or {_ON_A_RANK: found.state.get("train_batch_size")}
        return "" if self.trainer.args.auto_find_batch_size else differences(stored, self.split())

    def data_order(self) -> dict[str, object]:
        """Everything that decides which pairs a step holds."""
        if self._order is None:
            args = self.trainer.args
            data = self.trainer.train_dataset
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
        args = self.trainer.args
        data = self.trainer.train_dataset
        if not isinstance(data, Dataset) or compat.overridden(self.trainer, *compat.LOADER_METHODS):
            return None
        batches = (math.floor if args.dataloader_drop_last else math.ceil)(len(data) / self._batch_size())
        return max(math.ceil(batches / args.gradient_accumulation_steps), 1)

    def _encoding_differences(self, saved: RunSettings) -> str:
        if saved.encoding is None or self.recorder.encoding is None:
            return ""
        return differences(asdict(saved.encoding), asdict(self.recorder.encoding))

    def _check_best(self, found: Checkpoint) -> None:
        step = found.state.get("best_global_step")
        was_saved = Path(found.state.get("best_model_checkpoint") or "").name == f"checkpoint-{step}"
        if self.trainer.args.load_best_model_at_end and was_saved and best_checkpoint(found) is None:
            raise PrefPadError(
                f"The best step so far is {step}, and its checkpoint is gone. Put checkpoint-{step} beside "
                f"{found.folder}, or turn off `load_best_model_at_end`."
            )

    def _check_reference(self, found: Checkpoint, saved: RunSettings) -> None:
        """No checkpoint holds a reference that is a model of its own, so the run must bring the same one."""
        name = self.recorder.reference
        base = self.recorder.base
        was = saved.reference.weights if saved.reference else None
        if was is None and saved.method and saved.base and saved.method.reference == saved.base.name:
            was = saved.base
        if not name or was is None or not self.options.self_check:
            return
        if _differ(was, base if name == base.name else base_weights(name, None)):
            raise PrefPadError(
                f"{found.folder} was trained against the reference {was.name}, and this run's, {name}, has other "
                "weight files. Give the model that the run started from. To go on all the same, set `self_check=False`."
            )

    def _check_restorable(self, found: Checkpoint, saved: RunSettings) -> None:
        """Whether the checkpoint's weights and optimizer fit this run. No setting overrules that."""
        trainer = self.trainer
        config = None if saved.adapter else adapter_config(str(found.folder))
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

    def take_over_beta(self, found: Checkpoint, saved: RunSettings) -> None:
        """A config that gives no `beta` goes on with the run's, whatever the default is today."""
        args = self.trainer.args
        beta = _settings_of(found, saved).get("beta")
        if not getattr(args, "sets_beta", True) and beta not in (None, args.beta):
            args.beta = beta
            self.trainer.beta = beta
            say(f"`beta` is {beta}, as it was for {found.folder}.")

    def check(self, found: Checkpoint, saved: RunSettings) -> None:
        self._check_restorable(found, saved)
        self._check_best(found)
        self._check_reference(found, saved)
        args = self.trainer.args
        step = found.step
        per_epoch = self._steps_per_epoch()
        order = self.data_order()
        stored = dict(found.record.get("order", {}))
        stored = {key: value for key, value in stored.items() if key != _FINGERPRINT or value}  # rows may be unencoded
        if args.auto_find_batch_size:  # the checkpoint's batch size is taken over
            stored.pop("the pairs in a step", None)
        settings = _settings_of(found, saved)
        resplit = self._split_differences(found)
        if resplit and getattr(self.recorder.objective(), "with_kl", False):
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
        epochs = found.state.get("epoch")
        checkable = per_epoch and not args.auto_find_batch_size
        if not found.record and epochs and checkable and abs(epochs * per_epoch - step) > 1 + 1e-6:
            moved = f"an epoch has about {step / epochs:.0f} steps there and {per_epoch} here"
        if moved or not isinstance(self.trainer.train_dataset, Dataset):  # nothing else tells a stream's ids
            moved = "; ".join(filter(None, [self._encoding_differences(saved), moved]))
        if moved and not args.ignore_data_skip:
            raise PrefPadError(
                f"{found.folder} belongs to a run with other data or batches: {moved}. Use that run's settings, or "
                "start anew in another `output_dir`. To go on from its weights all the same, set `ignore_data_skip`."
            )
        now = {**self.recorder.settings(), "the model": self.recorder.base.name}
        resplit = "" if self.recorder.objective().movable else resplit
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


def _differ(was: BaseWeights, now: BaseWeights) -> bool:
    """A folder may be a download of a Hub model, so the two differ for sure only if it is a checkpoint."""
    if was.fingerprint and now.fingerprint:
        return was.fingerprint != now.fingerprint
    if was.commit and now.commit:
        return was.commit != now.commit
    return bool(was.commit) and Path(now.name, STATE).exists()


def _settings_of(found: Checkpoint, saved: RunSettings) -> dict[str, object]:
    if saved.method and saved.base:
        return {**saved.method.settings, "the model": saved.base.name}
    return {key.strip("`"): value for key, value in found.record.get("settings", {}).items()}  # as in version 1
