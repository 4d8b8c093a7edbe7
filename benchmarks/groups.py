"""An epoch of DPO on all the pairs of some prompts: stock TRL, `group_by_prompt` and `group_loss`.

    python benchmarks/groups.py hh-helpful.jsonl --replies 8
    python benchmarks/groups.py qa-feedback-pairs.jsonl --prompts 4

The prompts are taken at even quantiles of length. With `--replies`, each gets that many from the whole file, in a
random ranking. Otherwise it keeps the pairs that the file has for it.
"""

import argparse
from itertools import combinations

import harness
import numpy as np
from synthetic import Row
from transformers import AutoTokenizer

from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.errors import exit_on_error

_MAX_LENGTH = 1024


def pairs_by_prompt(args: argparse.Namespace) -> list[list[Row]]:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    found: dict[str, list[Row]] = {}
    for pair in open_source(args.data).pairs_only().examples(RowCounts()):
        row = {"prompt": pair.prompt, "chosen": pair.replies[0], "rejected": pair.replies[1]}
        if all(len(tokenizer(f"{pair.prompt}{reply}").input_ids) < _MAX_LENGTH - 1 for reply in pair.replies):
            found.setdefault(str(pair.prompt), []).append(row)
    prompts = sorted(found, key=lambda prompt: len(tokenizer(prompt).input_ids))
    picked = [prompts[int((index + 0.5) * len(prompts) / args.prompts)] for index in range(args.prompts)]
    if not args.replies:
        return [found[prompt] for prompt in picked]
    # Replies come at even quantiles of length too, and are dealt to the prompts in turn.
    sides = {row[side] for rows in found.values() for row in rows for side in ("chosen", "rejected")}
    pool = sorted(sides, key=lambda reply: (len(reply), reply))
    count = args.replies * args.prompts
    replies = [pool[int((index + 0.5) * len(pool) / count)] for index in range(count)]
    random = np.random.default_rng(0)
    groups = []
    for index, prompt in enumerate(picked):
        ranked = random.permutation(replies[index :: args.prompts]).tolist()
        groups.append([{"prompt": prompt, "chosen": a, "rejected": b} for a, b in combinations(ranked, 2)])
    return groups


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("data")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--replies", type=int)
    args = parser.parse_args()
    with exit_on_error():
        in_order = [row for group in pairs_by_prompt(args) for row in group]
        shuffled = [in_order[index] for index in np.random.default_rng(0).permutation(len(in_order))]
        one_group_a_step: harness.Job = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
        jobs = {
            "TRL default": harness.job(args, "trl", shuffled),
            "group_by_prompt": harness.job(args, "prefpad", in_order, group_by_prompt=True),
            "group_loss": harness.job(args, "prefpad", in_order, group_loss="pairs", **one_group_a_step),
        }
        runs = harness.run_in_turn(jobs, args.repeats)
    sides = {name: {key: harness.spread(values) for key, values in run.items()} for name, run in runs.items()}
    name = args.data.rpartition("/")[2].partition(".")[0]
    harness.save(args, f"groups-{name}", {"prompts": args.prompts, "pairs": len(in_order), "sides": sides})
    harness.show_epochs(sides, "TRL default")


if __name__ == "__main__":
    main()
