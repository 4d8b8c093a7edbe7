"""Pairs a second, peak memory, token slots and loss: stock TRL against prefpad, on the same pairs.

    python benchmarks/throughput.py DATA [DATA ...] [--task reward] [--batch-size 2 --accumulation 8]

DATA is a file or a Hub name. Each side runs in its own process, in turn, with LoRA on all linear layers. "TRL at its
best" is the faster of sorted batches and batches of one pair, each without activation checkpointing where that fits.
It uses the GPU if there is one, and then reports GPU memory; on a CPU, the process's peak resident memory.
For KTO each pair is two examples, and the batch size counts examples.
"""

import argparse
from importlib import import_module
from pathlib import Path
from typing import Any

import harness
import numpy as np
import plots
from contenders import BEST, CONTENDERS, DEFAULT, LATER, LEAN, OURS, SINGLE, SORTED, TUNED, checkpointing

from prefpad.errors import exit_on_error

FLAGS = [contender.flag for contender in CONTENDERS.values()]


def run_sides(args: argparse.Namespace, pairs: harness.Sample) -> dict[str, dict[str, list[float]]]:
    names = [name for name, contender in CONTENDERS.items() if contender.flag in ("default", *args.sides)]
    jobs = {name: harness.contender_job(args, pairs, name) for name in names}
    if args.warm_epoch:
        jobs = {name: job | {"warm_up": job["rows"]} for name, job in jobs.items()}
    if args.task == "kto":
        jobs.pop(SINGLE, None)  # the KL term needs two examples in a batch
    # One process saves the imports, but mixes up a CPU's peak memory.
    measure = import_module("side").measure if args.one_process else None
    runs = harness.run_in_turn(jobs, args.repeats, measure)
    if too_large := [name for name in TUNED if name in jobs and name not in runs]:
        for name in too_large:
            jobs[name]["settings"] |= checkpointing(True)
        runs |= harness.run_in_turn({name: jobs[name] for name in too_large}, args.repeats, measure)
    if stock := [runs[name] for name in TUNED if name in runs]:
        runs[BEST] = max(stock, key=lambda run: np.median(run["pairs_per_second"]))
    if later := runs.get(OURS, {}).pop("later_pairs_per_second", None):
        runs[LATER] = {**runs[OURS], "pairs_per_second": later}
    return {name: runs[name] for name in (DEFAULT, SORTED, SINGLE, BEST, LEAN, OURS, LATER) if name in runs}


def compare(args: argparse.Namespace, source: str) -> dict[str, Any]:
    pairs = harness.sample(source, args.model, args.pairs, args.batch_size, whole_prompts=args.group_by_prompt)
    runs = run_sides(args, pairs)

    def ratio(side: str, key: str, to: str = DEFAULT) -> dict[str, float]:
        return harness.spread(np.divide(runs[side][key], runs[to][key]))

    sides = {
        side: {
            "speed_to_default": ratio(side, "pairs_per_second"),
            **({"speed_to_best": ratio(side, "pairs_per_second", BEST)} if BEST in runs else {}),
            "memory_to_default": ratio(side, "peak_mib"),
            "slots_to_default": ratio(side, "slots"),
            "loss_to_default": ratio(side, "loss"),
            **{key: harness.spread(values) for key, values in runs[side].items()},
        }
        for side in runs
    }
    name = Path(source).name.partition(".")[0]
    described = {"data": name, "task": args.task, "pairs": len(pairs.shuffled), "grouped": args.group_by_prompt}
    described["warm_epoch"] = args.warm_epoch
    suffix = f"-{args.random_weights}" if args.random_weights else ""
    return harness.save(args, f"throughput-{args.task}-{name}{suffix}", {**described, "sides": sides})


def show(report: dict[str, Any]) -> None:
    print(f"\n{report['data']}, {report['pairs']} pairs: median (range) over {report['repeats']} repeats")
    print(f"{'':26}{'pairs/s':>8}{'÷ default':>20}{'÷ best':>20}{'memory ÷':>10}{'slots ÷':>9}{'loss ÷':>10}")
    for name, side in report["sides"].items():
        spreads = (side.get(f"speed_to_{to}") for to in ("default", "best"))
        speeds = ["{median:.2f} ({min:.2f}-{max:.2f})".format(**spread) if spread else "" for spread in spreads]
        memory, slots, loss = (side[f"{key}_to_default"]["median"] for key in ("memory", "slots", "loss"))
        rate = side["pairs_per_second"]["median"]
        print(f"{name:26}{rate:8.2f}{speeds[0]:>20}{speeds[1]:>20}{memory:10.2f}{slots:9.2f}{loss:10.4f}")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--task", default="dpo", choices=["dpo", "kto", "simpo", "orpo", "reward"])
    parser.add_argument("--pairs", type=int, default=16, help="Whole steps: tens on a CPU, hundreds on a GPU.")
    parser.add_argument("--group-by-prompt", action="store_true", help="The packed side keeps prompts together.")
    parser.add_argument("--sides", nargs="+", choices=FLAGS, default=FLAGS, help="Those to run beside the default.")
    parser.add_argument("--one-process", action="store_true", help="On a GPU, run all sides in this process.")
    parser.add_argument(
        "--warm-epoch",
        action="store_true",
        help="On a CPU too, warm up with an epoch, so that a short run does not time the first touch of its memory.",
    )
    args = parser.parse_args()
    with exit_on_error():
        for source in args.data:
            show(compare(args, source))
        plots.draw_all(args.output)


if __name__ == "__main__":
    main()
