"""A grid of runs, one after another, each in a subfolder of `output_dir`.

This process only watches, so a run that crashes takes nothing with it. A worker, which is this module run as a
program, trains. On one device it goes on to the next run, so the libraries are imported once.
"""

import gc
import glob
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product, takewhile
from pathlib import Path
from typing import Any

from prefpad.atomic import atomic_path
from prefpad.encode.store import digest
from prefpad.errors import PrefPadError, exit_on_error
from prefpad.guard import check_folder, only_writer
from prefpad.launching.launch import Launch, Launcher
from prefpad.notices import say, warn
from prefpad.progress import LIBRARIES, waiting
from prefpad.trainers.flags import is_on, names_given

STATE = "_prefpad_sweep.json"  # `push_to_hub` leaves out names that start with an underscore
_VERSION = 1
_LISTS = ("loss_type", "loss_weights", "lora_target_modules", "lora_modules_to_save")  # spaces divide their values
_NOT_SWEPT = ("config", "output_dir", "run_name", "resume_from_checkpoint")
# Runs that differ in nothing else need the same memory, and so share a plan.
_NO_MEMORY = ("learning_rate", "beta", "seed", "warmup_steps", "weight_decay", "num_train_epochs", "lr_scheduler_type")


@dataclass(frozen=True)
class SweepRun:
    """Its file `STATE` holds a digest of its `inputs`, `since` when it has had those, and its `status`."""

    folder: Path
    values: dict[str, str]
    flags: list[str]

    def state(self) -> dict[str, Any]:
        return _read_state(self.folder)

    def take_up(self, recipe: str) -> None:
        """What an earlier sweep did here counts only if it had the same inputs."""
        inputs = digest([recipe, self.flags, *_inputs(self.flags, self.folder.parent)])
        if self.state().get("inputs") != inputs:
            _update_state(self.folder, inputs=inputs, since=time.time(), status="waiting")
        elif self.state()["status"] == "finished" and any(self.folder.glob("*model*")):
            say(f"{self.folder} is finished already.")
        else:
            _update_state(self.folder, status="waiting")

    def flags_now(self) -> list[str]:
        saved = (path.stat().st_mtime for path in self.folder.glob("checkpoint-*/trainer_state.json"))
        resumes = max(saved, default=0) >= self.state().get("since", time.time())
        return [*self.flags, "--resume_from_checkpoint", "true"] if resumes else self.flags


def grid(recipe: str, flags: Sequence[str], sweeps: Sequence[str]) -> list[SweepRun]:
    axes: dict[str, list[str]] = {}
    for text in sweeps:
        key, _, listed = text.partition("=")
        key = key.strip().lstrip("-").replace("-", "_")
        values = [value.strip() for value in listed.split(",")]
        if not key.isidentifier() or not all(values):
            raise PrefPadError(f"--sweep {text} is not a setting with its values. Write it as --sweep beta=0.05,0.1.")
        if key in axes or len(set(values)) < len(values):
            raise PrefPadError(f"--sweep {text} repeats a setting or a value. Give each once.")
        if key in _NOT_SWEPT:
            raise PrefPadError(f"`{key}` cannot be swept. Sweep settings such as `beta` and `learning_rate`.")
        axes[key] = values
    given = names_given(flags, "output_dir", "push_to_hub", "resume_from_checkpoint")
    if is_on(given.get("push_to_hub")) or given.get("resume_from_checkpoint"):
        raise PrefPadError(
            "A sweep takes neither `push_to_hub` nor `resume_from_checkpoint`. It resumes by itself, and you can "
            "upload the best run afterwards."
        )
    root = Path(str(given.get("output_dir") or f"outputs/{recipe}-sweep"))
    runs = []
    for point in product(*axes.values()):
        chosen = dict(zip(axes, point, strict=True))
        folder = root / _folder_name(chosen)
        own = [word for key, value in chosen.items() for word in _flag(key, value)]
        place = ["--output_dir", str(folder), "--run_name", folder.name]
        runs.append(SweepRun(folder, chosen, [*flags, *own, "--cache_reference", *place]))
    return runs


def launches(recipe: str, runs: Sequence[SweepRun], launcher: Launcher) -> dict[Path, Launch]:
    """By each run's folder. One that does not fit is left out."""
    plans: dict[str, Launch | None] = {}
    found = {}
    for run in runs:
        key = str({name: value for name, value in run.values.items() if name not in _NO_MEMORY})
        if key not in plans:
            try:
                plans[key] = launcher.choose(recipe, run.flags)
            except PrefPadError as error:
                plans[key] = None
                warn(f"{run.folder.name} is left out, with any run that needs as much. {error}")
        if launch := plans[key]:
            found[run.folder] = launch
    return found


def train_all(recipe: str, runs: Sequence[SweepRun], launcher: Launcher) -> list[SweepRun]:
    """Returns the runs that are not finished in the end."""
    root = runs[0].folder.parent
    check_folder(root)
    with only_writer(root):
        for run in runs:
            run.take_up(recipe)
        chosen = launches(recipe, [run for run in runs if run.state()["status"] == "waiting"], launcher)
        while left := [run for run in runs if run.folder in chosen and run.state()["status"] == "waiting"]:
            launch = chosen[left[0].folder]
            # A tracker's client lasts as long as its process, and would log all runs as one.
            is_tracked = names_given(left[0].flags, "report_to").get("report_to") not in (None, "none", [])
            alike = list(takewhile(lambda run: chosen[run.folder] == launch, left))  # noqa: B023
            batch = alike if launch.is_one_process and not is_tracked else left[:1]
            jobs = [[str(run.folder), run.flags_now(), launch.line(recipe, run.flags_now())] for run in batch]
            _supervise(*launch.command("prefpad.launching.sweep", [recipe, *map(json.dumps, jobs)]))
            if left[0].state()["status"] == "waiting":  # the worker never reached it
                _update_state(left[0].folder, status="started")
    return [run for run in runs if run.state()["status"] != "finished"]


def _supervise(command: list[str], variables: dict[str, str]) -> None:
    """A signal that ends this process first ends the worker, which leaves its run's report."""
    with subprocess.Popen(command, env={**os.environ, **variables}) as worker:
        try:
            worker.wait()
        except BaseException as stop:
            if isinstance(stop, KeyboardInterrupt):  # a terminal has sent it to the worker too, but `kill` has not
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(2)
            worker.send_signal(signal.SIGTERM)
            worker.wait()
            raise
    if worker.returncode < 0:
        warn(f"The run was ended by {signal.Signals(-worker.returncode).name}. The sweep goes on.")


def _work(recipe: str, jobs: Sequence[str]) -> None:
    """After a failure it ends, because the device may be unusable, unless the run's settings were at fault."""
    with waiting(LIBRARIES):
        from prefpad.recipes.run import RECIPES
    is_first_rank = os.getenv("RANK", "0") == "0"
    for folder, flags, line in map(json.loads, jobs):
        if is_first_rank:
            _update_state(Path(folder), status="started")
            print(f"\n{line}", flush=True)
        try:
            with exit_on_error():
                settings = RECIPES[recipe].settings(flags)
        except SystemExit:
            continue
        with exit_on_error():
            RECIPES[recipe].train(settings)
        if is_first_rank:
            _update_state(Path(folder), status="finished")
        del settings
        gc.collect()  # a trainer and its parts refer to each other, and the next run needs their memory


def _flag(key: str, value: str) -> list[str]:
    return [f"--{key}", *value.split()] if key in _LISTS else [f"--{key}={value}"]


def _folder_name(values: dict[str, str]) -> str:
    """
    >>> _folder_name({"beta": "0.1", "learning_rate": "1e-5"}), _folder_name({"dataset_name": "../a b.csv"})[:-9]
    ('beta=0.1,learning_rate=1e-5', 'dataset_name=.._a_b.csv')
    """
    name = ",".join(f"{key}={value}" for key, value in values.items())
    safe = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:200]
    return name if safe == name else f"{safe}-{digest([name])[:8]}"


def _inputs(flags: list[str], root: Path) -> Iterator[object]:
    """The YAML file's settings, and the size and time of each file of a local model or data set."""
    names = ("model_name_or_path", "dataset_name", "eval_dataset_name", "chat_template")
    given = names_given(flags, *names[2:])
    yield json.dumps(given, sort_keys=True, default=str)
    mixed = [entry.get("path") for entry in given.get("datasets") or () if isinstance(entry, dict)]
    for name in filter(None, [*map(given.get, names), *mixed]):
        pattern = os.path.expanduser(str(name))
        pattern = f"{glob.escape(pattern)}/**" if os.path.isdir(pattern) else pattern
        for path in sorted([pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)):
            if os.path.isfile(path) and not Path(path).resolve().is_relative_to(root.resolve()):
                yield path, os.path.getsize(path), os.stat(path).st_mtime_ns


def _read_state(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / STATE).read_bytes())
    except (OSError, ValueError):
        return {}


def _update_state(folder: Path, **changes: object) -> None:
    state = _read_state(folder) | changes | {"version": _VERSION}
    with atomic_path(folder / STATE) as path:
        path.write_text(json.dumps(state))


if __name__ == "__main__":
    _work(sys.argv[1], sys.argv[2:])
