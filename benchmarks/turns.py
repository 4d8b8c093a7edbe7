"""An epoch of SFT on an agent's conversations, against TRL's `SFTTrainer` on the same ids and labels.

    python benchmarks/turns.py tau-airline.jsonl --template qwen3
    python benchmarks/turns.py tau-airline.jsonl --template qwen2_5

TRL gets a row for each sample: one for each turn where the template drops earlier reasoning, and otherwise one for each
conversation. Its tuned sides recompute nothing, and have no padding or as little as sorting leaves.
"""

import argparse
from itertools import islice
from pathlib import Path

import harness
import numpy as np
import trl
from contenders import checkpointing
from synthetic import Row
from transformers import AutoTokenizer

from prefpad.data import open_source
from prefpad.data.counts import RowCounts
from prefpad.data.records import DataKind, Reading
from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.table import to_row
from prefpad.errors import exit_on_error

# A few narrow layers in the proportions of the named model, so that TRL's side ends in minutes on a CPU.
_SMALL = {"num_hidden_layers": 4, "hidden_size": 192, "intermediate_size": 512}
_SMALL |= {"num_attention_heads": 3, "num_key_value_heads": 1, "max_position_embeddings": 32768}


def rows_of(args: argparse.Namespace, template: str) -> tuple[list[Row], list[Row]]:
    """prefpad's row for each conversation, and TRL's for each sample."""
    tokenizer = AutoTokenizer.from_pretrained(args.model, chat_template=template)
    counts = RowCounts()
    examples = open_source(args.data).read_as(Reading(DataKind.SUPERVISED)).examples(counts)
    ours = []
    theirs = []
    for encoded in islice(Encoder(tokenizer, EncodeSettings(None)).encode(examples, counts), args.conversations):
        ours.append({key: value.tolist() for key, value in to_row(encoded).items() if isinstance(value, np.ndarray)})
        for ids, targets in encoded.fitted.samples(0):
            labels = np.where(np.isin(np.arange(len(ids)), targets), ids, -100)
            theirs.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    return ours, theirs


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("data")
    parser.add_argument("--template", default="qwen3", help="One that comes with TRL.")
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--full-size", action="store_true", help="Do not scale the model down.")
    args = parser.parse_args()
    with exit_on_error():
        ours, theirs = rows_of(args, (Path(trl.__file__).parent / f"chat_templates/{args.template}.jinja").read_text())
        by_length = sorted(theirs, key=lambda row: len(row["input_ids"]))
        tuned: harness.Job = {"max_length": None, **checkpointing(False)}
        step = args.batch_size * args.accumulation
        single = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": step}
        in_twos = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": max(step // 2, 1)}
        jobs = {
            "TRL, sorted batches": harness.job(args, "trl", by_length, "sft", **tuned, **in_twos),
            "TRL, one row a batch": harness.job(args, "trl", theirs, "sft", **tuned, **single),
            "prefpad": harness.job(args, "prefpad", ours, "sft", max_length=None),
        }
        for job in jobs.values():
            job["warm_up"] = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 2
            job |= {} if args.full_size else {"random_weights": True, "config": _SMALL}
        runs = harness.run_in_turn(jobs, args.repeats)
    sides = {name: {key: harness.spread(values) for key, values in run.items()} for name, run in runs.items()}
    best = min(list(sides)[:2], key=lambda name: sides[name]["seconds"]["median"])
    described = {"conversations": len(ours), "samples": len(theirs), "full_size": args.full_size, "sides": sides}
    harness.save(args, f"turns-{args.template}", described)
    harness.show_epochs(sides, best)


if __name__ == "__main__":
    main()
