"""How evenly a step's tokens fall on the ranks, and how long the dealing takes. No model runs.

    python benchmarks/balance.py FILE [--model M] [--steps 20] [--pass-tokens 4096]

Ranks wait for each other after every pass, so a step costs the sum of its passes' largest loads. The figure is that
sum over the mean load of a rank. Each step's pairs are drawn afresh from the file.
"""

import argparse
import json
import time
from itertools import product

import numpy as np
from transformers import AutoTokenizer

from prefpad.collate.sampler import RankBatches
from prefpad.core.tree import merge_neighbours
from prefpad.data import open_source
from prefpad.encode.prepared import prepare_cached
from prefpad.encode.settings import EncodeSettings

RANKS = (8, 64)
SHAPES = ((1, 16), (2, 8), (8, 2))  # the batch on a rank, and the accumulation


def one_step(
    tokens: np.ndarray, ranks: int, shape: tuple[int, int], seed: int, pass_tokens: int, *, balanced: bool
) -> tuple[float, float]:
    """The slowest rank's tokens over the mean, and the seconds that dealing took."""
    batch_size, accumulation = shape
    size = ranks * batch_size * accumulation
    order = np.random.default_rng(seed).choice(len(tokens), size, replace=size > len(tokens)).tolist()
    costs = tokens if balanced else None
    start = time.perf_counter()
    batches = list(RankBatches(lambda _: order, size, batch_size, ranks, accumulation=accumulation, costs=costs))
    seconds = time.perf_counter() - start
    loads = np.reshape([tokens[batch].sum() for batch in batches], (accumulation, ranks))
    waited = sum(loads[members].sum(axis=0).max() for members in merge_neighbours(loads.T, pass_tokens))
    return waited * ranks / loads.sum(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--pass-tokens", type=int, default=4096)
    args = parser.parse_args()
    source = open_source(args.source).pairs_only()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = np.array(prepare_cached(source, tokenizer, EncodeSettings()).dataset["tokens"])
    for ranks, shape, balanced in product(RANKS, SHAPES, (False, True)):
        steps = [one_step(tokens, ranks, shape, n, args.pass_tokens, balanced=balanced) for n in range(args.steps)]
        ratios, seconds = np.transpose(steps)
        found = {"mean": ratios.mean(), "worst": ratios.max(), "milliseconds": 1000 * np.median(seconds)}
        rounded = {name: round(value, 3) for name, value in found.items()}
        print(json.dumps({"ranks": ranks, "shape": shape, "balanced": balanced, **rounded}))


if __name__ == "__main__":
    main()
