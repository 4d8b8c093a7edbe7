"""Shows that a packed step's time and memory follow the tree's tokens and its attention work, and nothing else.

    python benchmarks/scaling.py [--layers 4]

Each case is one step on random tokens, with replies an eighth of the sequence. Time is fitted as a * tokens + b *
attended keys, and memory as a + b * tokens. A cost in the square of the row would stand out at ten times the batch.
"""

from argparse import Namespace
from typing import Any

import harness
import numpy as np

from prefpad.errors import exit_on_error

CASES = [(4, 512), (12, 512), (40, 512), (1, 4096), (1, 8192)]  # pairs, tokens in a sequence


def random_rows(pairs: int, length: int) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    reply = length // 8
    sizes = {"prompt_ids": length - reply, "chosen_ids": reply, "rejected_ids": reply}
    return [
        {"length": length, "tokens": length + reply}
        | {k: random.integers(99, 9999, n).tolist() for k, n in sizes.items()}
        for _ in range(pairs)
    ]


def fitted(columns: list[np.ndarray], measured: np.ndarray) -> np.ndarray:
    """The least-squares fit by relative error, so that small cases count as much as large ones."""
    terms = np.stack(columns, axis=1).astype(float)
    return terms @ np.linalg.lstsq(terms / measured[:, None], np.ones(len(measured)))[0]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--layers", type=int, default=4, help="Keep this many of the model's layers.")
    args = parser.parse_args()
    jobs = {}
    attended = []
    for pairs, length in CASES:
        sized = Namespace(**{**vars(args), "batch_size": pairs, "accumulation": 1})
        job = harness.job(sized, "prefpad", random_rows(pairs, length), max_length=length, use_spare_memory=False)
        jobs[f"{pairs} x {length}"] = {**job, "config": {**job["config"], "num_hidden_layers": args.layers}}
        attended.append(pairs * (sum(range(1, length + 1)) + sum(range(length - length // 8 + 1, length + 1))))
    with exit_on_error():
        runs = harness.run_in_turn(jobs, args.repeats)
    rate, tokens, memory = (
        np.array([np.median(run[key]) for run in runs.values()]) for key in ("pairs_per_second", "slots", "peak_mib")
    )
    seconds = np.array([pairs for pairs, _ in CASES]) / rate
    table = {
        "tokens": tokens,
        "attended_keys": np.array(attended),
        "seconds": seconds,
        "seconds_fitted": fitted([tokens, np.array(attended)], seconds),
        "peak_mib": memory,
        "peak_mib_fitted": fitted([np.ones(len(tokens)), tokens], memory),
    }
    cases = {
        name: {key: round(float(values[row]), 2) for key, values in table.items()} for row, name in enumerate(jobs)
    }
    harness.save(args, "scaling", {"layers": args.layers, "cases": cases})
    for name, case in cases.items():
        print(name, case)


if __name__ == "__main__":
    main()
