"""Saving and resuming: a loadable model is always written, and a half-written checkpoint is never resumed from.

transformers writes `trainer_state.json` last. With a barrier before it, a checkpoint is whole when that file is.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import Trainer

from prefpad.errors import PrefPadError
from prefpad.notices import say, warn
from prefpad.trainers import ranks

_STATE = "trainer_state.json"


class Checkpoints(Trainer):
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint:
            with ranks.failing_together():
                resume_from_checkpoint = str(find_checkpoint(resume_from_checkpoint, Path(self.args.output_dir)))
            say(f"Resuming from {resume_from_checkpoint}.")
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under FSDP2, gather what is to be saved: the adapter alone, or the whole model for the final save."""
        peft = is_peft_model(self.model)
        if not self.is_fsdp_enabled or not self.accelerator.is_fsdp2 or (_internal_call and not peft):
            super().save_model(output_dir, _internal_call)
            return
        options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=peft)
        self._save(output_dir, state_dict=get_model_state_dict(self.model, options=options))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Write beside the target and rename, so that a failed save leaves the previous model whole."""
        if not self.args.should_save or self.is_distributed_loading_by_transformers:
            super()._save(output_dir, state_dict)
            return
        target = Path(output_dir or self.args.output_dir)
        partial = target / ".partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            if (target / "README.md").exists():  # peft adds to the model card that it finds
                shutil.copy(target / "README.md", partial)
            super()._save(str(partial), state_dict)
            written = [path.relative_to(partial) for path in partial.rglob("*") if path.is_file()]
            for name in written:
                (target / name).parent.mkdir(exist_ok=True)
                os.replace(partial / name, target / name)
            if any(name.match("model*.safetensors") for name in written):
                for old in target.glob("model*.safetensors*"):  # an earlier save's shards would be loaded instead
                    if old.relative_to(target) not in written:
                        old.unlink()
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:  # a folder from an earlier run is not whole again until this save ends
            Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}", _STATE).unlink(missing_ok=True)
        self.accelerator.wait_for_everyone()
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()


def find_checkpoint(wanted: Any, output_dir: Path) -> Path:
    """The checkpoint that was named, or for True (or "true" on a command line) the latest whole one."""
    if str(wanted).lower() != "true":
        if not _is_whole(Path(wanted)):
            raise PrefPadError(
                f"{wanted} is not a whole checkpoint: it has no readable {_STATE}. Name another, or set "
                "`resume_from_checkpoint` to true for the latest whole one."
            )
        return Path(wanted)
    steps = {int(step): path for path in output_dir.glob("checkpoint-*") if (step := path.name[11:]).isdigit()}
    for _, path in sorted(steps.items(), reverse=True):
        if _is_whole(path):
            return path
        warn(f"{path} was not written to the end, and is passed over.")
    raise PrefPadError(
        f"There is no whole checkpoint in {output_dir}. Leave out `resume_from_checkpoint` to start anew."
    )


def _is_whole(checkpoint: Path) -> bool:
    try:
        return "global_step" in json.loads((checkpoint / _STATE).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return False
