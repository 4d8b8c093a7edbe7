"""One epoch of DPO with stock TRL and with prefpad, from one seed: held-out loss and accuracy by step and by time.

    python benchmarks/same_training.py DATA [--held-out 70] [--eval-steps 8]

DATA is a file or a Hub name. Both sides get the same pairs, the same `DPOConfig` and the same first adapter, and each
runs in its own process. Neither recomputes activations, which would only slow TRL. The clock stops during evaluations.
"""

from pathlib import Path

import harness
import plots

from prefpad import load_pairs
from prefpad.errors import PrefPadError, exit_on_error

SIDES = {"TRL": "trl", "prefpad": "prefpad"}


def main() -> None:
    parser = harness.parser(__doc__, repeats=False)
    parser.add_argument("data")
    parser.add_argument("--held-out", type=int, default=70, help="Pairs to evaluate on.")
    parser.add_argument("--eval-steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    args = parser.parse_args()
    rows = load_pairs(args.data).shuffle(seed=0).to_list()
    if len(rows) <= args.held_out:
        raise PrefPadError(f"{args.data} has {len(rows)} pairs, which leaves none to train on. Lower --held-out.")
    held_out = rows[: args.held_out]
    rows = rows[args.held_out :]
    settings = {"learning_rate": args.learning_rate, "eval_steps": args.eval_steps}
    curves = {
        name: harness.run_alone({**harness.job(args, library, rows, **settings), "held_out": held_out}, "curve.py")
        for name, library in SIDES.items()
    }
    sizes = {"data": Path(args.data).name, "pairs": len(rows), "held_out": len(held_out)}
    harness.save(args, "same-training", {**sizes, **settings, "sides": curves})
    plots.draw_all(args.output)
    stock = curves["TRL"]
    ours = curves["prefpad"]
    for key in ("loss", "accuracy"):
        gap = max(abs(a - b) for a, b in zip(stock[key], ours[key], strict=True))
        print(
            f"Held-out {key}: TRL ends at {stock[key][-1]:.5f}, prefpad at {ours[key][-1]:.5f}. Largest gap: {gap:.2g}."
        )
    print(f"Training took {stock['seconds'][-1]:.0f} s with TRL and {ours['seconds'][-1]:.0f} s with prefpad.")


if __name__ == "__main__":
    with exit_on_error():
        main()
