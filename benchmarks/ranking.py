"""Replies a second under a reward model: `prefpad rank` against length-sorted batches in plain transformers.

    python benchmarks/ranking.py hh-helpful.jsonl
    python benchmarks/ranking.py hh-helpful.jsonl --memory 1000000

Prompts are taken from a file of pairs at even quantiles of length, and each gets K replies drawn from the whole file.
The reward model is the language model with a random head. Both sides are timed from text to scores, after a warm-up.
prefpad's self-check runs once, when the model is loaded, and is timed apart.
With --memory, the whole command runs on that many short replies with a tiny model, and its peak memory is shown.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import psutil
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, LlamaConfig

from prefpad.data import open_source
from prefpad.data.boundary import as_turns
from prefpad.data.counts import RowCounts
from prefpad.data.source import read_candidates
from prefpad.encode.chat.forms import spelled
from prefpad.encode.encoder import Encoder
from prefpad.encode.settings import EncodeSettings
from prefpad.engine.heads import RewardHead
from prefpad.engine.memory.plan import Limits
from prefpad.errors import exit_on_error
from prefpad.loop.ranking import rank_replies
from prefpad.loop.reward_model import RewardModel
from prefpad.models.runs import Placement
from prefpad.training.saved import SavedModelScorer

Scoring = Callable[[Path], list[float]]


def candidates(args: argparse.Namespace) -> list[dict[str, Any]]:
    pairs = sorted(open_source(args.data).examples(RowCounts()), key=lambda pair: len(spelled(pair.prompt)))
    replies = [spelled(reply).strip() for pair in pairs for reply in pair.replies]
    chance = random.Random(0)
    prompts = [pairs[int((at + 0.5) * len(pairs) / args.prompts)].prompt for at in range(args.prompts)]
    chats = [as_turns(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
    return [{"prompt": chat, "replies": chance.sample(replies, args.k)} for chat in chats]


@torch.no_grad()
def plain(model: Any, tokenizer: Any, size: int, path: Path) -> list[float]:
    rows = map(json.loads, path.read_text().splitlines())
    chats = [[*row["prompt"], {"role": "assistant", "content": reply}] for row in rows for reply in row["replies"]]
    ids = tokenizer.apply_chat_template(chats, return_dict=False)
    order = np.argsort([*map(len, ids)])
    scores = np.zeros(len(ids))
    for part in (order[start : start + size] for start in range(0, len(ids), size)):
        batch = tokenizer.pad({"input_ids": [ids[at] for at in part]}, return_tensors="pt").to(model.device)
        scores[part] = model(**batch, use_cache=False).logits[:, 0].float().cpu().numpy()
    return scores.tolist()


def packed(judge: SavedModelScorer, encoder: Encoder, path: Path) -> list[float]:
    examples = read_candidates(open_source(path), RowCounts(), replies=True)
    found = rank_replies(examples, RewardModel(judge, encoder, judge.name), 64, keep_cut=False)
    return [reply.score or 0 for ranked in found for reply in ranked.replies]


def speed(args: argparse.Namespace, folder: Path, tokenizer: Any) -> None:
    rows = candidates(args)
    data = folder / "candidates.jsonl"
    warm_up = folder / "first.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    warm_up.write_text(json.dumps(rows[0]))
    torch.manual_seed(0)
    options = {"num_labels": 1, "dtype": args.dtype, "pad_token_id": tokenizer.pad_token_id}
    model = AutoModelForSequenceClassification.from_pretrained(args.model, **options).eval()
    model.save_pretrained(folder)
    judge = SavedModelScorer(str(folder), None, tokenizer, RewardHead(), Placement(dtype=args.dtype), Limits(8192))
    start = time.perf_counter()
    judge.prepare()
    self_check = time.perf_counter() - start
    encoder = Encoder(tokenizer, EncodeSettings(max_length=None))
    model = model.to(judge.device)
    sides: dict[str, Scoring] = {f"transformers, batch {n}": partial(plain, model, tokenizer, n) for n in args.batches}
    sides["prefpad"] = partial(packed, judge, encoder)
    rates: dict[str, list[float]] = {name: [] for name in sides}
    scores = {}
    for repeat in range(args.repeats):
        for name in reversed(sides) if repeat % 2 else sides:
            sides[name](warm_up)
            start = time.perf_counter()
            scores[name] = np.array(sides[name](data))
            rates[name].append(len(scores[name]) / (time.perf_counter() - start))
            print(f"{name}: {rates[name][-1]:.3g} replies a second", file=sys.stderr)
    best = max(list(sides)[:-1], key=lambda name: np.median(rates[name]))
    encoded = [
        item.fitted
        for item in encoder.encode(read_candidates(open_source(data), RowCounts(), replies=True), RowCounts())
    ]
    results = {
        "prompts": args.prompts,
        "k": args.k,
        "self_check_seconds": round(self_check, 1),
        "tokens_alone": sum(item.size + (args.k - 1) * len(item.prompt) for item in encoded),
        "tokens_with_each_prompt_once": sum(item.size for item in encoded),
        "replies_per_second": {name: harness.spread(values) for name, values in rates.items()},
        "speed_to_best": harness.spread(np.divide(rates["prefpad"], rates[best])),
        "largest_difference": float(np.abs(scores["prefpad"] - scores[best]).max()),
    }
    print(json.dumps(harness.save(args, "ranking", results), indent=1))


def memory(args: argparse.Namespace, folder: Path, tokenizer: Any) -> None:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), num_labels=1, pad_token_id=tokenizer.pad_token_id, **sizes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    words = sorted({word for row in candidates(args) for reply in row["replies"] for word in reply.split()})
    data = folder / "candidates.jsonl"
    chance = random.Random(0)
    for count in (args.memory // 100, args.memory):
        with data.open("w") as file:
            for _ in range(count // args.k):
                prompt, *replies = (" " + " ".join(chance.choices(words, k=6)) for _ in range(args.k + 1))
                print(json.dumps({"prompt": prompt, "replies": replies}), file=file)
        outputs = ["-o", folder / f"pairs-{count}.jsonl", "--scores", folder / f"scores-{count}.jsonl"]
        start = time.perf_counter()
        command = [sys.executable, "-m", "prefpad", "rank", data, "--model", folder]
        peak = 0
        with psutil.Popen([*map(str, command + outputs)]) as child:
            while child.poll() is None:  # the system's own record of the peak would start at this process's size
                peak = max(peak, child.memory_info().rss)
                time.sleep(0.02)
        if child.returncode:
            raise SystemExit("prefpad rank failed.")
        print(f"{count:,} replies: {time.perf_counter() - start:.0f} s, and a peak of {peak >> 20:,} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="Pairs, in any file or Hub dataset.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["bfloat16", "float32"])
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("-k", type=int, default=8, help="Replies to each prompt.")
    parser.add_argument("--batches", type=int, nargs="+", default=[4, 8], help="The fastest of these sizes counts.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", type=int, metavar="REPLIES")
    parser.add_argument("--output", type=Path, default=Path("outputs/benchmarks"), help="The folder for JSON.")
    parser.set_defaults(random_weights=None, batch_size=None, accumulation=None)
    args = parser.parse_args()
    with exit_on_error(), tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        tokenizer.save_pretrained(folder)
        (memory if args.memory else speed)(args, Path(folder), tokenizer)


if __name__ == "__main__":
    main()
