"""How far bf16 moves log-probabilities, padded and on each packed attention path, against fp32 alone.

    python benchmarks/rounding.py DATA

In bf16 no two layouts agree exactly, so a loss that differs from TRL's does not show which is nearer the truth.
"""

import harness
import numpy as np
import torch
from datasets import Dataset
from side import CUDA, build_model
from transformers import AutoTokenizer

from prefpad.compat import training_only
from prefpad.core.groups import Group, groups_of, samples_of
from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import EncodeSettings
from prefpad.engine.attention import Kernels
from prefpad.engine.flash import find_varlen
from prefpad.engine.fusions import Fusions
from prefpad.engine.heads import TokenHead
from prefpad.engine.passes import Pass
from prefpad.engine.scorer import Layout, Scorer
from prefpad.errors import exit_on_error
from prefpad.trainers.engines import fastest_head


def token_scores(scorer: Scorer, batches: list[list[Group]]) -> dict[str, np.ndarray]:
    """Each token's log-probability in the model's present dtype: alone, padded, and on each attention path."""
    paths = [Kernels(), Kernels(products=True)]
    if varlen := find_varlen(scorer.device, scorer.base.dtype):
        paths.append(Kernels(varlen))
    layouts = {"padded": (Layout.PADDED, Kernels())} | {f"packed, {path}": (Layout.PACKED, path) for path in paths}
    with torch.no_grad(), training_only(scorer.model, (), kernels=False):
        rows = [row for batch in batches for row in samples_of(batch)]
        found = {"alone": [scorer.head.alone(scorer.model, row, scorer.device).values for row in rows]}
        for name, (layout, kernels) in layouts.items():
            scorer.use(layout, kernels)
            with Fusions(scorer.base).applied(layout is Layout.PACKED):
                found[name] = [scorer.run(Pass(batch, None)).values for batch in batches]
    return {name: torch.cat(parts).cpu().double().numpy() for name, parts in found.items()}


def main() -> None:
    parser = harness.parser(__doc__, repeats=False)
    parser.add_argument("data")
    parser.add_argument("--pairs", type=int, default=12)
    parser.add_argument("--spread", type=float, default=0.02, help="The standard deviation of random weights.")
    args = parser.parse_args()
    args.dtype = "bfloat16"
    args.repeats = 1
    with exit_on_error():
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        counts = RowCounts()
        rows = harness.sample(args.data, args.model, args.pairs, args.batch_size).shuffled
        read = open_source(Dataset.from_list(rows)).pairs_only().examples(counts)
        pairs = [encoded.fitted for encoded in Encoder(tokenizer, EncodeSettings()).encode(read, counts)]
    batches = [groups_of(pairs[start : start + args.batch_size]) for start in range(0, len(pairs), args.batch_size)]
    job = harness.model_of(args)
    job["config"] = {**job["config"], "initializer_range": args.spread}
    model = build_model(job, reward=False).to("cuda" if CUDA else "cpu")
    scorer = Scorer(model, TokenHead(fastest_head), tokenizer.pad_token_id or 0)
    rounded = token_scores(scorer, batches)
    replies = [row for batch in batches for row in samples_of(batch)]
    with torch.no_grad(), training_only(model.to(torch.float32), (), kernels=False):
        exact = torch.cat([scorer.head.alone(model, row, scorer.device).values for row in replies]).cpu().numpy()
    reply = np.repeat(np.arange(len(replies)), [len(row.targets) for row in replies])
    errors = {
        name: {"token": _rms(values - exact), "reply": _rms(np.bincount(reply, values - exact))}
        for name, values in rounded.items()
    }
    spread = {"spread": args.spread} if args.random_weights else {}
    name = "-".join(["rounding", *map(str, spread.values())])
    harness.save(args, name, {"pairs": len(pairs), **spread, "rms_error": errors})
    for layout, error in errors.items():
        print(
            f"{layout:36}", *(f"{e:.3g} a {of} ({e / errors['padded'][of]:.2f} of padded)" for of, e in error.items())
        )


def _rms(errors: np.ndarray) -> float:
    return float(f"{np.sqrt(np.mean(errors**2)):.4g}")


if __name__ == "__main__":
    main()
