"""Rounds of DPO on a model's own replies: sample, rank, train, and compare with the round before.

    python recipes/rounds.py
    python recipes/rounds.py --model my-sft-model --reward my-reward-model --prompts train.jsonl \\
        --held-out test.jsonl --sample="-n 8" --train="--use_peft --learning_rate 5e-6"

With no --model, it teaches GPT-2 to continue film reviews in a positive way, as in the DPO paper, and needs no GPU.
Each step is a command of its own, and is printed. Run the script again, and it goes on after the last finished step.
"""

import argparse
import itertools
import json
import random
import shlex
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from prefpad.atomic import atomic_path
from prefpad.encode.saved import differences
from prefpad.errors import PrefPadError, exit_on_error
from prefpad.notices import printable
from prefpad.report.estimates import Estimate, mean

DEMO = {
    "model": "openai-community/gpt2",
    "reward": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sample": "-n 4 --max-new-tokens 24",
    "judge": "--label POSITIVE",
    "pairs": "--keep-cut",  # GPT-2 seldom ends a text by itself
    "train": "--use_peft --learning_rate 5e-4 --num_train_epochs 2 --per_device_train_batch_size 16",
}
# The openings of the reviews are model-written, and are every way to join these three parts.
WHEN = (
    "",
    "Overall, ",
    "For me, ",
    "To be honest, ",
    "In the end, ",
    "I saw it last night, and ",
    "Looking back, ",
    "I must say ",
)
WHAT = ("this movie", "this film", "the story", "the acting", "the script", "the ending", "the cast", "the sequel")
HOW = ("is", "was", "felt", "seemed", "has")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="The model to start from. Merge an adapter first.")
    parser.add_argument("--reward", help="The reward model.")
    parser.add_argument("--prompts", help="The prompts to train on, in any file that prefpad reads.")
    parser.add_argument("--held-out", help="Other prompts, on which the rounds are compared.")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("outputs/rounds"), help="A folder of its own.")
    parser.add_argument("--sample", metavar="FLAGS", help="For `prefpad sample`.")
    parser.add_argument("--judge", metavar="FLAGS", help="For `prefpad rank`, about the reward model, such as --label.")
    parser.add_argument("--pairs", metavar="FLAGS", help="For `prefpad rank`, about the pairs, such as --min-margin.")
    parser.add_argument("--train", metavar="FLAGS", help="For recipes/dpo.py.")
    args = parser.parse_args()
    if bool(args.prompts) != bool(args.held_out) or (args.model and not (args.reward and args.prompts)):
        parser.error("--model needs --reward and --prompts, and --prompts goes with --held-out.")
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    defaults = dict.fromkeys(DEMO, "") if args.model else DEMO
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})
    for name in ("sample", "judge", "pairs", "train"):
        try:
            setattr(args, name, shlex.split(getattr(args, name)))
        except ValueError as error:
            parser.error(f"--{name}: {error}.")
    return args


def write(path: Path, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def claim(folder: Path, settings: dict[str, object]) -> None:
    """Steps are skipped by their files, so those must come from the same settings."""
    record, settings = folder / "rounds.json", {"version": 1, **settings}
    if not record.is_file() and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise PrefPadError(f"{folder} is not empty. Name another --output.")
    if any(folder.glob("round-*/*")) and (changed := differences(json.loads(record.read_text()), settings)):
        raise PrefPadError(f"{folder} holds rounds with other settings: {changed}. Name another --output.")
    write(record, json.dumps(settings, indent=2))


def review_openings(folder: Path) -> tuple[Path, Path]:
    openings = ["{}{} {}".format(*parts) for parts in itertools.product(WHEN, WHAT, HOW)]
    random.Random(0).shuffle(openings)
    files = folder / "prompts.txt", folder / "held-out.txt"
    for path, part in zip(files, (openings[64:], openings[:64]), strict=True):
        write(path, "\n".join(text[0].upper() + text[1:] for text in part))
    return files


def step(result: Path, program: str, *flags: object) -> None:
    """A process of its own gives all its memory back, and may use several GPUs."""
    if result.exists():
        return print(f"{result} is there already.", flush=True)
    words = [*map(str, flags)]
    print(printable(f"\n$ {program} {shlex.join(words)}"), flush=True)
    module = {"prefpad": "prefpad", "accelerate": "accelerate.commands.accelerate_cli"}[program]
    if subprocess.run([sys.executable, "-m", module, *words], check=False).returncode:
        raise PrefPadError("That step failed. Mend it, and run this script again to go on.")


def train(args: argparse.Namespace, model: str, number: int, folder: Path) -> str:
    """Returns the new model. The one before it is the reference."""
    samples, pairs, run, merged = (folder / name for name in ("samples.jsonl", "pairs.jsonl", "run", "model"))
    step(samples, "prefpad", "sample", args.prompts, "--model", model, "--seed", number, *args.sample, "-o", samples)
    step(pairs, "prefpad", "rank", samples, "--model", args.reward, *args.judge, *args.pairs, "-o", pairs)
    own = ["--model_name_or_path", model, "--dataset_name", pairs, "--output_dir", run]
    step(run / "prefpad_settings.json", "accelerate", "launch", "-m", "prefpad.recipes.dpo", *args.train, *own)
    if not (run / "adapter_config.json").exists():
        return str(run)
    step(merged, "prefpad", "merge", run, "-o", merged)
    return str(merged)


def evaluate(args: argparse.Namespace, model: str, folder: Path) -> Path:
    samples, scores = folder / "held-out.jsonl", folder / "scores.jsonl"
    step(samples, "prefpad", "sample", args.held_out, "--model", model, *args.sample, "-o", samples)
    step(scores, "prefpad", "rank", samples, "--model", args.reward, *args.judge, "--scores", scores)
    return scores


def log_probs(model: str, trained: str, scores: Path) -> np.ndarray:
    """Of each reply, encoded as `trained` was trained. A cut reply never drew the tokens that close it."""
    from prefpad.cli.options import EncodeOptions
    from prefpad.core.groups import groups_of
    from prefpad.data import open_source
    from prefpad.data.counts import RowCounts
    from prefpad.data.records import CUT, FINISH_REASONS
    from prefpad.data.source import read_candidates
    from prefpad.encode.encoder import Encoder
    from prefpad.engine.heads import TokenHead
    from prefpad.engine.memory.plan import Limits
    from prefpad.models.loading import run_settings
    from prefpad.models.runs import Placement
    from prefpad.models.tokenizers import end_tokens
    from prefpad.training.saved import SavedModelScorer

    saved = run_settings(trained).encoding
    assert saved is not None
    options = EncodeOptions(max_length=0, system_prompt=saved.system_prompt, as_chat=saved.as_chat)
    tokenizer, settings, images = options.for_model(trained, quiet=True)
    scorer = SavedModelScorer(model, None, tokenizer, TokenHead(), Placement(), Limits(8192), images=images)
    encoder, counts, found = Encoder(tokenizer, settings, images), RowCounts(strict=True), []
    ends = end_tokens(scorer.runner.scorer.model, tokenizer)
    for item in encoder.encode(read_candidates(open_source(scores), counts, replies=True), counts, keep_equal=True):
        replies = []
        for ids, reason in zip(item.fitted.replies, item.row[FINISH_REASONS], strict=True):
            end = max(np.flatnonzero(np.isin(ids, ends)), default=len(ids))
            replies.append(ids[: max(end + (reason != CUT), 1)])
        drawn = replace(item.fitted, replies=tuple(replies), masks=())
        found.append(scorer.score(groups_of([drawn], encoder.frame.start, images)).mean())
    return np.array(found)


def measure(start: str, model: str, scores: Path) -> dict[str, Estimate]:
    """The KL divergence is the mean of log(policy / start) over the policy's own replies."""
    rewards = np.array([np.mean(json.loads(line)["scores"]) for line in scores.read_bytes().splitlines()])
    ratios = (
        np.zeros(len(rewards)) if model == start else log_probs(model, model, scores) - log_probs(start, model, scores)
    )
    return {name: mean(values, np.arange(len(values))) for name, values in (("kl", ratios), ("reward", rewards))}


def plot(results: list[dict[str, Estimate]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes: Any = figure.subplots()
    x, y = ([result[name].value for result in results] for name in ("kl", "reward"))
    across, up = ([(r[name].high or r[name].value) - r[name].value for r in results] for name in ("kl", "reward"))
    axes.errorbar(x, y, up, across, "o-", color="#1763c0", ecolor="#a9c8ec", capsize=3)
    for number, point in enumerate(zip(x, y, strict=True)):
        axes.annotate(f"round {number}" if number else "start", point, xytext=(8, -14), textcoords="offset points")
    axes.set(xlabel="KL from the starting model, in nats a reply", ylabel="mean reward on held-out prompts")
    axes.margins(0.12)
    axes.spines[["top", "right"]].set_visible(False)
    with atomic_path(path) as temporary:
        figure.savefig(temporary, format="png", dpi=130)


def main() -> None:
    args = arguments()
    claim(args.output, {name: value for name, value in vars(args).items() if name not in ("rounds", "output")})
    if args.prompts is None:
        args.prompts, args.held_out = review_openings(args.output)
    models, scores = [args.model], [evaluate(args, args.model, args.output / "round-0")]
    for number in range(1, args.rounds + 1):
        folder = args.output / f"round-{number}"
        models.append(train(args, models[-1], number, folder))
        scores.append(evaluate(args, models[-1], folder))
        step(folder / "compare.html", "prefpad", "compare", *scores[-2:], "--html", folder / "compare.html")
    results = [measure(args.model, model, file) for model, file in zip(models, scores, strict=True)]
    figures = [{name: found._asdict() for name, found in result.items()} for result in results]
    write(args.output / "results.json", json.dumps(figures, indent=2))
    for number, result in enumerate(results):
        print(f"Round {number}: reward {result['reward'].text('.2f')}, KL {result['kl'].text('.2f')}")
    if find_spec("matplotlib"):
        plot(results, args.output / "reward-kl.png")
    drawn = f"The plot is {args.output}/reward-kl.png" if find_spec("matplotlib") else "Install matplotlib for a plot"
    print(f"The last model is {models[-1]}. {drawn}.")


if __name__ == "__main__":
    with exit_on_error():
        main()
