"""The checkpoints in a run's folder: which to resume from, and keeping those of other runs out of this run's way.

transformers writes `trainer_state.json` last. With a barrier before it, a checkpoint is whole when that file is.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from transformers import Trainer, TrainingArguments

from prefpad import ranks
from prefpad.atomic import writing_to
from prefpad.errors import PrefPadError, postponing_signals
from prefpad.guard import only_writer, unused_name
from prefpad.notices import say

STATE = "trainer_state.json"
RECORD = "prefpad_run.json"


class Checkpoint(NamedTuple):
    """`record` names the run that wrote it, and its batches. It is empty if TRL or an older prefpad did."""

    folder: Path
    state: dict[str, Any]
    record: dict[str, Any]

    @property
    def step(self) -> int:
        return self.state["global_step"]

    @property
    def run(self) -> str:
        return self.record.get("run", "")


@contextmanager
def holding_output(trainer: Trainer) -> Iterator[None]:
    """Refuse a second run in the trainer's `output_dir`. Every rank makes this call, and the first takes the lock."""
    with ExitStack() as held:
        with ranks.failing_together():
            if trainer.is_world_process_zero():
                held.enter_context(only_writer(Path(trainer.args.output_dir), trainer))
        yield


def find_checkpoint(wanted: str | Path | bool, output_dir: Path) -> Checkpoint:
    """The checkpoint that was named, or for True (or "true" on a command line) the latest whole one."""
    if str(wanted).lower() == "true":
        return _latest(output_dir)
    if (found := _read_if_whole(Path(str(wanted)))) is None:
        raise PrefPadError(
            f"{wanted} is not a whole checkpoint: it has no readable {STATE}. Name another, or set "
            "`resume_from_checkpoint` to true for the latest whole one."
        )
    return found


def unfinished_after(found: Checkpoint) -> list[Path]:
    """The later checkpoints beside it that were not written to the end."""
    later = (path for step, path in _by_step(found.folder.parent).items() if step > found.step)
    return [path for path in later if _read_if_whole(path) is None]


def best_checkpoint(found: Checkpoint) -> Path | None:
    """Where the checkpoint of its run's best step is now. The path in the Trainer's state is stale after a move."""
    step = found.state.get("best_global_step")
    for path in (found.folder.with_name(f"checkpoint-{step}"), found.state.get("best_model_checkpoint")):
        best = _read_if_whole(Path(path)) if path else None
        if best is not None and best.step == step and best.run == found.run:
            return best.folder
    return None


def other_checkpoints(folder: Path, resumed: Checkpoint | None) -> list[Path]:
    """Those in `folder` that this run could overwrite or rotate out, and that did not lead up to its start."""
    if resumed is None:
        return sorted(path for path in folder.glob("checkpoint-*") if path.is_dir())
    others = []
    for step, path in _by_step(folder).items():
        if (found := _read_if_whole(path)) is None:
            continue
        same_run = found.run == resumed.run and (found.run or folder.samefile(resumed.folder.parent))
        if not same_run or step > resumed.step:
            others.append(path)
    return others


def set_aside_checkpoints(args: TrainingArguments, folder: Path, resumed: Checkpoint | None) -> None:
    """Every rank makes this call. Where each node saves, the first moves first, since they may share the folder."""
    for is_first in (True, False):
        with ranks.failing_together(), writing_to(folder):
            its_turn = args.should_save and is_first == (args.process_index == 0)
            if its_turn and (others := other_checkpoints(folder, resumed)):
                kept = place_for_earlier_run(folder)
                with postponing_signals():
                    kept.mkdir()
                    for path in others:
                        path.rename(kept / path.name)
                say(f"The checkpoints that this run could replace have moved to {kept}.")


def place_for_earlier_run(folder: Path) -> Path:
    return unused_name(folder, "_earlier-")  # `push_to_hub` leaves out names that start with an underscore


def _by_step(folder: Path) -> dict[int, Path]:
    steps = ((path.name.removeprefix("checkpoint-"), path) for path in folder.glob("checkpoint-*"))
    return dict(sorted((int(step), path) for step, path in steps if step.isdecimal()))


def _latest(output_dir: Path) -> Checkpoint:
    whole = [found for path in _by_step(output_dir).values() if (found := _read_if_whole(path))]
    if not whole:
        raise PrefPadError(
            f"There is no whole checkpoint in {output_dir}. Leave out `resume_from_checkpoint` to start anew."
        )
    furthest = whole[-1]
    newest = max(reversed(whole), key=lambda found: found.record.get("written", 0))
    if newest.run != furthest.run:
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
