"""The table of recipes, and what each does with its trainer: train, evaluate, save, and sum up."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from prefpad import notices, ranks
from prefpad.atomic import atomic_path
from prefpad.encode.settings import require_int
from prefpad.errors import PrefPadError, exit_on_error
from prefpad.guard import check_folder
from prefpad.models.tokenizers import warn_if_endless
from prefpad.notices import say, warn
from prefpad.progress import waiting
from prefpad.recipes.earlier import check_earlier_run, keeping_earlier_run
from prefpad.recipes.log import Answers, print_summary, restored_step, use_short_log
from prefpad.recipes.reporting import Reporter
from prefpad.report.summary import PAGE
from prefpad.trainers.arguments import Recipe
from prefpad.trainers.config import (
    PrefPadDPOConfig,
    PrefPadKTOConfig,
    PrefPadRewardConfig,
    PrefPadSFTConfig,
    has_fast_bf16,
)
from prefpad.trainers.dpo import PrefPadDPOTrainer
from prefpad.trainers.kto import PrefPadKTOTrainer
from prefpad.trainers.reward import PrefPadRewardTrainer
from prefpad.trainers.run_folder import holding_output
from prefpad.trainers.sft import PrefPadSFTTrainer

# The settings of a run that names no data.
DEMO = {
    "dataset_name": str(files("prefpad.recipes") / "sample.jsonl"),  # 80 pairs, model-written and model-labelled
    "num_train_epochs": 2,
    "per_device_train_batch_size": 8,
    "logging_steps": 4,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "eval_on_start": True,
    "save_strategy": "no",
}


def small_lora() -> dict[str, Any]:
    """The model of a run that names none."""
    return {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "use_peft": True,
        "dtype": "bfloat16" if has_fast_bf16() else "float32",
    }


@dataclass(frozen=True)
class RecipeKind:
    """`name` is also that of its module, whose docstring opens its `--help`."""

    name: str
    config_class: type
    trainer_class: type
    accuracy_key: str | None  # in the trainer's log. Unpaired replies have nothing to be ranked against
    demo_rate: float  # the learning rate of a run that names no model
    demo: dict[str, Any] = field(default_factory=dict)  # where a run that names no data departs from `DEMO`

    def settings(self, argv: Sequence[str] | None) -> Recipe:
        return Recipe.parse(
            self.config_class,
            argv,
            defaults={"output_dir": f"outputs/{self.name}", "validation_pairs": 64},
            without_model={**small_lora(), "learning_rate": self.demo_rate},
            without_data=DEMO | self.demo,
            about=import_module(f"prefpad.recipes.{self.name}").__doc__,
        )

    def main(self, argv: Sequence[str] | None = None) -> None:
        with exit_on_error():
            self.train(self.settings(argv))

    def train(self, recipe: Recipe) -> None:
        notices.given.clear()
        with waiting("Reading the data and loading the model"):
            train_dataset, eval_dataset = recipe.datasets()
            trainer = self.trainer_class(
                args=recipe.config, train_dataset=train_dataset, eval_dataset=eval_dataset, **recipe.model_arguments()
            )
        data = recipe.data
        settings = [recipe.mixture, data, recipe.model]
        train_and_save(
            trainer, data.dataset_name, self.accuracy_key, sample_prompts=data.sample_prompts, settings=settings
        )


RECIPES = {
    "dpo": RecipeKind("dpo", PrefPadDPOConfig, PrefPadDPOTrainer, "rewards/accuracies", 2e-4),
    # For KTO, each of the bundled pairs is two examples.
    "kto": RecipeKind("kto", PrefPadKTOConfig, PrefPadKTOTrainer, None, 2e-4, {"num_train_epochs": 1}),
    "reward": RecipeKind("reward", PrefPadRewardConfig, PrefPadRewardTrainer, "accuracy", 5e-4),
    # SFT imitates the chosen side of each.
    "sft": RecipeKind("sft", PrefPadSFTConfig, PrefPadSFTTrainer, "mean_token_accuracy", 5e-4),
}


def train_and_save(
    trainer: Any,
    dataset_name: str | None,
    accuracy_key: str | None = None,
    *,
    sample_prompts: int = 0,
    settings: Sequence[Any] = (),
) -> None:
    """`settings` are dataclasses that the report shows beside the trainer's config."""
    require_int("sample_prompts", sample_prompts, 0)
    with ranks.failing_together():  # before the lock is written there
        check_folder(Path(trainer.args.output_dir), models=[trainer.model.config.name_or_path])
    with holding_output(trainer):
        answers = Answers(trainer, sample_prompts) if sample_prompts else None
        kept = check_earlier_run(trainer)
        warn_if_endless(trainer.model, getattr(trainer.processing_class, "tokenizer", trainer.processing_class))
        use_short_log(trainer)
        if answers and answers.prompts:
            trainer.add_callback(answers)
        reporter = Reporter(trainer, accuracy_key, answers, *settings)
        trainer.add_callback(reporter)
        with reporter.reporting():
            if train_until_stopped(trainer):
                _finish(trainer, dataset_name, reporter, kept)
        trainer.accelerator.wait_for_everyone()
    trainer.end()  # a process group that is left open can abort the process as it exits


def _finish(trainer: Any, dataset_name: str | None, reporter: Reporter, kept: Path) -> None:
    args = trainer.args
    with keeping_earlier_run(trainer, kept), waiting("Saving the model"):
        trainer.save_model()
    evaluated = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
    if trainer.eval_dataset is not None and (trainer.state.global_step not in evaluated or args.load_best_model_at_end):
        with waiting("Evaluating"):
            trainer.evaluate()
    reporter.finish()
    if args.push_to_hub:  # before the report gets its texts, which quote the data
        trainer.push_to_hub(dataset_name=dataset_name)
    if trainer.is_world_process_zero():
        best = restored_step(args, trainer.state)
        saved = f"{args.output_dir} (the best checkpoint, from step {best})" if best else args.output_dir
        lines = reporter.figures() | {"saved to": saved, "report": str(Path(args.output_dir, PAGE))}
        print_summary(lines, reporter.answers.samples if reporter.answers else [])
        if collapse := reporter.summary.collapse:
            warn(f"This model has collapsed, whatever its accuracy: {collapse}. Lower --learning_rate.")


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
    """Talks to `recipes/train.sbatch` through `folder`. The script makes `stop` when time is running out. This keeps
    the path of the latest checkpoint in `checkpoint`, and makes `stopped` if the run ends with steps left to train.

    transformers' `enable_jit_checkpoint` lets each rank choose its own moment, and a save needs them all.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stopping = False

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
