"""What a recipe writes about its run as it goes: `metrics.jsonl`, the summary, and `report.html`."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import MISSING, fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import TrainerCallback, TrainerState

from prefpad import notices, ranks
from prefpad.atomic import atomic_path, writing_to
from prefpad.encode.store import digest
from prefpad.encode.table import id_columns
from prefpad.errors import PrefPadError, ending_on_signals, postponing_signals
from prefpad.recipes.earlier import put_report_aside
from prefpad.recipes.log import Answers, figures
from prefpad.report import estimates
from prefpad.report.run_pages import run_as_html
from prefpad.report.summary import LIKELIHOOD, METRICS, PAGE, HeldOut, RunSummary, as_json
from prefpad.trainers.data import column

_SECONDS_BETWEEN_PAGES = 60
_MOST_STREAMED = 10_000  # rows of a held-out stream that are scored


class Reporter(TrainerCallback):
    """Every rank scores the held-out data, and the first one writes. `settings` are dataclasses, beside the config."""

    def __init__(self, trainer: Any, accuracy_key: str | None, answers: Answers | None, *settings: Any) -> None:
        self.trainer = trainer
        self.accuracy_key = accuracy_key
        self.answers = answers
        self.folder = Path(trainer.args.output_dir)
        self.writes = trainer.is_world_process_zero()
        self.summary = RunSummary(
            "running", *_settings(trainer.args, *settings), trainer._first_objective.has_reference
        )
        self.scores_held_out = trainer.eval_dataset is not None and not isinstance(trainer.eval_dataset, dict)
        self._start: tuple[float, int] | None = None  # the time and step at which training began
        self._written = 0.0

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """However the block ends, the report is written, if training began."""
        with ending_on_signals() if self.writes else nullcontext():
            try:
                yield
            except Exception as error:
                self.summary.status = "failed"
                self.summary.error = str(error) if isinstance(error, PrefPadError) else repr(error)
                raise
            finally:
                if self.summary.status == "running":
                    self.summary.status = "stopped"
                if self.writes and self._start:
                    # A failure to write must not hide what ended the run.
                    quiet = nullcontext() if self.summary.status == "finished" else suppress(PrefPadError)
                    with quiet, postponing_signals():
                        self._write()

    def on_train_begin(self, args: Any, state: TrainerState, control: object, **kwargs: Any) -> None:
        needs_start = self.scores_held_out and not self.summary.has_reference and self.trainer.model.can_generate()
        if needs_start and not state.global_step:
            self.summary.before = self._score()[1].get("score", {})
        with ranks.failing_together(), writing_to(self.folder):
            if self.writes:
                earlier = put_report_aside(self.folder)
                if earlier and state.global_step:
                    self.summary.before = earlier.before
                    if self.answers:
                        self.answers.take_over(earlier.samples)
                with atomic_path(self.folder / METRICS) as path:
                    path.write_text("".join(f"{as_json(entry)}\n" for entry in state.log_history))
                self._start = time.monotonic(), state.global_step
                self._write_now_and_then()

    def on_log(self, args: Any, state: TrainerState, control: object, **kwargs: Any) -> None:
        if self._start:
            with writing_to(self.folder / METRICS), (self.folder / METRICS).open("a") as file:
                print(as_json(state.log_history[-1]), file=file)
            self._write_now_and_then()

    def finish(self) -> None:
        """With the model as it was saved."""
        if self.scores_held_out:
            self.summary.held_out, means = self._score()
            if self.trainer.model.can_generate():
                self.summary.after = means.get("score", {})
                self.summary.before = means.get("reference", self.summary.before)
        if self.answers and self.answers.prompts and self.writes:
            self.answers.answer_again()
            self.summary.samples = self.answers.samples
        self.summary.status = "finished"

    def figures(self) -> dict[str, str]:
        found = figures(self.trainer, self.accuracy_key)
        if held := self.summary.held_out:
            name = f"saved model's {LIKELIHOOD if held.measure == LIKELIHOOD else 'accuracy'}"
            found[name] = f"{held.text(held.estimate())} on {len(held.margins):,} held out"
        elif (accuracy := self._last_accuracy()) is not None:
            found["last held-out accuracy"] = accuracy.text(".1%", ".0%")
        if drift := self.summary.drift:
            found["log-prob drift"] = ", ".join(f"{change:+.3g} {side}" for side, change in drift.items())
        return found

    def _last_accuracy(self) -> estimates.Estimate | None:
        """Of a run that did not finish, from its log."""
        key = f"eval_{self.accuracy_key}"
        logged = [entry[key] for entry in self.trainer.state.log_history if key in entry and entry["step"]]
        columns = getattr(self.trainer.eval_dataset, "column_names", None) or ()
        if not logged or "prompt_key" not in columns or "token" in key:
            return None
        prompts = column(self.trainer.eval_dataset, "prompt_key")
        return estimates.accuracy(np.full(len(prompts), logged[-1]), prompts)

    def _write_now_and_then(self) -> None:
        """So that a killed run has a page too. Checkpoints that are pushed would take it along, prompts and all."""
        if time.monotonic() > self._written + _SECONDS_BETWEEN_PAGES or not self._written:
            self._written = time.monotonic()
            self._write(with_texts=not self.trainer.args.push_to_hub)

    def _write(self, *, with_texts: bool = True) -> None:
        summary = self.summary
        state = self.trainer.state
        summary.step = state.global_step
        summary.steps = state.max_steps
        summary.figures = self.figures()
        if self._start and summary.status != "finished" and (steps := state.global_step - self._start[1]):
            summary.figures["seconds a step"] = f"{(time.monotonic() - self._start[0]) / steps:.3g}"
        if with_texts:
            summary.notices = list(notices.given)
            summary.samples = self.answers.samples if self.answers else []
        summary.write(self.folder)
        with atomic_path(self.folder / PAGE) as path:
            path.write_text(run_as_html(str(self.folder), summary, state.log_history), encoding="utf-8")

    def _score(self) -> tuple[HeldOut | None, dict[str, dict[str, float]]]:
        """With the mean of each kind of score, for the chosen and for the rejected replies."""
        dataset = self.trainer.eval_dataset
        if not isinstance(dataset, Dataset):
            dataset = Dataset.from_list(list(islice(dataset, _MOST_STREAMED)))
        if not (scores := self.trainer.score_rows(dataset)):
            return None, {}
        held = HeldOut(self._measure(scores[0]), [], [], [], [])
        sides: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for number, (row, found) in enumerate(zip(dataset, scores, strict=True)):
            content = digest([[name, list(row[name])] for name in id_columns(row) if not name.startswith("KL_")])[:16]
            for margin, replies in _contests(row, found):
                held.contents.append(content)
                held.places.append(f"{Path(row.get('origin_source', '')).name}:{row.get('origin_number', number)}")
                held.prompts.append(row.get("prompt_key", number))
                held.margins.append(margin)
                for kind in found.keys() & {"score", "reference"}:
                    for side, reply in replies.items():
                        sides[kind][side].append(found[kind][reply])
        means = {kind: {side: float(np.mean(own[side])) for side in sorted(own)} for kind, own in sides.items()}
        return held if held.margins else None, means

    def _measure(self, scores: Mapping[str, list[float]]) -> str:
        if "reward" not in scores:
            return LIKELIHOOD
        if not self.trainer.model.can_generate():
            return "a reward model's margins"
        if len(scores["reward"]) == 1:
            return "the signs of single replies' rewards"
        return "log-probs against a reference" if "reference" in scores else "log-probs with no reference"


def _contests(row: Mapping[str, Any], scores: Mapping[str, list[float]]) -> list[tuple[float, dict[str, int]]]:
    """The margins of a row, each with the replies that are its chosen and its rejected one."""
    if "reward" not in scores:
        return [(scores["score"][0] / max(scores["tokens"][0], 1), {"chosen": 0})]
    rewards = scores["reward"]
    if len(rewards) == 1:
        return [(rewards[0], {"chosen": 0}) if row["label"] else (-rewards[0], {"rejected": 0})]
    pairs = row.get("comparisons") or [{"better": 0, "worse": 1, "target": row.get("pair_target")}]
    decided = [(pair["better"], pair["worse"]) for pair in pairs if pair["target"] != 0.5]
    return [(rewards[better] - rewards[worse], {"chosen": better, "rejected": worse}) for better, worse in decided]


def _settings(*parts: Any) -> tuple[dict[str, Any], list[str]]:
    """All settings, and the names of those that are not at their defaults. No credential is among them."""
    values: dict[str, Any] = {}
    changed = []
    for part in reversed(parts):
        plain = part.to_dict() if hasattr(part, "to_dict") else vars(part)
        for each in fields(part):
            if each.init and each.name in plain and each.name != "hub_token":
                # `to_dict` masks every setting that is named like a credential.
                value = getattr(part, each.name) if each.name in ("pad_token", "eos_token") else plain[each.name]
                if isinstance(value, dict):
                    value = {key: inner for key, inner in value.items() if not str(key).endswith("token")}
                values[each.name] = value
                default = each.default if each.default_factory is MISSING else each.default_factory()
                if value != default and (default is not None or (value and each.name != "accelerator_config")):
                    changed.append(each.name)
    return values, list(dict.fromkeys(changed))
