"""Pairs a second on pairs with images: stock TRL against prefpad, with the same settings.

    python benchmarks/images.py smolvlm qwen3-vl

Each pair has an image of its own, a short question and two short replies. The LoRA is on the language model. SmolVLM
has its real weights and five tiles for each image. Qwen3-VL has random weights, and a quarter of the 2B model's widths.
"""

import argparse
import tempfile
from typing import Any

import harness
import numpy as np
import synthetic
from architectures import QWEN3_VL_QUARTER
from contenders import DEFAULT, LATER, OURS

from prefpad.errors import exit_on_error

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = "the a red blue small large dog cat tree house stands sits near behind on under and with".split()  # noqa: SIM905


def compare(args: argparse.Namespace, name: str, folder: str) -> dict[str, Any]:
    own: harness.Job
    if name == "smolvlm":
        args.model = SMOLVLM
        args.random_weights = None
        rows = synthetic.image_rows(args.pairs, WORDS)
        own = {"processor": {"size": {"longest_edge": 1024}}}
    else:
        args.model = folder
        args.random_weights = "own"
        synthetic.save_tokenizer(folder)
        rows = synthetic.image_rows(args.pairs)
        own = {"processor": None, "config": QWEN3_VL_QUARTER.config}
    jobs = {DEFAULT: harness.job(args, "trl", rows) | own, OURS: harness.job(args, "prefpad", rows, epochs=2) | own}
    runs = harness.run_in_turn(jobs, args.repeats)
    runs[LATER] = {**runs[OURS], "pairs_per_second": runs[OURS].pop("later_pairs_per_second")}
    sides = {
        side: {key: harness.spread(values) for key, values in run.items() if not key.startswith("later")}
        | {"speed_to_default": harness.spread(np.divide(run["pairs_per_second"], runs[DEFAULT]["pairs_per_second"]))}
        for side, run in runs.items()
    }
    args.model = SMOLVLM if name == "smolvlm" else QWEN3_VL_QUARTER.name
    return harness.save(args, f"images-{name}", {"pairs": args.pairs, "sides": sides})


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("models", nargs="+", choices=["smolvlm", "qwen3-vl"])
    parser.add_argument(
        "--pairs", type=int, default=4, help="On a CPU, TRL takes a minute or more for one of SmolVLM's."
    )
    parser.set_defaults(accumulation=1)
    args = parser.parse_args()
    with exit_on_error(), tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            report = compare(args, name, folder)
            print(f"\n{report['model']}\n{'':26}{'pairs/s':>9}{'÷ TRL':>8}{'peak MiB':>10}{'loss':>9}")
            for side, found in report["sides"].items():
                keys = ("pairs_per_second", "speed_to_default", "peak_mib", "loss")
                print("{:26}{:9.3f}{:8.2f}{:10.0f}{:9.4f}".format(side, *(found[key]["median"] for key in keys)))


if __name__ == "__main__":
    main()
