"""Rounds of sampling, ranking and training. Each step is a command in a process of its own, and is printed.

`rounds.json` has a hash of what each step's result was made from: its words, and the files and models that they name.
A step is skipped exactly when that is unchanged. A result that is out of date is set aside, and made anew.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from prefpad.atomic import atomic_path, writing_to
from prefpad.data.counts import RowCounts
from prefpad.data.source import open_source, read_candidates
from prefpad.encode.saved import FILE as SETTINGS_FILE
from prefpad.encode.saved import differences
from prefpad.encode.store import digest
from prefpad.errors import PrefPadError
from prefpad.guard import LOCK, unused_name
from prefpad.loop.graders import RewardFunction
from prefpad.loop.inputs import file_hash, model_hash, prompt_content
from prefpad.notices import printable, repeating

RECORD = "rounds.json"
VERSION = 2
_PROGRAMS = {"prefpad": "prefpad", "accelerate": "accelerate.commands.accelerate_cli"}
# Each method's recipe and its flags, the file that it trains on, and the flags by which `rank` writes that.
METHODS = {
    "dpo": (["prefpad.recipes.dpo"], "pairs.jsonl", ["-o"]),
    "groups": (["prefpad.recipes.dpo", "--group_loss", "pairs"], "groups.jsonl", ["--scores"]),
    "kto": (["prefpad.recipes.kto"], "labelled.jsonl", ["--kto", "-o"]),
    "sft": (["prefpad.recipes.sft"], "best.jsonl", ["--best", "-o"]),
}
_READING = ("split", "config", "columns", "encoding")
_WITHOUT_EFFECT = ("concurrency", "timeout", "retries")
# The settings that version 1 recorded, in the order in which a round's steps come to depend on them.
_EARLIER_SAMPLING = ("model", "prompts", "held_out", "sample")
_EARLIER_RANKING = (*_EARLIER_SAMPLING, "reward", "judge", "pairs", "method", "graders")
_EARLIER_TRAINING = (*_EARLIER_RANKING, "train")


@dataclass(frozen=True, kw_only=True)
class RoundSettings:
    """The lists hold flags: of `sample`, of `rank` about the graders and about the pairs, and of the recipe."""

    model: str
    prompts: str
    held_out: str
    method: str
    functions: list[str]
    reward_model: str | None
    graders: list[str]  # the flags for the judge and the weights
    sample: list[str]
    rank: list[str]
    pairs: list[str]
    train: list[str]


class StepRecord:
    """The record of a folder's steps. Version 1 had only the settings, which vouch for the results."""

    def __init__(self, folder: Path, settings: RoundSettings) -> None:
        self.folder = folder
        self._record: dict[str, Any] = {"version": VERSION, "steps": {}}
        self._as_version_1 = vars(settings) | {"reward": settings.reward_model, "judge": settings.rank}
        self._as_version_1["graders"] = settings.functions + settings.graders
        for name in ("prompts", "held_out"):  # the demo's were not named
            if Path(getattr(settings, name)).parent == folder:
                del self._as_version_1[name]
        self._hash = cache(_named_hash)
        path = folder / RECORD
        if path.is_file():
            stored = {}
            with suppress(ValueError, TypeError):
                stored = dict(json.loads(path.read_bytes()))
            if stored.get("version") == 1:
                self._record["version_1"] = stored | {"method": "dpo", "graders": []}
            elif stored.get("version") == VERSION and isinstance(stored.get("steps"), dict):
                self._record = stored
            else:
                raise PrefPadError(f"{path} is not a file that this prefpad wrote. Name another --output.")
        elif any(file.name != LOCK and file.name not in _inputs_in(folder, settings) for file in folder.iterdir()):
            raise PrefPadError(f"{folder} is not empty. Name another --output.")
        self._save()

    def run(self, result: Path, words: Sequence[object], *inputs: object, earlier: tuple[str, ...] = ()) -> None:
        """Make `result`, a file or a model's folder, with this command, unless it is made from the same already.

        `inputs` are hashes of what the words do not show. `earlier` are the settings on which it depended in version 1.
        """
        command = [*map(str, words)]
        essential = _split_flags(command, _WITHOUT_EFFECT)[1]
        named = [word for word in essential[2:] if word != str(result)]
        entry = {"command": essential, "inputs": digest([inputs, list(map(self._hash, named))])}
        name = result.relative_to(self.folder).as_posix()
        stored = self._record["steps"].get(name)
        if stored is None and self._is_vouched_for(earlier):
            stored = entry | {"done": _is_whole(result)}
        is_same = stored is not None and entry.items() <= stored.items()
        if is_same and stored["done"] and _is_whole(result):
            print(printable(f"{result} is up to date."), flush=True)
        else:
            if not is_same:
                _set_aside(result)
            if stored is None or stored["command"] != essential:  # else it knows which of its replies still hold
                _set_aside(result.with_name(f"{result.name}.partial"))
            if earlier and not is_same:  # what version 1 made from here on is from other inputs
                self._record.pop("version_1", None)
            self._note(name, entry | {"done": False})
            _execute(command + _flags_to_go_on(command, result), result)
            self._hash.cache_clear()
        self._note(name, entry | {"done": True})

    def remembered(self, name: str, files: list[str], measure: Callable[[], Any]) -> Any:
        """A JSON value that depends only on these files and models."""
        inputs = digest([[file, self._hash(file)] for file in files])
        if self._record["steps"].get(name, {}).get("inputs") != inputs:
            self._note(name, {"inputs": inputs, "value": measure()})
        return self._record["steps"][name]["value"]

    def _is_vouched_for(self, names: tuple[str, ...]) -> bool:
        now = {name: value for name, value in self._as_version_1.items() if name in names}
        return bool(names) and "version_1" in self._record and not differences(self._record["version_1"], now)

    def _note(self, name: str, entry: dict[str, Any]) -> None:
        self._record["steps"][name] = entry
        self._save()

    def _save(self) -> None:
        with atomic_path(self.folder / RECORD) as temporary:
            temporary.write_text(json.dumps(self._record, indent=2) + "\n", encoding="utf-8")


class Rounds:
    def __init__(self, folder: Path, settings: RoundSettings) -> None:
        """Whatever can be checked without a model is checked now, and not after the first samples."""
        self.folder = folder
        self.settings = settings
        self.steps = StepRecord(folder, settings)
        functions = list(map(RewardFunction.load, settings.functions))
        self._needs_ids = any(function.takes_ids for function in functions)
        self._graders_hash = [[function.code for function in functions], model_hash(settings.reward_model)]
        self._start_hash = model_hash(settings.model)
        self._source_hashes = {name: self._source_hash(name) for name in (settings.prompts, settings.held_out)}

    def train(self, number: int, model: str) -> str:
        """Returns the new model. The one before it is the reference."""
        settings = self.settings
        folder = self.folder / f"round-{number}"
        recipe, file, output_flags = METHODS[settings.method]
        samples = self._sample(settings.prompts, model, folder / "samples.jsonl", number)
        data = folder / file
        self._rank(settings.prompts, samples, [*settings.pairs, *output_flags], data, _EARLIER_RANKING)
        run = folder / "run"
        own = ["--model_name_or_path", model, "--dataset_name", data, "--output_dir", run]
        inputs = (self._start_hash, self._source_hashes[settings.prompts])
        self.steps.run(
            run, ["accelerate", "launch", "-m", *recipe, *settings.train, *own], inputs, earlier=_EARLIER_TRAINING
        )
        if not (run / "adapter_config.json").exists():
            return str(run)
        merged = folder / "model"
        self.steps.run(merged, ["prefpad", "merge", run, "-o", merged], model_hash(model), earlier=_EARLIER_TRAINING)
        return str(merged)

    def evaluate(self, number: int, model: str) -> Path:
        """Returns the scores on the held-out prompts, and compares them with the last round's."""
        folder = self.folder / f"round-{number}"
        samples = self._sample(self.settings.held_out, model, folder / "held-out.jsonl", None)
        scores = folder / "scores.jsonl"
        keep_cut = [flag for flag in self.settings.pairs if flag == "--keep-cut"]
        self._rank(self.settings.held_out, samples, [*keep_cut, "--scores"], scores)
        if number:
            before = self.folder / f"round-{number - 1}" / scores.name
            self.steps.run(
                folder / "compare.html", ["prefpad", "compare", before, scores, "--html", folder / "compare.html"]
            )
        return scores

    def _sample(self, source: str, model: str, output: Path, seed: int | None) -> Path:
        seeding = [] if seed is None else ["--seed", seed]
        words = ["prefpad", "sample", source, "--model", model, *seeding, *self.settings.sample, "-o", output]
        self.steps.run(output, words, self._source_hashes[source], self._start_hash, earlier=_EARLIER_SAMPLING)
        return output

    def _rank(self, source: str, samples: Path, flags: list[str], output: Path, earlier: tuple[str, ...] = ()) -> None:
        settings = self.settings
        words = ["prefpad", "rank", samples, *(word for spec in settings.functions for word in ("--reward", spec))]
        if self._needs_ids:
            words += ["--tokenizer", settings.model]
        if settings.reward_model:
            words += ["--model", settings.reward_model]
        words += [*settings.graders, *settings.rank, *flags, output]
        self.steps.run(output, words, self._graders_hash, self._source_hashes[source], earlier=earlier)

    def _source_hash(self, name: str) -> str:
        """Of the prompts with their images and other columns, wherever they lie."""
        found = ""
        with repeating():  # `sample` will say what there is to say
            source = open_source(name, **_split_flags(self.settings.sample, _READING)[0])
            for example in read_candidates(source, RowCounts(), replies=False):
                found = digest([found, prompt_content(example), example.row])
        return found


def _split_flags(words: list[str], names: tuple[str, ...]) -> tuple[dict[str, Any], list[str]]:
    """The values of the flags with these names, and the other words."""
    parser = argparse.ArgumentParser("prefpad rounds", add_help=False, allow_abbrev=False)
    for name in names:
        parser.add_argument(f"--{name}")
    values, others = parser.parse_known_args(words)
    return vars(values), others


def _named_hash(word: str) -> str | None:
    """Of the file or model that a word names. Any other folder may be an output, as `--report_to wandb` has one."""
    name = os.path.expanduser(word.partition("=")[2] if word.startswith("--") else word)
    is_other_folder = os.path.isdir(name) and not any(Path(name).glob("*config.json"))
    return None if is_other_folder else file_hash(name)


def _inputs_in(folder: Path, settings: RoundSettings) -> list[str]:
    return [Path(name).name for name in (settings.prompts, settings.held_out) if Path(name).parent == folder]


def _is_whole(result: Path) -> bool:
    """A model's folder gets one of these files last."""
    return result.is_file() or (result / (SETTINGS_FILE if result.name == "run" else "config.json")).is_file()


def _set_aside(path: Path) -> None:
    if path.exists():
        kept = unused_name(path.parent, f"{path.name}.bak")
        with writing_to(path):
            path.rename(kept)
        print(printable(f"{path} was made from other inputs, and has moved to {kept}."), flush=True)


def _flags_to_go_on(command: list[str], result: Path) -> list[str]:
    """For a step that was stopped, and has left something in its folder."""
    if command[0] == "accelerate" and any(result.glob("checkpoint-*/trainer_state.json")):
        return ["--resume_from_checkpoint", "true"]
    return ["--overwrite"] if command[1] == "merge" and result.exists() else []


def _execute(command: list[str], result: Path) -> None:
    """A process of its own gives all its memory back, and may use several GPUs."""
    print(printable(f"\n$ {shlex.join(command)}"), flush=True)
    status = subprocess.run([sys.executable, "-m", _PROGRAMS[command[0]], *command[1:]], check=False).returncode
    if status or not _is_whole(result):
        raise PrefPadError("That step did not finish. Mend what it names, and run the rounds again to go on.")
