"""`prefpad plan` against the run that it describes."""

import json
from functools import partial
from importlib import import_module

import pytest
from transformers import Trainer

from tests.encode.samples import write_rows
from tests.gpu.cases import even_pairs
from tests.gpu.test_memory import sizes
from tests.tiny import tiny_model
from tests.trainers.twins import parts_of, peak_memory

pytestmark = pytest.mark.gpu

LORA = "--use_peft --lora_target_modules all-linear --lora_r 4 --dtype bfloat16"
# The recipe, the family and its sizes, the recipe's flags, the card's MB, and the tokens of a prompt and of a reply.
RUNS = {
    "lora, partly recomputed": ("dpo", "qwen3", sizes(32, layers=6), LORA, 6, 64),
    "qlora, orpo": ("dpo", "llama", sizes(128, 2), f"{LORA} --load_in_4bit --loss_type orpo", 100, 64),
    "full, fp32 weights": ("dpo", "llama", sizes(128, 2), "", 200, 64),
    "kto, gpt2": ("kto", "gpt2", {"n_embd": 64, "n_layer": 3, "vocab_size": 1024}, LORA, 100, 64),
    "reward, fp32": ("reward", "llama", sizes(layers=2), "--use_peft --bf16 false", 100, 64),
    "offloaded": ("dpo", "llama", sizes(32, 6, 320), f"{LORA} --max_length 1024", 4.5, 512),
}


@pytest.mark.parametrize(("recipe", "family", "size", "flags", "megabytes", "length"), RUNS.values(), ids=RUNS)
@pytest.mark.sweep(5)
def test_the_planned_peak_is_never_below_the_real_one_and_at_most_a_fifth_above(
    simulated, prefpad, saved, tmp_path, mocker, limit_memory, notices, recipe, family, size, flags, megabytes, length
):
    model = saved("base", tiny_model(family, **size))
    data = write_rows(tmp_path / "pairs.jsonl", even_pairs(4 if length == 64 else 2, length))
    flags = [*flags.split(), "--model_name_or_path", str(model), "--dataset_name", str(data), "--max_steps", "2"]
    flags += ["--per_device_train_batch_size", "2", "--gradient_accumulation_steps", "2", "--validation_pairs", "0"]
    flags += ["--max_batch_tokens", "384", "--output_dir", str(tmp_path / "out")]
    status, output, errors = prefpad("plan", "--recipe", recipe, "--gpu-memory", megabytes / 1000, "--json", *flags)
    assert status == 0, errors
    plan, train = json.loads(output), mocker.spy(Trainer, "train")

    limit_memory(plan["usable"])
    peak = peak_memory(partial(import_module(f"prefpad.recipes.{recipe}").main, flags), "cuda")
    parts = parts_of(train.call_args.args[0])
    assert plan["fits"] and "Out of memory" not in notices()
    assert 1 <= plan["peak"] / peak <= 1.2
    assert (plan["offloaded"] > 0) == ("wait in host memory" in notices()) == (length > 64)
    assert [plan["tokens"], plan["trl_tokens"]] == [parts.steps.totals[f"tokens/{n}"] for n in ("computed", "padded")]
