"""A recipe's side of `recipes/train.sbatch`. The two talk through three files in the folder `$PREFPAD_JOB_DIR`.

The script makes `stop` when time is running out. The recipe keeps the path of its latest checkpoint in `checkpoint`,
and makes `stopped` if it ends with steps left to train.
"""

import os
from pathlib import Path

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from prefpad import ranks
from prefpad.atomic import atomic_path
from prefpad.errors import PrefPadError
from prefpad.notices import say


def train_until_stopped(trainer: Trainer) -> bool:
    """Trains, and returns whether the run is complete. If it is not, a checkpoint holds its last step."""
    if folder := os.getenv("PREFPAD_JOB_DIR"):
        if trainer.args.save_only_model:
            raise PrefPadError("With `save_only_model`, a requeued job would lose its optimizer's state. Turn it off.")
        trainer.add_callback(_Job(Path(folder)))
    try:
        trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
    except _Stopped:
        say(f"Stopped at step {trainer.state.global_step} of {trainer.state.max_steps}, with a checkpoint to resume.")
        return False
    return True


class _Stopped(Exception):
    """A run that ended in the Trainer's own way would evaluate, and might delete its last checkpoint for its best."""


class _Job(TrainerCallback):
    """transformers' `enable_jit_checkpoint` lets each rank choose its own moment, and a save needs them all."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.stopping = folder, False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.stopping = not ranks.everywhere(not (self.folder / "stop").exists())
        control.should_save |= self.stopping

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        stops = self.stopping and not control.should_training_stop
        with ranks.failing_together():
            if state.is_world_process_zero:
                self._write("checkpoint", Path(args.output_dir, f"checkpoint-{state.global_step}").resolve())
                if stops:
                    self._write("stopped", "")
        if stops:
            raise _Stopped

    def _write(self, name: str, text: str | Path) -> None:
        with atomic_path(self.folder / name) as path:
            path.write_bytes(os.fsencode(text))
