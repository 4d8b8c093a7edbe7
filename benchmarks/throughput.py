"""Pairs a second, peak memory, token slots and loss: stock TRL against prefpad, on the same pairs.

    python benchmarks/throughput.py DATA [DATA ...] [--task reward] [--group-by-prompt] [--breakdown]

DATA is a file or a Hub name. Each side runs in its own process, in turn, with LoRA and activation checkpointing as TRL
has them by default. It uses the GPU if there is one, and then reports GPU memory; on a CPU, the process's peak
resident memory. A ratio compares two sides within one repeat.
"""

import argparse
from pathlib import Path
from typing import Any

import harness
import numpy as np
import plots

from prefpad.errors import exit_on_error

DEFAULT, BEST, PACKED = "TRL default", "TRL at its best", "prefpad packed"


def compare(args: argparse.Namespace, source: str) -> dict[str, Any]:
    pairs = harness.sample(source, args.model, args.pairs, args.batch_size, whole_prompts=args.group_by_prompt)
    jobs = {
        DEFAULT: harness.job(args, "trl", pairs.shuffled, args.task),
        BEST: harness.job(args, "trl", pairs.by_length, args.task, pad_to_multiple_of=None),
        "prefpad padded": harness.job(args, "prefpad", pairs.shuffled, args.task, packing=False),
    }
    if args.breakdown:
        jobs["prefpad unshared"] = {**harness.job(args, "prefpad", pairs.shuffled, args.task), "unshared": True}
    jobs[PACKED] = harness.job(args, "prefpad", pairs.by_prompt if args.group_by_prompt else pairs.shuffled, args.task)
    runs = harness.run_in_turn(jobs, args.repeats)

    def ratio(side: str, key: str, to: str = DEFAULT) -> dict[str, float]:
        return harness.spread(np.divide(runs[side][key], runs[to][key]))

    sides = {
        side: {
            "speed_to_default": ratio(side, "pairs_per_second"),
            "speed_to_best": ratio(side, "pairs_per_second", BEST),
            "memory_to_default": ratio(side, "peak_mib"),
            "slots_to_default": ratio(side, "slots"),
            "loss_to_default": ratio(side, "loss"),
            **{key: harness.spread(values) for key, values in runs[side].items()},
        }
        for side in jobs
    }
    name = Path(source).name.partition(".")[0]
    described = {"data": name, "task": args.task, "pairs": len(pairs.shuffled), "grouped": args.group_by_prompt}
    suffix = "" if args.dtype == "bfloat16" else f"-{args.dtype}"
    return harness.save(args, f"throughput-{args.task}-{name}{suffix}", {**described, "sides": sides})


def show(report: dict[str, Any]) -> None:
    print(f"\n{report['data']}, {report['pairs']} pairs: median (range) over {report['repeats']} repeats")
    print(f"{'':18}{'pairs/s':>8}{'÷ default':>20}{'÷ best':>20}{'memory ÷':>10}{'slots ÷':>9}{'loss ÷':>10}")
    for name, side in report["sides"].items():
        speeds = ("{median:.2f} ({min:.2f}-{max:.2f})".format(**side[f"speed_to_{to}"]) for to in ("default", "best"))
        memory, slots, loss = (side[f"{key}_to_default"]["median"] for key in ("memory", "slots", "loss"))
        rate = side["pairs_per_second"]["median"]
        print(f"{name:18}{rate:8.2f}{next(speeds):>20}{next(speeds):>20}{memory:10.2f}{slots:9.2f}{loss:10.4f}")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--task", default="dpo", choices=["dpo", "reward"])
    parser.add_argument("--pairs", type=int, default=24, help="Tens on a CPU, thousands on a GPU.")
    parser.add_argument("--group-by-prompt", action="store_true", help="The packed side keeps prompts together.")
    parser.add_argument("--breakdown", action="store_true", help="Add a side with no padding but nothing shared.")
    args = parser.parse_args()
    with exit_on_error():
        for source in args.data:
            show(compare(args, source))
        plots.draw_all(args.output)


if __name__ == "__main__":
    main()
