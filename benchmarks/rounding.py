"""How far rounding moves a reply's log-probability: packed, padded and alone, each against fp32 alone.

    python benchmarks/rounding.py DATA

In bf16 no two layouts agree exactly, so a loss that differs from TRL's does not show which is nearer the truth.
"""

from typing import Any

import harness
import numpy as np
import torch
from datasets import Dataset
from side import CUDA, build_model
from transformers import AutoTokenizer

from prefpad.collate.plan import Plan
from prefpad.data import open_source
from prefpad.encode.encoder import Account, Encoder
from prefpad.encode.settings import EncodeSettings
from prefpad.errors import exit_on_error
from prefpad.modeling.check import SelfCheck, evaluating, probe_pairs
from prefpad.modeling.scorer import Layout, Scorer
from prefpad.modeling.work import Work
from prefpad.trainers.models import fastest_head


def reply_scores(scorer: Scorer, tokenizer: Any, batches: list[Any]) -> dict[str, np.ndarray]:
    """Each reply's log-probability, in the model's present dtype."""
    device, found = scorer.base.device, dict[str, list[np.ndarray]]()
    SelfCheck(scorer, probe_pairs(scorer.base, tokenizer, "dpo"), device).choose()
    layouts = {f"{scorer.layout} ({scorer.kernels})": (scorer.layout, scorer.kernels), "padded": (Layout.NATIVE, None)}
    for pairs in batches:
        plan = Plan.of_pairs(pairs, scorer.pad_id)
        alone = SelfCheck(scorer, pairs, device).alone.numpy()
        found.setdefault("alone", []).append(np.bincount(plan.targets.rows, alone))
        for name, choice in layouts.items():
            scorer.use(*choice)
            with evaluating(scorer.model):
                found.setdefault(name, []).append(scorer.run(Work(plan), device).double().sum(-1).cpu().numpy())
    return {name: np.concatenate(parts) for name, parts in found.items()}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("data")
    parser.add_argument("--pairs", type=int, default=12)
    args = parser.parse_args()
    with exit_on_error():
        tokenizer, account = AutoTokenizer.from_pretrained(args.model), Account()
        rows = harness.sample(args.data, args.model, args.pairs, args.batch_size).shuffled
        read = open_source(Dataset.from_list(rows)).pairs(account.tally)
        pairs = [encoded.fitted for encoded in Encoder(tokenizer, EncodeSettings()).encode(read, account)]
    batches = [pairs[start : start + args.batch_size] for start in range(0, len(pairs), args.batch_size)]
    model = build_model(harness.model_of(args), reward=False).to("cuda" if CUDA else "cpu")
    scorer = Scorer(model, "dpo", tokenizer.pad_token_id or 0, fastest_head)
    scores = {args.dtype: reply_scores(scorer, tokenizer, batches)}
    model.to(torch.float32)
    scores["float32"] = reply_scores(scorer, tokenizer, batches)
    exact = scores["float32"].pop("alone")
    errors = {
        f"{dtype}, {name}": float(f"{np.sqrt(np.mean((values - exact) ** 2)):.3g}")
        for dtype, layouts in scores.items()
        for name, values in layouts.items()
    }
    harness.save(args, "rounding", {"pairs": len(pairs), "mean_log_prob": round(exact.mean(), 1), "rms_error": errors})
    for name, error in errors.items():
        print(f"{name:50}{error}")


if __name__ == "__main__":
    main()
