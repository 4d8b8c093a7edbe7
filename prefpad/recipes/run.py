"""What every recipe does with a trainer: train, evaluate, save, and sum up."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from prefpad import ranks
from prefpad.encode.settings import require_int
from prefpad.guard import check_folder
from prefpad.models.stopping import warn_if_endless
from prefpad.notices import printable
from prefpad.recipes.answers import Answers
from prefpad.recipes.earlier import check_earlier_run, keeping_earlier_run
from prefpad.recipes.job import train_until_stopped
from prefpad.recipes.log import accuracy_text, restored_step, use_short_log
from prefpad.trainers.config import has_fast_bf16
from prefpad.trainers.run_folder import holding_output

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


def train_and_save(
    trainer: Any, dataset_name: str | None, accuracy_key: str | None = None, *, sample_prompts: int = 0
) -> None:
    require_int("sample_prompts", sample_prompts, 0)
    with ranks.failing_together():  # before the lock is written there
        check_folder(Path(trainer.args.output_dir), models=[trainer.model.config.name_or_path])
    with holding_output(trainer):
        _run(trainer, dataset_name, accuracy_key, sample_prompts)
    trainer.end()  # a process group that is left open can abort the process as it exits


def _run(trainer: Any, dataset_name: str | None, accuracy_key: str | None, sample_prompts: int) -> None:
    args = trainer.args
    answers = Answers(trainer, sample_prompts) if sample_prompts else None
    kept = check_earlier_run(trainer)
    warn_if_endless(trainer.model, getattr(trainer.processing_class, "tokenizer", trainer.processing_class))
    use_short_log(trainer)
    if answers and answers.prompts:
        trainer.add_callback(answers)
    if not train_until_stopped(trainer):
        return
    with keeping_earlier_run(trainer, kept):
        trainer.save_model()
    evaluated = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
    if trainer.eval_dataset is not None and (trainer.state.global_step not in evaluated or args.load_best_model_at_end):
        trainer.evaluate()
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=dataset_name)
    if trainer.is_world_process_zero():
        history, saved = trainer.state.log_history, args.output_dir
        if best := restored_step(args, trainer.state):
            saved = f"{saved} (the best checkpoint, from step {best})"
            history = history[: -1 if "eval_loss" in history[-1] else None]  # that evaluation is no later step's
        print(printable(summary(history, accuracy_key, saved)))
        if answers and answers.prompts:
            print(answers.compared())
    trainer.accelerator.wait_for_everyone()


def summary(history: list[dict[str, float]], accuracy_key: str | None, output_dir: str) -> str:
    def course(key: str, form: str) -> str:
        values = [
            accuracy_text(entry, key) if form == ".0%" else format(entry[key], form)
            for entry in history
            if key in entry
        ]
        return " -> ".join(values if len(values) <= 5 else [values[0], "...", values[-1]])

    end = max(index for index, entry in enumerate(history) if "train_runtime" in entry)
    start = max((index for index, entry in enumerate(history[:end]) if "train_runtime" in entry), default=0)
    last = history[end]
    seconds = last["train_runtime"] - sum(entry.get("eval_runtime", 0) for entry in history[start:end])
    lines = {
        "training loss": course("loss", ".3f") or f"{last['train_loss']:.3f}",
        "held-out loss": course("eval_loss", ".3f"),
        "held-out reward accuracy": course(f"eval_{accuracy_key}", ".0%"),
    }
    if accuracy_key is None:  # unpaired replies have nothing to be ranked against
        lines["held-out desirable reward"] = course("eval_rewards/chosen", ".2f")
        lines["held-out undesirable reward"] = course("eval_rewards/rejected", ".2f")
    if last.get(unit := "examples" if "examples" in last else "pairs"):
        computed, padded = last["tokens/computed"], last["tokens/padded"]
        lines[f"{unit} a second"] = f"{last[unit] / seconds:.2f}" if seconds > 0 else ""
        lines["compute saved"] = f"{1 - computed / padded:.0%} ({computed:,} tokens for {padded:,} padded slots)"
    lines["saved to"] = output_dir
    width = max(map(len, lines)) + 1
    return "\n".join(["", *(f"{name:>{width}}  {value}" for name, value in lines.items() if value)])
