"""What a recipe prints: a short line for each logging step, a summary, and answers. Trackers still get every metric."""

import sys
import textwrap
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments

from prefpad.encode.settings import position_limit
from prefpad.models.pieces import piece_of
from prefpad.models.tokenizers import end_tokens
from prefpad.notices import printable, say, warn
from prefpad.progress import tracked
from prefpad.report.summary import is_tied
from prefpad.trainers.base import PrefPadTrainer

Entry = Mapping[str, Any]

_SHOWN = (
    ("loss", "loss", ".3f"),
    ("accuracy", "rewards/accuracies", ".0%"),
    ("accuracy", "accuracy", ".0%"),
    ("best first", "rewards/best_first", ".0%"),
    ("best first", "best_first", ".0%"),
    ("margin", "rewards/margins", ".3f"),
    ("margin", "margin", ".3f"),
    ("chosen log-prob{}", "logps/chosen", ".4g"),
    ("grad norm", "grad_norm", ".3g"),
    ("lr", "learning_rate", ".1e"),
)
_SPANS = 4
_LEAST_IN_A_SPAN = 2
_LEAST_FALL = 0.1  # of the chosen replies' log-prob
_LEAST_STANDARD_ERRORS = 3
_NEW_TOKENS = 96
_ROWS_SEARCHED = 1000
_PROMPT_CHARACTERS = 600


def use_short_log(trainer: PrefPadTrainer) -> None:
    """In place of transformers' printed dicts. The progress bar stays where there is a terminal to draw it on."""
    trainer.pop_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback) is not None and sys.stderr.isatty():
        trainer.add_callback(_Bar())
    trainer.add_callback(_Lines(trainer._first_objective.logs_mean))
    trained, total = _count_parameters(trainer.model)
    say(f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}).")


def restored_step(args: TrainingArguments, state: TrainerState) -> int | None:
    """The step whose checkpoint a finished run has gone back to, if any."""
    return state.best_global_step if args.load_best_model_at_end and state.best_model_checkpoint else None


def _figure(entry: Entry, key: str, form: str) -> str:
    return "tied" if is_tied(entry, key) else format(entry[key], form)


def line(entry: Entry, step: int, steps: int, per_token: bool = False) -> str | None:
    """
    >>> line({"loss": 0.61234, "rewards/accuracies": 0.75, "entropy": 1.5}, 4, 16)
    'step  4/16  loss 0.612  accuracy 75%'
    """
    prefix = "eval_" if "eval_loss" in entry else ""
    if f"{prefix}loss" not in entry:
        return None
    has_rewards = any(key.startswith(f"{prefix}rewards/") for key in entry)
    shown = _SHOWN if has_rewards else (_SHOWN[0], ("token accuracy", "mean_token_accuracy", ".1%"), *_SHOWN[1:])
    unit = "/token" if per_token else "/reply"
    figures = [
        f"{name.format(unit)} {_figure(entry, prefix + key, form)}"
        for name, key, form in shown
        if entry.get(prefix + key) is not None
    ]
    return "  ".join([f"step {step:{len(str(steps))}}/{steps}", *(["held out:"] if prefix else []), *figures])


def figures(trainer: Any, accuracy_key: str | None) -> dict[str, str]:
    """The course and the speed of a run, as far as it has come."""
    history = trainer.state.log_history
    if restored_step(trainer.args, trainer.state) and any("train_runtime" in entry for entry in history[-2:-1]):
        history = history[:-1]  # that evaluation is of the best checkpoint, and no later step's

    def course(key: str, form: str) -> str:
        values = [_figure(entry, key, form) for entry in history if key in entry]
        return " -> ".join(values if len(values) <= 5 else [values[0], "...", values[-1]])

    ends = [index for index, entry in enumerate(history) if "train_runtime" in entry]
    last = history[ends[-1]] if ends and history[ends[-1]]["step"] == trainer.state.global_step else {}
    accuracy = "token accuracy" if "token" in str(accuracy_key) else "reward accuracy"
    lines = {
        "training loss": course("loss", ".3f") or (f"{last['train_loss']:.3f}" if last else ""),
        "held-out loss": course("eval_loss", ".3f"),
        f"held-out {accuracy}": course(f"eval_{accuracy_key}", ".0%"),
    }
    if accuracy_key is None:  # unpaired replies have nothing to be ranked against
        lines["held-out desirable reward"] = course("eval_rewards/chosen", ".2f")
        lines["held-out undesirable reward"] = course("eval_rewards/rejected", ".2f")
    lines["held-out best first"] = course("eval_rewards/best_first", ".0%") or course("eval_best_first", ".0%")
    if unit := next(filter(last.get, ("groups", "examples", "pairs")), None):
        start = ends[-2] if len(ends) > 1 else 0
        seconds = last["train_runtime"] - sum(entry.get("eval_runtime", 0) for entry in history[start : ends[-1]])
        computed = last["tokens/computed"]
        padded = last["tokens/padded"]
        lines[f"{unit} a second"] = f"{last[unit] / seconds:.2f}" if seconds > 0 else ""
        lines["compute saved"] = f"{1 - computed / padded:.0%} ({computed:,} tokens for {padded:,} padded slots)"
    return {name: value for name, value in lines.items() if value}


def print_summary(lines: dict[str, str], samples: list[dict[str, str]]) -> None:
    """Every line of a sample is indented, so that none can pass for a heading."""
    width = max(map(len, lines)) + 1
    print(printable("".join(f"\n{name:>{width}}  {value}" for name, value in lines.items())))
    for sample in samples:
        print()
        for name, text in sample.items():
            print(f"{name:8}{textwrap.indent(printable(text), ' ' * 8).lstrip()}")


def steady_fall(history: Sequence[Entry], beta: float) -> float | None:
    """By how much the chosen replies' log-prob has fallen, if it fell in each quarter of the log and beyond its noise.

    It goes by the chosen reward. Where there is a reference, that leaves out how likely each batch was to begin with.
    """
    entries = [entry for entry in history if "rewards/chosen" in entry and "logps/chosen" in entry]
    if len(entries) < _SPANS * _LEAST_IN_A_SPAN or not beta:
        return None
    drift, logps = (np.array([entry[key] for entry in entries]) for key in ("rewards/chosen", "logps/chosen"))
    means = np.array([span.mean() for span in np.array_split(drift / beta, _SPANS)])
    fall = means[0] - means[-1]
    error = np.diff(drift / beta).std() / np.sqrt(len(entries) // _SPANS)
    least = max(_LEAST_FALL * abs(logps[: len(entries) // _SPANS].mean()), _LEAST_STANDARD_ERRORS * error)
    return float(fall) if (np.diff(means) < 0).all() and fall > least else None


class _Bar(ProgressCallback):
    def on_log(self, *args: Any, **kwargs: Any) -> None:
        """`_Lines` does the printing."""


class _Lines(TrainerCallback):
    def __init__(self, per_token: bool) -> None:
        self.per_token = per_token
        self.warned = False
        self.best_step: int | None = None  # once the model has gone back to that checkpoint

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: object, **kwargs: Any) -> None:
        often = f", with a line after every {state.logging_steps:,.0f}" if args.logging_strategy == "steps" else ""
        say(f"Training runs to step {state.max_steps:,}{often}.")

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: object, **kwargs: Any) -> None:
        self.best_step = restored_step(args, state)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: object, logs: Entry, **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        if text := line(logs, self.best_step or state.global_step, state.max_steps, self.per_token):
            tqdm.write(f"{text}  (the best checkpoint)" if self.best_step else text)
            sys.stdout.flush()
        if not self.warned and (fall := steady_fall(state.log_history, getattr(args, "beta", 0))):
            self.warned = True
            with tqdm.external_write_mode():
                warn(
                    f"The chosen replies' log-prob has fallen steadily, by {fall:.3g} so far. The loss still improves "
                    "if the rejected ones fall faster, but the model may get worse at both. Lower --learning_rate, or "
                    "add a likelihood term: --loss_type sigmoid sft for DPO, or --cpo_alpha for SimPO."
                )


class Answers(TrainerCallback):
    """Answers a few held-out prompts before and after training. Greedy decoding leaves the run as it would be."""

    def __init__(self, trainer: Trainer, count: int) -> None:
        self.trainer = trainer
        self.tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        self.prompts: list[tuple[int, ...]] = []
        self.samples: list[dict[str, str]] = []
        if not trainer.model.can_generate():
            warn("--sample_prompts is ignored, because a reward model writes no text.")
        elif trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            warn("--sample_prompts is ignored for a sharded model. Generate from the saved one instead.")
        else:
            rows = islice(trainer.eval_dataset or (), _ROWS_SEARCHED)
            texts = (row for row in rows if row.get("prompt_ids") and not row.get("prompt_images"))
            distinct = dict.fromkeys(tuple(row["prompt_ids"]) for row in texts)
            self.prompts = list(distinct)[:count]
            if len(self.prompts) < count:
                warn(f"--sample_prompts asks for {count} held-out text prompts, and {len(self.prompts)} were found.")

    def on_train_begin(self, args: object, state: TrainerState, *others: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            for prompt, answer in zip(self.prompts, self._answers(), strict=True):
                asked = self.tokenizer.decode(prompt, skip_special_tokens=True).strip()
                asked = asked if len(asked) <= _PROMPT_CHARACTERS else f"…{asked[-_PROMPT_CHARACTERS:]}"
                self.samples.append({"Prompt": asked, "Before": answer})

    def take_over(self, earlier: list[dict[str, str]]) -> None:
        """A resumed run shows the answers from before its first start."""
        known = {sample["Prompt"]: sample["Before"] for sample in earlier}
        for sample in self.samples:
            sample["Before"] = known.get(sample["Prompt"], sample["Before"])

    def answer_again(self) -> None:
        for sample, answer in zip(self.samples, self._answers(), strict=True):
            sample["After"] = answer

    def _answers(self) -> list[str]:
        model = self.trainer.model
        training = model.training
        seq2seq = model.config.is_encoder_decoder
        ends = end_tokens(model, self.tokenizer)
        found = []
        model.eval()
        for prompt in tracked(self.prompts, "Answering held-out prompts", len(self.prompts)):
            ids = torch.tensor([prompt], device=model.device)
            room = _NEW_TOKENS if seq2seq else (position_limit(model.config) or 1 << 30) - len(prompt)
            with self.trainer.accelerator.autocast():  # a trained head may be fp32 in a model of half precision
                written = model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=min(_NEW_TOKENS, room),
                    do_sample=False,
                    use_cache=True,
                    eos_token_id=ends,
                    pad_token_id=self.tokenizer.pad_token_id,
                )[0, 1 if seq2seq else len(prompt) :].tolist()
            text = self.tokenizer.decode(written, skip_special_tokens=True).strip()
            found.append(text if written[-1] in ends else f"{text}…")
        model.train(training)
        return found


def _count_parameters(model: nn.Module) -> tuple[int, int]:
    """The trainable ones and all, at their sizes before quantizing and sharding."""
    modules: list[Any] = list(model.modules())
    packed = {
        id(layer.weight): layer.in_features * layer.out_features for layer in modules if hasattr(layer, "quant_state")
    }

    def size(weight: nn.Parameter) -> int:
        return packed.get(id(weight)) or getattr(weight, "ds_numel", 0) or (piece_of(weight) or weight).shape.numel()

    weights = list(model.parameters())
    return sum(size(weight) for weight in weights if weight.requires_grad), sum(map(size, weights))
