"""The work that the host does for a run, against TRL's: tokenizing a file, and collating its rows.

    python benchmarks/host.py FILE [--model M] [--pairs 1000] [--repeats 5] [--clock wall] > host.json

Both sides tokenize the same in-memory pairs, with nothing cached and nothing cut, and their ids must agree. prefpad's
time includes its fingerprints and writing its cache. The two sides take turns; a ratio is TRL's time over prefpad's.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
from harness import machine, spread
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer
from trl.trainer.dpo_trainer import DataCollatorForPreference

from prefpad import PrefPadCollator, load_pairs
from prefpad.data import open_source
from prefpad.encode.prepared import prepare_cached
from prefpad.encode.settings import EncodeSettings
from prefpad.encode.table import ID_COLUMNS

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
BATCH_SIZES = (4, 32)


def race(trl: Callable[[], Any], prefpad: Callable[[], Any], args: argparse.Namespace) -> dict[str, Any]:
    clock = CLOCKS[args.clock]
    sides = [("trl", trl), ("prefpad", prefpad)]
    seconds: dict[str, list[float]] = {"trl": [], "prefpad": []}
    for _ in range(args.repeats):
        for name, work in sides:
            start = clock()
            work()
            seconds[name].append(clock() - start)
        sides.reverse()
    ratios = [theirs / ours for theirs, ours in zip(seconds["trl"], seconds["prefpad"], strict=True)]
    return {**{f"{name}_seconds": spread(times) for name, times in seconds.items()}, "ratio": spread(ratios)}


def tokenizing(pairs: Any, tokenizer: Any, folder: str, args: argparse.Namespace) -> tuple[dict[str, Any], list[Any]]:
    """The timings, and the token rows."""
    config = DPOConfig(folder, max_length=None, use_cpu=True, bf16=False, report_to=[])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model, reference = (LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)) for _ in range(2))
    trainer = DPOTrainer(model, reference, config, train_dataset=pairs.take(1), processing_class=tokenizer)

    def trl() -> Any:
        return trainer._prepare_dataset(pairs, tokenizer, config, "train")

    def prefpad() -> Any:
        os.environ["PREFPAD_CACHE"] = tempfile.mkdtemp(dir=folder)
        return prepare_cached(open_source(pairs).pairs_only(), tokenizer, EncodeSettings(None, as_chat=False)).dataset

    theirs, ours = (work().select_columns(list(ID_COLUMNS)).to_list() for work in (trl, prefpad))
    if theirs != ours:
        raise SystemExit("The ids differ from TRL's, so the times would not compare. See `prefpad inspect`.")
    return race(trl, prefpad, args), ours


def collating(rows: list[Any], tokenizer: Any, size: int, args: argparse.Namespace) -> dict[str, Any]:
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    ours = PrefPadCollator(tokenizer, max_length=None)
    theirs = DataCollatorForPreference(ours.pad_token_id)
    for batch in batches:
        expected = theirs(batch)
        found = ours(batch)
        if expected.keys() != found.keys() or not all(found[key].equal(expected[key]) for key in expected):
            raise SystemExit("The batches differ from TRL's, so the times would not compare.")
    return race(lambda: sum(map(len, map(theirs, batches))), lambda: sum(map(len, map(ours, batches))), args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", help="A file of preference data, or a Hub name.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Only its tokenizer is loaded.")
    parser.add_argument("--pairs", type=int, help="Use the first ones only.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu adds up the time of all threads.")
    args = parser.parse_args()

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    pairs = load_pairs(args.file)
    # In memory, `map` stores nothing that a later repeat could reuse.
    pairs = datasets.Dataset.from_dict(pairs[: args.pairs], features=pairs.features)
    with tempfile.TemporaryDirectory() as folder:
        timings, rows = tokenizing(pairs, tokenizer, folder, args)
    report = {
        **vars(args),
        "pairs": len(rows),
        "file": os.path.basename(args.file),
        "machine": machine(),
        "tokenizing": timings,
        "collating": {str(size): collating(rows, tokenizer, size, args) for size in BATCH_SIZES},
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
