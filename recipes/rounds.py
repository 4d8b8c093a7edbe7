"""Rounds of DPO on a model's own replies, ranked by a reward model. `prefpad rounds` has the other methods.

    python recipes/rounds.py
    python recipes/rounds.py --model my-sft-model --reward my-reward-model --prompts train.jsonl \\
        --held-out test.jsonl --sample="-n 8" --train="--use_peft --learning_rate 5e-6"

With no --model, it teaches GPT-2 to continue film reviews in a positive way, as in the DPO paper, and needs no GPU.
Each step is a command of its own, and is printed. Run the script again, and it does only what is left.
"""

import argparse
import itertools
import random
from pathlib import Path

from prefpad.atomic import atomic_path
from prefpad.cli.rounds import rounds
from prefpad.errors import PrefPadError, ending_on_signals, exit_on_error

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
    return args


def review_openings(folder: Path) -> tuple[str, str]:
    """Writes the demo's prompts and held-out prompts."""
    openings = ["{}{} {}".format(*parts) for parts in itertools.product(WHEN, WHAT, HOW)]
    random.Random(0).shuffle(openings)
    prompts = folder / "prompts.txt"
    held_out = folder / "held-out.txt"
    for path, part in ((prompts, openings[64:]), (held_out, openings[:64])):
        text = "".join(f"{opening[0].upper()}{opening[1:]}\n" for opening in part)
        if path.exists() and path.read_bytes() != text.encode():
            raise PrefPadError(f"{path} holds other prompts. Name another --output.")
        with atomic_path(path) as temporary:
            temporary.write_bytes(text.encode())
    return str(prompts), str(held_out)


def main() -> None:
    args = arguments()
    prompts, held_out = (args.prompts, args.held_out) if args.prompts else review_openings(args.output)
    flags = {"sample": args.sample, "rank": args.judge, "pairs": args.pairs, "train": args.train}
    rounds(args.model, prompts, held_out, args.output, args.rounds, reward_model=args.reward, **flags)


if __name__ == "__main__":
    with exit_on_error(), ending_on_signals():
        main()
