"""What a recipe finds in its `output_dir`. A finished run is kept, and a model from elsewhere is refused."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers import Trainer, TrainingArguments

from prefpad import ranks
from prefpad.atomic import writing_to
from prefpad.encode.saved import REFERENCE
from prefpad.errors import PrefPadError, ending_on_signals, postponing_signals
from prefpad.guard import model_files, set_aside, unused_name
from prefpad.models.standalone import remove_base_copy
from prefpad.notices import warn
from prefpad.report.summary import METRICS, PAGE, SUMMARY, RunSummary
from prefpad.trainers.run_folder import place_for_earlier_run

_REPORT = (METRICS, PAGE, SUMMARY)
_WAITING_REPORT = "_earlier-report"  # a finished run's, until its model moves too


def check_earlier_run(trainer: Trainer) -> Path:
    """Returns the place for a finished run. Its checkpoints go there too, when the new run first saves one."""
    args = trainer.args
    folder = Path(args.output_dir)
    card = Path(args.output_dir, "README.md")
    kept = place_for_earlier_run(folder)
    with ranks.failing_together(), writing_to(folder):
        if not args.should_save:
            return kept
        if model_files(folder) and not (folder / "training_args.bin").exists():
            raise PrefPadError(f"{folder} holds a model that no trainer saved. Choose another `output_dir`.")
        if model_files(folder) and not _pushes_checkpoints(args):
            warn(f"{folder} holds a finished run. When this one ends, that moves to {kept}.")
        elif model_files(folder) and args.resume_from_checkpoint:
            warn(f"Each checkpoint that is pushed replaces the model in {folder}.")
        elif model_files(folder):
            put_report_aside(folder)
            _move_run(folder, kept, trainer.model.config.name_or_path)
            warn(f"{folder} held a finished run, which has moved to {kept}.")
        if card.is_file() and not re.search(rb"generated_from_trainer|library_name: peft", card.read_bytes()):
            set_aside(card)  # TRL writes the model card there
    return kept


def put_report_aside(folder: Path) -> RunSummary | None:
    """Returns the summary that was there. That of an unfinished run is left to be replaced."""
    paths = [folder / name for name in _REPORT if (folder / name).is_file()]
    try:
        earlier = RunSummary.read(folder)
    except PrefPadError:
        for path in paths:
            set_aside(path)
        return None
    if earlier.status == "finished":
        place = folder / _WAITING_REPORT
        place = unused_name(folder, f"{_WAITING_REPORT}-") if place.exists() or not model_files(folder) else place
        with postponing_signals():
            place.mkdir()
            for path in paths:
                path.rename(place / path.name)
    return earlier


@contextmanager
def keeping_earlier_run(trainer: Trainer, kept: Path) -> Iterator[None]:
    """For the final save. If that fails, the earlier run's files are put back."""
    args = trainer.args
    folder = Path(trainer.args.output_dir)
    if not args.should_save or _pushes_checkpoints(args) or not model_files(folder):
        yield
        return
    with writing_to(folder), ending_on_signals():
        try:
            _move_run(folder, kept, trainer.model.config.name_or_path)
            yield
        finally:
            with postponing_signals():
                if not model_files(folder):
                    _move_report(kept, folder / _WAITING_REPORT)
                    for path in _files_of_run(kept):
                        path.rename(folder / path.name)
                    with suppress(OSError):  # it may hold checkpoints
                        kept.rmdir()


def _move_run(folder: Path, kept: Path, model: str) -> None:
    """`model` is the one that the new run needs."""
    with postponing_signals():
        remove_base_copy(folder, keep=model)
        kept.mkdir(exist_ok=True)
        for path in _files_of_run(folder):
            path.rename(kept / path.name)
        _move_report(folder / _WAITING_REPORT, kept)


def _move_report(source: Path, target: Path) -> None:
    for name in _REPORT:
        if (source / name).exists():
            os.renames(source / name, target / name)  # which also removes a folder that it empties


def _files_of_run(folder: Path) -> list[Path]:
    return [*model_files(folder), *filter(model_files, [folder / REFERENCE])]


def _pushes_checkpoints(args: TrainingArguments) -> bool:
    """transformers copies each one's weights into `output_dir` first, long before the run ends."""
    return args.push_to_hub and args.hub_strategy != "end"
